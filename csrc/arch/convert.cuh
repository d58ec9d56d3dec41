// Conversions between stored types and float, with no half-precision arithmetic.
#pragma once

#include "arch/ptx.cuh"

namespace ad {

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(i8 x) { return float(x); }
DEVICE float to_float(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }

DEVICE float to_float(Float8 x) {
  // Under a float16's sign and exponent, the same bits read 2^8 times too small, subnormals included.
  const u32 magnitude = x.bits & 0x7f;
  const u16 bits = (x.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7);
  return to_float(Half{bits}) * 256.0f;
}

// The value of the T in a word's low bits.
template <class T>
DEVICE float from_bits(u32 bits) {
  if constexpr (kSame<T, float>) {
    return __uint_as_float(bits);
  } else {
    return to_float(T{decltype(T::bits)(bits)});
  }
}

// Rounds to nearest even.
template <class T>
DEVICE T from_float(float x) {
  if constexpr (kSame<T, Half>) {
    return to_half(x);
  } else if constexpr (kSame<T, BFloat16>) {
    const u32 bits = __float_as_uint(x);
    return {u16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    return x;
  }
}

template <class T>
constexpr float kLargest = kSame<T, i8> ? 127 : 448;

// Rounds to the nearest even int8 or float8, and saturates. int8 has no NaN, and takes 0 for it.
template <class T>
DEVICE T quantize(float x) {
  const float bounded = fminf(fmaxf(x, -kLargest<T>), kLargest<T>);
  if constexpr (kSame<T, i8>) {
    return x != x ? 0 : i8(rintf(bounded));
  } else {
    constexpr int kDroppedBits = 20, kBiasDifference = 127 - 7;
    const u32 sign = __float_as_uint(x) >> 24 & 0x80, bits = __float_as_uint(fabsf(bounded));
    const u32 rounded = (bits + (1 << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1)) >> kDroppedBits;
    const u32 subnormal = u32(rintf(fabsf(bounded) * 0x1p9f));
    return {u8(sign | (x != x                     ? 0x7f
                       : fabsf(bounded) < 0x1p-6f ? subnormal
                                                  : rounded - (kBiasDifference << 3)))};
  }
}

// Orders floats by size as integers. Unlike fmaxf, the greater of two keeps a NaN.
DEVICE u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// For small tensors, whose dtype is not worth a kernel variant.
DEVICE float load_float(const void* data, int dtype, i64 index) {
  if (dtype == kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == kFloat16) return to_float(static_cast<const Half*>(data)[index]);
  if (dtype == kBFloat16) return to_float(static_cast<const BFloat16*>(data)[index]);
  return float(static_cast<const double*>(data)[index]);
}

DEVICE i64 load_integer(const void* data, int dtype, i64 index) {
  return dtype == kInt64 ? static_cast<const i64*>(data)[index] : static_cast<const int*>(data)[index];
}

}  // namespace ad
