// Backpropagates a tile of dS through a user's score_mod: to its input, and to the tensors that it captures.
#pragma once

#include "arch/compat.cuh"
#include "arch/lanes.cuh"
#include "attention/score_tile.cuh"

namespace ad {

// Adds a tile's contribution to the gradient of one captured tensor. term(r, c) gives a score's contribution
// and the element that it goes to. Those for the same element are summed in the warp before the atomic add.
template <class Scores, bool kTransposed, class TermAt>
DEVICE void add_captured_gradient(float* d_captured, int varies, TermAt term) {
  constexpr u32 kAlongRow = Scores::kRowLanes, kAlongColumn = (kWarpSize - 1) & ~kAlongRow;
  const auto add = [&](auto lanes, u32 place, float value) {
    const float total = lanes.row_sum(value);
    if (!(lane_index() & lanes.kRowLanes) && total != 0) atomic_accumulate(d_captured + place, total);
  };
  // In a table indexed by clamped distance, most tiles read a single element.
  const auto has_one_place = [&] {
    const u32 first = __shfl_sync(kAllLanes, term(0, 0).place, 0);
    bool same = true;
    Scores::each([&](int r, int c) { same &= term(r, c).place == first; });
    return __all_sync(kAllLanes, same);
  };

  const bool by_row = varies & (kTransposed ? kByKey : kByQuery);
  const bool by_column = varies & (kTransposed ? kByQuery : kByKey);
  if (by_row && by_column && !has_one_place()) {
    Scores::each([&](int r, int c) { add(RowLanes<0>{}, term(r, c).place, term(r, c).value); });
  } else if (by_row == by_column) {
    float sum = 0;
    Scores::each([&](int r, int c) { sum += term(r, c).value; });
    add(RowLanes<kAlongRow | kAlongColumn>{}, term(0, 0).place, sum);
  } else if (by_row) {
    float sum[Scores::kLaneRows] = {};
    Scores::each([&](int r, int c) { sum[r] += term(r, c).value; });
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r) add(RowLanes<kAlongRow>{}, term(r, 0).place, sum[r]);
  } else {
#pragma unroll
    for (int c = 0; c < Scores::kLaneColumns; ++c) {
      float sum = 0;
#pragma unroll
      for (int r = 0; r < Scores::kLaneRows; ++r) sum += term(r, c).value;
      add(RowLanes<kAlongColumn>{}, term(0, c).place, sum);
    }
  }
}

// `inputs` are the scores that score_mod was given. Of the kernels and warps that compute a tile's gradient,
// only one may pass a `d_captured` that is not null.
template <class Scores, bool kTransposed, class Mod>
DEVICE void pull_back(const ScoreTile<Scores, kTransposed, Mod>& tile, const Scores& inputs, Scores& gradient,
                      float* d_captured) {
  const auto pulled = [&](int r, int c) {
    return tile.mod.pull_back(gradient.at(r, c), inputs.at(r, c), tile.index(r, c));
  };
  if constexpr (kTrainedLoads > 0) {
    if (d_captured) {
#pragma unroll
      for (int load = 0; load < kTrainedLoads; ++load) {
        const auto term = [&](int r, int c) { return pulled(r, c).terms[load]; };
        add_captured_gradient<Scores, kTransposed>(d_captured, kLoadsVary >> 2 * load & 3, term);
      }
    }
  }
  Scores::each([&](int r, int c) { gradient.at(r, c) = pulled(r, c).d_score; });
}

}  // namespace ad
