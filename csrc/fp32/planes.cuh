// Queries for an int8 cache: each row as 16-bit fixed point, split into a high and a low plane of int8.
//
// Two dp4a then give four exact products. The rounding is 2^-16 of the row's largest element, well below
// that of half precision but not of float32, whose queries therefore meet keys converted to float.
#pragma once

#include "arch/convert.cuh"
#include "arch/lanes.cuh"
#include "attention/variant.cuh"

namespace ad {

constexpr bool kUsesPlanes = kSame<KvElement, i8> && sizeof(Element) == 2;
constexpr int kPlaneRatio = 256;
constexpr int kLargestFixed = 127 * kPlaneRatio + 127;
static_assert(i64(kLargestFixed) * 128 * kHeadDim < 1ll << 31, "a dot product must fit in an int");

struct PlaneWords {
  u32 high, low;
};

// Quantises a row that kLanes adjacent lanes hold.
template <int kLanes>
struct PlaneSplitter {
  float unit;  // What a fixed-point 1 stands for. It is not finite if the row is not.

  // Each lane passes the magnitude_bits() of its largest element.
  DEVICE explicit PlaneSplitter(u32 largest) {
    largest = reduce_lanes<kLanes - 1>(largest, [](u32 a, u32 b) { return greater(a, b); });
    // The floor keeps a row of zeros from dividing by zero.
    unit = __uint_as_float(greater(largest, magnitude_bits(0x1p-100f))) / kLargestFixed;
  }

  DEVICE PlaneWords split(const float* four) const {
    PlaneWords words = {};
    const float inverse = 1 / unit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int fixed = int(rintf(four[i] * inverse));
      words.low |= u32(u8(fixed)) << 8 * i;
      words.high |= u32(u8((fixed + kPlaneRatio / 2) >> 8)) << 8 * i;
    }
    return words;
  }
};

// What quantize_queries.cu leaves for each query, in the order of the LSE.
struct alignas(16) QueryPlanes {
  u32 high[kHeadDim / 4], low[kHeadDim / 4];
  float unit;
};

}  // namespace ad
