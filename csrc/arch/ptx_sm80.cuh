// Instructions of sm_80 and later, such as asynchronous copies, and the rest of what mma.sync kernels need.
#pragma once

#include "arch/ptx_sm75.cuh"

namespace ad {

// The copy traits of cp.async.
struct CpAsync {
  static constexpr bool kIsAsynchronous = true;

  // Reads the first `bytes` of a chunk, and zeros the rest. An evict_first policy would gain decoding about
  // 0.5%, but CUDA 13.0's assembler makes it an illegal instruction if the address has a uniform register.
  static DEVICE void part(u32 destination, const void* source, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(bytes)
                 : "memory");
  }

  static DEVICE void chunk(u32 destination, const void* source, bool valid = true) {
    part(destination, source, valid ? 16 : 0);
  }

  static DEVICE void word(u32 destination, const void* source, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
                 "r"(valid ? 4 : 0)
                 : "memory");
  }

  static DEVICE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  template <int kPending = 0>
  static DEVICE void wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }
};

// The inverse of ldmatrix<false>.
DEVICE void stmatrix(u32 row_address, const u32 (&r)[4]) {
#if TARGET_ARCH >= 90
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
#endif
}

// The MMA traits of mma.sync on float16 or bfloat16.
template <class T>
struct MmaM16N8K16 {
  using Sum = float;
  static constexpr int kRows = 16, kColumns = 8, kDepth = 16;

  static DEVICE void multiply_add(Sum (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define AD_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (kSame<T, Half>) AD_MMA("f16");
    if constexpr (kSame<T, BFloat16>) AD_MMA("bf16");
#undef AD_MMA
  }
};

// The MMA traits of mma.sync on int8, or from sm_89 on, on float8.
template <class T>
struct MmaM16N8K32 {
  using Sum = Either<kSame<T, i8>, int, float>;
  static constexpr int kRows = 16, kColumns = 8, kDepth = 32;

  static DEVICE void multiply_add(Sum (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define AD_MMA(TYPES, SUM)                                               \
  asm("mma.sync.aligned.m16n8k32.row.col." TYPES                         \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (kSame<T, i8>) AD_MMA("s32.s8.s8.s32", "+r");
    if constexpr (kSame<T, Float8>) AD_MMA("f32.e4m3.e4m3.f32", "+f");
#undef AD_MMA
  }
};

// The MMA traits of mma.sync on TF32: float32 of which only kOperandBits count.
struct MmaM16N8K8 {
  static constexpr int kRows = 16, kColumns = 8, kDepth = 8;
  static constexpr u32 kOperandBits = 0xffffe000u;

  // The same mask, made opaque to the assembler with blockIdx.y, which is always 0. The assembler would
  // otherwise drop the masking as redundant, even where it then needs a move to get the operand into place.
  static DEVICE u32 opaque_operand_bits() { return kOperandBits | blockIdx.y; }

  // It is volatile, or the compiler would put one accumulator's MMAs in a row, each waiting for the last.
  static DEVICE void multiply_add(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

template <class T>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (TARGET_ARCH < 80) {
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(to_half(low).bits), "h"(to_half(high).bits));
  } else if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Two float8 values as float16. Needs sm_89.
DEVICE u32 float8_to_halves(u16 pair) {
  u32 halves = 0;
#if TARGET_ARCH >= 89
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#endif
  return halves;
}

// Rounds to nearest and saturates. `a` becomes the lowest byte. Needs sm_89.
DEVICE u32 pack_float8(float a, float b, float c, float d) {
  u32 bytes = 0;
#if TARGET_ARCH >= 89
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
#endif
  return bytes;
}

// a * b + c on both halves of a pair.
template <class T>
DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (kSame<T, Half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// Spins until a counter in global memory has reached `least`, with acquire semantics.
DEVICE void semaphore_wait(const u32* count, u32 least) {
  u32 seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  } while (seen < least);
}

// Increments the counter, with release semantics.
DEVICE void semaphore_release(u32* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
}

// Adds to global memory without waiting for the old value.
DEVICE void reduce_add(float* address, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(x) : "memory");
}

// The same for one, two or four adjacent floats. From sm_90 on that is one instruction.
template <int kCount>
DEVICE void reduce_add(float* address, const float* x) {
  if constexpr (TARGET_ARCH >= 90 && kCount == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(x[0]), "f"(x[1]),
                 "f"(x[2]), "f"(x[3])
                 : "memory");
  } else if constexpr (TARGET_ARCH >= 90 && kCount == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(x[0]), "f"(x[1]) : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) reduce_add(address + i, x[i]);
  }
}

}  // namespace ad
