// Instructions that every supported GPU has. Inline PTX lives only in the ptx*.cuh headers.
#pragma once

#include "arch/types.cuh"

namespace ad {

// Shared memory is addressed by 32-bit offsets, which take half the registers of pointers.
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return u32(__cvta_generic_to_shared(dynamic_shared));
}

template <class T>
DEVICE T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// A predicated load of 1, 2 or 4 bytes. With a branch instead, each load would recompute its address.
template <int kBytes>
DEVICE u32 load_or_zero(const void* source, bool valid) {
  u32 bits = 0;
#define AD_LOAD(TYPE)                                                                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global." TYPE " %0, [%1]; }" \
               : "+r"(bits)                                                              \
               : "l"(source), "r"(int(valid)))
  if constexpr (kBytes == 1) AD_LOAD("u8");
  if constexpr (kBytes == 2) AD_LOAD("u16");
  if constexpr (kBytes == 4) AD_LOAD("u32");
#undef AD_LOAD
  return bits;
}

// A predicated store, for the same reason.
DEVICE void store_if(void* target, u32 bits, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(target), "r"(bits),
               "r"(int(valid))
               : "memory");
}

DEVICE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Hides from the compiler how an address was computed. It would otherwise recompute each nearby address in
// 64-bit arithmetic, where one addition or an immediate offset is enough.
template <class T>
DEVICE T* opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

// threadIdx.x as a volatile read. The compiler can't hoist what is computed from it out of a loop, where it
// would occupy registers for the whole loop.
DEVICE u32 fresh_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Predicated loads of what other blocks of this kernel wrote, which the L1 cache may not have seen.
DEVICE void load_from_l2(Vector<float, 2>& x, const void* source, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cg.v2.f32 {%0, %1}, [%2]; }"
               : "+f"(x.at[0]), "+f"(x.at[1])
               : "l"(source), "r"(int(valid))
               : "memory");
}
DEVICE void load_from_l2(Vector<float, 4>& x, const void* source, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4]; }"
               : "+f"(x.at[0]), "+f"(x.at[1]), "+f"(x.at[2]), "+f"(x.at[3])
               : "l"(source), "r"(int(valid))
               : "memory");
}

// An atomic increment with acquire and release semantics, which returns the old count. Placed between two
// __syncthreads(), it publishes the block's writes and lets it see those of the blocks that arrived before.
DEVICE u64 count_arrival(u64* count) {
  u64 before;
#if TARGET_ARCH >= 70
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(count) : "memory");
#else
  __threadfence();
  before = atomicAdd(count, 1ull);
  __threadfence();
#endif
  return before;
}

// One instruction each from sm_90 on, if the assembler sees both halves together.
DEVICE int greatest(int a, int b, int c) {
  int result;
  asm("{ .reg .s32 t; max.s32 t, %1, %2; max.s32 %0, t, %3; }" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
DEVICE int least(int a, int b, int c) {
  int result;
  asm("{ .reg .s32 t; min.s32 t, %1, %2; min.s32 %0, t, %3; }" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Unlike fmaxf, this returns a NaN if either is one.
DEVICE float max_or_nan(float a, float b) {
#if TARGET_ARCH >= 80
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a > b || a != a ? a : b;
#endif
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The hardware's tanh is good to 2^-11, which suits half-precision inputs only.
DEVICE float fast_tanh(float x) {
#if TARGET_ARCH >= 75
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
#else
  return tanhf(x);
#endif
}

DEVICE float to_float(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

DEVICE Half to_half(float x) {
  Half y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

// Programmatic dependent launch (PDL): from sm_90 on, a kernel may start while the one before it still runs,
// which hides its launch. It must wait here before it touches global memory.
DEVICE void pdl_wait() {
#if TARGET_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_dependents() {
#if TARGET_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ad
