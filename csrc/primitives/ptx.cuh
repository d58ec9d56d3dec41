// Instructions that every supported GPU has. Inline PTX lives only in the ptx*.cuh headers.
#pragma once

#include "primitives/types.cuh"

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

// A predicated load of 1, 2 or 4 bytes. Written as a branch, each load would compute its address anew inside
// it.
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

// From sm_90 on, a kernel may start while the one before it still runs, and must wait here before it
// touches global memory. That hides its launch.
DEVICE void wait_for_previous_kernel() {
#if TARGET_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if TARGET_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ad
