// Dequantises 8-bit values to the queries' type, for tiles that many queries then share.
#pragma once

#include "arch/ptx_sm80.cuh"
#include "attention/sequence.cuh"

namespace ad {

class Dequantizer {
 public:
  DEVICE explicit Dequantizer(float scale)
      : scale_(kIsInt8 ? __uint_as_float(__float_as_uint(scale) & kScaleBits) : scale) {}

  // Takes eight values.
  DEVICE Chunk operator()(u32 low, u32 high) const {
    return {{pair(low, 0), pair(low, 2), pair(high, 0), pair(high, 2)}};
  }

 private:
  static constexpr bool kIsInt8 = kSame<KvElement, i8>;
  // kOffset has 9 significant bits, so its product with a scale cut to 15 bits is exact. The half-precision
  // result keeps at most 11 anyway. The product overflows, and gives NaN, for scales over 1e34.
  static constexpr float kOffset = 32768 + 128;
  static constexpr u32 kScaleBits = ~0x1ffu;

  DEVICE u32 pair(u32 bytes, int first) const {
    if constexpr (kIsInt8) {
      return pack<Element>(scaled_int8(bytes, first), scaled_int8(bytes, first + 1));
    } else if constexpr (TARGET_ARCH >= 89) {
      const u32 halves = float8_to_halves(bytes >> 8 * first);
      return pack<Element>(to_float(Half{u16(halves)}) * scale_, to_float(Half{u16(halves >> 16)}) * scale_);
    } else {
      return pack<Element>(to_float(Float8{u8(bytes >> 8 * first)}) * scale_,
                           to_float(Float8{u8(bytes >> 8 * (first + 1))}) * scale_);
    }
  }

  // Puts the byte, plus 128, into the mantissa of 2^15, since I2F has an eighth of an FMA's throughput.
  DEVICE float scaled_int8(u32 bytes, int index) const {
    constexpr u32 kSigns = 0x80808080u, kTwoTo15 = 0x47000000u, kIntoSecondByte = 0x7404;
    const u32 bits = __byte_perm(bytes ^ kSigns, kTwoTo15, kIntoSecondByte | index << 4);
    return fmaf(__uint_as_float(bits), scale_, -kOffset * scale_);
  }

  const float scale_;
};

}  // namespace ad
