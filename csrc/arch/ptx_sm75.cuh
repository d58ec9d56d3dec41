// Instructions of sm_75 and later: ldmatrix, and Turing's mma.sync.
#pragma once

#include "arch/ptx.cuh"

namespace ad {

// A predicated load of memory that no kernel writes meanwhile. The assembler may move it past stores.
DEVICE Chunk load_chunk_or_zero(const void* source, bool valid) {
  Chunk x = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(x.word[0]), "+r"(x.word[1]), "+r"(x.word[2]), "+r"(x.word[3])
               : "l"(source), "r"(int(valid)));
  return x;
}

// A barrier for some of a block's warps. __syncthreads() has number 0.
DEVICE void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Loads four 8x8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTranspose>
DEVICE void ldmatrix(u32 (&r)[4], u32 address) {
#define AD_LDMATRIX(FORM)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (kTranspose) AD_LDMATRIX(".trans");
  if constexpr (!kTranspose) AD_LDMATRIX("");
#undef AD_LDMATRIX
}

// Transposes an 8x8 matrix, of which each lane holds two adjacent elements.
DEVICE u32 movmatrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// For data that passes through once, and should not push the rest out of the caches.
DEVICE void store_once(Vector<u32, 2>* target, u32 first, u32 second) {
  asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(target), "r"(first), "r"(second) : "memory");
}

// Likewise, for two or four words. They are zeros if not valid.
template <int kWords>
DEVICE Vector<u32, kWords> load_once(const Vector<u32, kWords>* source, bool valid) {
  Vector<u32, kWords> x = {};
  if constexpr (kWords == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(x.at[0]), "+r"(x.at[1]), "+r"(x.at[2]), "+r"(x.at[3])
                 : "l"(source), "r"(int(valid))
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cs.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(x.at[0]), "+r"(x.at[1])
                 : "l"(source), "r"(int(valid))
                 : "memory");
  }
  return x;
}

// Adds a (16 x 8) times b (8 x 8) to d, in float16.
DEVICE void multiply_add_m16n8k8(float (&d)[4], u32 upper_a, u32 lower_a, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(upper_a), "r"(lower_a), "r"(b));
}

}  // namespace ad
