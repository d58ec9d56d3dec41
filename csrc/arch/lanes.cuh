// How a warp's lanes share a matrix, and reductions across them.
#pragma once

#include "arch/types.cuh"

namespace ad {

// A butterfly reduction over the lanes whose indices differ only in the bits kBits. All get the result.
template <u32 kBits, class T, class Join>
DEVICE T reduce_lanes(T value, Join join) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if (kBits & bit) value = join(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// Reductions over a row, which is held by the lanes whose indices differ only in the bits kBits.
template <u32 kBits>
struct RowLanes {
  static constexpr u32 kRowLanes = kBits;

  static DEVICE float row_max(float x) {
    return reduce_lanes<kBits>(x, [](float a, float b) { return fmaxf(a, b); });
  }
  static DEVICE float row_sum(float x) {
    return reduce_lanes<kBits>(x, [](float a, float b) { return a + b; });
  }
};

// A lane holds every kRowStride-th row, and kRun adjacent columns of every 2^kPeriodBits.
template <int kRowStride, int kRun, int kPeriodBits, u32 kRowLaneBits>
struct LaneLayout : RowLanes<kRowLaneBits> {
  // A lane numbers its own rows r and columns c from 0. These give their offsets from its first element.
  static DEVICE constexpr int row_step(int r) { return r * kRowStride; }
  static DEVICE constexpr int column_step(int c) { return c / kRun * (1 << kPeriodBits) + c % kRun; }
  // How many of a lane's columns have an offset under `step`; 0 or less if none.
  static DEVICE int columns_before(int step) {
    return (step >> kPeriodBits) * kRun + lesser(step & ((1 << kPeriodBits) - 1), kRun);
  }
};

}  // namespace ad
