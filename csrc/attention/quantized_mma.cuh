// Half-precision products with an 8-bit KV cache. Its bytes are converted in registers, which is exact, and
// the cache's scales are applied separately, to the scores and the weights.
//
// ldmatrix hands each lane four adjacent bytes. Taking the even ones and then the odd ones costs least, and
// only permutes the head dim: the queries are loaded in that order, and the output is read in it.
#pragma once

#include "arch/mma.cuh"
#include "attention/kv_source.cuh"

namespace ad {

template <bool kOdd>
DEVICE u32 dequantize_pair(u32 bytes) {
  constexpr bool kHalf = kSame<Element, Half>;
  [[maybe_unused]] constexpr u32 kBoth = 0x00010001u;
  if constexpr (kSame<KvElement, i8>) {
    const u32 low = kOdd ? bytes >> 8 : bytes;
    if constexpr (kHalf) {
      // The byte, offset by 128, in the mantissa of 1024; then minus 1152.
      return fma_pair<Element>((low & 0xff * kBoth) ^ 0x6480 * kBoth, 0x3c00 * kBoth, 0xe480 * kBoth);
    } else {
      // Seven bits in the mantissa of 128; then minus 128, or 256 if the sign bit is set.
      return fma_pair<Element>((low & 0x7f * kBoth) | 0x4300 * kBoth, 0x3f80 * kBoth,
                               (low & 0x80 * kBoth) | 0xc300 * kBoth);
    }
  } else if constexpr (TARGET_ARCH >= 89) {
    constexpr u32 kEvenThenOdd = 0x3120;
    const u32 halves = float8_to_halves(__byte_perm(bytes, 0, kEvenThenOdd) >> 16 * kOdd);
    return kHalf ? halves : pack<Element>(to_float(Half{u16(halves)}), to_float(Half{u16(halves >> 16)}));
  } else {
    // Shift the sign, exponent and mantissa into place, and correct the exponent's bias with 2^8 or 2^120.
    const u32 high = kOdd ? bytes : bytes << 8;
    const u32 fields = (high & 0x8000 * kBoth) | (high & 0x7f00 * kBoth) >> (kHalf ? 1 : 4);
    const u32 values = fma_pair<Element>(fields, (kHalf ? 0x5c00 : 0x7b80) * kBoth, 0x8000 * kBoth);
    // That turns float8's NaN into 480, one step past its largest number. To restore it, multiply by a factor
    // under which only 480 overflows, and add that product times zero.
    return fma_pair<Element>(fma_pair<Element>(values, (kHalf ? 0x5880 : 0x7b10) * kBoth, 0), 0, values);
  }
}

// Which column of the output a lane's column c holds. Only an 8-bit cache permutes them.
DEVICE int output_column(int c) {
  return kQuantized ? c / 4 * 16 + 2 * lane_column() + c % 2 * 2 + c / 2 % 2 : lane_column(c);
}
// A lane's columns c and c + kOutputPartner are neighbours in the output, if c lacks that bit.
constexpr int kOutputPartner = kQuantized ? 2 : 1;

// Copies a key's scale to shared memory as a float, or 0 if not valid. A float32 one goes by cp.async.
template <class Source>
DEVICE void copy_scale(u32 destination, const Source& source, KeyPlace place, bool valid) {
  if (source.scale_dtype() == kFloat32) {
    Copy::word(destination, static_cast<const float*>(source.scales()) + source.scale_index(place), valid);
  } else {
    shared_at<float>(destination) = valid ? source.scale(place) : 0;
  }
}

// Shared memory holds a word for each of a tile's keys. Reads those of this lane's columns.
template <class T, int kLaneColumns>
DEVICE void load_by_column(T (&words)[kLaneColumns], u32 address) {
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    words[c] = shared_at<Vector<T, 2>>(address + (lane_column(c & ~1)) * sizeof(T)).at[c % 2];
  }
}

// Calls visit(bytes, n, k) for each block of a right operand, in kSteps steps along the summed axis.
template <int kBlocks, int kSteps, class Operand, class Visit>
DEVICE void for_each_block(const Operand& operand, Visit visit) {
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      u32 bytes[4];
      operand.load(bytes, n, k);
      visit(bytes, n, k);
    }
  }
}

// S = Q K^T for a cache of any dtype. An 8-bit one's scales are left to apply_key_scales().
template <int kKeys, int kRows, int kDepth, class Tile>
DEVICE Accumulator<kRows, kKeys> multiply_keys(const Fragments<kRows, kDepth>& q, const Tile& tile) {
  const auto keys = right_transposed(tile);
  if constexpr (!kQuantized) return multiply<kRows, kKeys, kDepth>(q, keys);
  Accumulator<kRows, kKeys> scores;
  scores.clear();
  for_each_block<kKeys / 16, kDepth / 32>(keys, [&](const u32* bytes, int n, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 even = dequantize_pair<false>(bytes[i]), odd = dequantize_pair<true>(bytes[i]);
#pragma unroll
      for (int m = 0; m < kRows / Mma::kRows; ++m)
        Mma::multiply_add(scores.block[m][2 * n + i / 2], q.block[m][2 * k + i % 2], even, odd);
    }
  });
  return scores;
}

template <class Scores>
DEVICE void apply_key_scales(Scores& scores, u32 address) {
  float scales[Scores::kLaneColumns];
  load_by_column(scales, address);
  Scores::each([&](int r, int c) { scores.at(r, c) *= scales[c]; });
}

// O += P V for a cache of any dtype. An 8-bit one's scales must already be in the weights.
template <int kRows, int kKeys, int kWidth, class Tile>
DEVICE void multiply_add_values(Accumulator<kRows, kWidth>& output, const Fragments<kRows, kKeys>& weights,
                                const Tile& tile) {
  if constexpr (!kQuantized) return multiply_add<kKeys>(output, weights, right(tile));
  for_each_block<kWidth / 32, kKeys / Mma::kDepth>(right(tile), [&](const u32* bytes, int n, int k) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
#pragma unroll
      for (int m = 0; m < kRows / Mma::kRows; ++m) {
        Mma::multiply_add(output.block[m][4 * n + i], weights.block[m][k], dequantize_pair<false>(bytes[i]),
                          dequantize_pair<false>(bytes[i + 1]));
        Mma::multiply_add(output.block[m][4 * n + i + 1], weights.block[m][k],
                          dequantize_pair<true>(bytes[i]), dequantize_pair<true>(bytes[i + 1]));
      }
    }
  });
}

// Multiplies the weights by V's per-token scales. In float16 the products could underflow, so there the
// scales are divided by the largest one so far, and the caller multiplies the final output by unit().
class ValueUnit {
 public:
  template <class Weights, class Output>
  DEVICE void scale(Weights& weights, u32 address, Output& output) {
    float scales[Weights::kLaneColumns];
    load_by_column(scales, address);
    if constexpr (kSame<Element, Half>) {
      float largest = unit_;
#pragma unroll
      for (int c = 0; c < Weights::kLaneColumns; ++c) largest = fmaxf(largest, fabsf(scales[c]));
      if (__any_sync(kAllLanes, largest > unit_)) {
        largest = MmaLayout::row_max(largest);
        inverse_ = 1 / largest;
        output.scale(unit_ * inverse_);
        unit_ = largest;
      }
    }
    Weights::each([&](int r, int c) { weights.at(r, c) *= scales[c] * inverse_; });
  }

  DEVICE float unit() const { return unit_; }

 private:
  static constexpr float kFirst = kQuantized && kSame<Element, Half> ? 0x1p-100f : 1;
  float unit_ = kFirst, inverse_ = 1 / kFirst;
};

}  // namespace ad
