// Stands in for csrc/arch/ptx.cuh.
#pragma once

#include "arch/types.cuh"

namespace ad {

inline u32 shared_base() { return 0; }
inline u32 fresh_thread_index() { return threadIdx.x; }

template <class T>
T& shared_at(u32 address) {
  return *reinterpret_cast<T*>(machine::shared_bytes(address, sizeof(T), alignof(T)));
}

template <int kBytes>
u32 load_or_zero(const void* source, bool valid) {
  machine::require(!valid || uintptr_t(source) % kBytes == 0, "misaligned load");
  u32 bits = 0;
  if (valid) memcpy(&bits, source, kBytes);
  return bits;
}

inline void store_if(void* target, u32 bits, bool valid) {
  if (valid) memcpy(target, &bits, sizeof bits);
}

inline void prefetch_to_l2(const void* source) { (void)*static_cast<const volatile u8*>(source); }

template <class T>
T* opaque(T* address) {
  return address;
}

template <class T>
void load_from_l2(T& x, const void* source, bool valid) {
  machine::require(!valid || uintptr_t(source) % sizeof x == 0, "misaligned load");
  if (valid) memcpy(&x, source, sizeof x);
}

inline u64 count_arrival(u64* count) { return (*count)++; }

inline int greatest(int a, int b, int c) { return greater(greater(a, b), c); }
inline int least(int a, int b, int c) { return lesser(lesser(a, b), c); }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_tanh(float x) { return tanhf(x); }
inline float to_float(Half x) { return machine::bit_cast<_Float16>(x); }
inline Half to_half(float x) { return machine::bit_cast<Half>(_Float16(x)); }

inline void pdl_wait() {}
inline void pdl_launch_dependents() {}

}  // namespace ad
