// The running softmax over a warp's rows.
#pragma once

#include "primitives/fragments.cuh"
#include "primitives/softmax.cuh"

namespace ad {

template <int kRows>
class WarpSoftmax {
 public:
  static constexpr int kLaneRows = kRows / 8;

  // What the output summed so far must be multiplied by, before the new weights are added to it.
  struct Correction {
    bool needed;
    float factor[kLaneRows];

    template <class Output>
    DEVICE void apply(Output& output) const {
      if (needed) output.scale_rows(factor);
    }
  };

  DEVICE explicit WarpSoftmax(const Problem& s) : scale_(exponent_scale(s)) {}

  // The first step for each tile. Most tiles leave every reference where it is, and then need no shuffle and no
  // rescaling.
  template <class Scores>
  DEVICE Correction follow_peaks(Scores& scores) {
    float peak[kLaneRows] = {};
    Scores::each([&](int r, int c) { peak[r] = c == 0 ? scores.at(r, c) : fmaxf(peak[r], scores.at(r, c)); });
    bool moves = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) moves |= row_[r].must_move(peak[r], scale_);

    Correction correction = {bool(__any_sync(kAllLanes, moves)), {}};
    if (correction.needed) {
      bool pivots = false;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        correction.factor[r] = row_[r].move_to(quad_max(peak[r]), scale_);
        pivots |= row_[r].pivot(scale_) != 0;
      }
      if (__any_sync(kAllLanes, pivots)) {
        Scores::each([&](int r, int c) { scores.at(r, c) -= row_[r].pivot(scale_); });
      }
    }
    return correction;
  }

  // The second step: turns scores into weights, in place.
  template <class Scores>
  DEVICE void weigh(Scores& scores) {
    float shift[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) shift[r] = row_[r].shift(scale_);
    Scores::each([&](int r, int c) {
      scores.at(r, c) = fast_exp2(fmaf(scores.at(r, c), scale_, -shift[r]));
      row_[r].sum += scores.at(r, c);
    });
  }

  // Each lane has summed its own columns only.
  DEVICE RowSoftmax whole_row(int r) const { return {row_[r].reference, quad_sum(row_[r].sum)}; }

  // Gives the factors that normalise the output, and saves the statistics of the rows from `first_query` on.
  DEVICE void finish(float (&factor)[kLaneRows], const Params& p, const Outputs& outputs, const Sequence& sequence, int head,
                     int first_query) const {
    const Problem& s = p.problem;
    const float sink = load_sink(p, head);
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const RowTotals totals = whole_row(r).finish(s, sink);
      factor[r] = kHasDropout ? totals.normalizer * s.dropout_scale : totals.normalizer;
      const int query = first_query + lane_row() + row_step(r);
      if (lane_column() == 0 && query < sequence.q_len) {
        totals.save(outputs, s, s.lse.offset(sequence.batch, head, sequence.q_first + query));
      }
    }
  }

  DEVICE void reset() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) row_[r] = {};
  }

 private:
  const float scale_;
  RowSoftmax row_[kLaneRows];
};

}  // namespace ad
