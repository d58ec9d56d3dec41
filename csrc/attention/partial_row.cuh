// A row's partial output over some of its keys. Splits are combined in a fixed order, so results repeat.
#pragma once

#include "attention/split_kv.cuh"

namespace ad {

// Some columns of one row of the output: runs of four adjacent ones, evenly spread.
template <int kRuns>
struct PartialRuns {
  static constexpr int kColumns = 4, kRunStep = kValueDim / kRuns, kInRow = kRunStep / kColumns;
  static_assert(kValueDim % (kRuns * kColumns) == 0);
  using Sums = Vector<float, kColumns>;

  RowSoftmax softmax;
  // The weights are 2^excess times exp(score - row_max). In a warp's result this is RowSoftmax::rounding().
  // After absorb() it is 0, which makes later rescaling cheaper.
  float excess = 0;
  Sums sum[kRuns] = {};

  DEVICE float& at(int i) { return sum[i / kColumns].at[i % kColumns]; }
  DEVICE float at(int i) const { return sum[i / kColumns].at[i % kColumns]; }

  template <int kCount>
  DEVICE void absorb(const PartialRuns* others, float scale) {
    float maximum = fmaxf(softmax.row_max, RowSoftmax::kLowest);
#pragma unroll
    for (int n = 0; n < kCount; ++n) maximum = fmaxf(maximum, others[n].softmax.row_max);
    const auto factor_of = [&](const PartialRuns& partial) {
      return fast_exp2(fmaf(partial.softmax.row_max - maximum, scale, -partial.excess));
    };
    const float own = factor_of(*this);
    softmax = {maximum, softmax.sum * own};
    excess = 0;
#pragma unroll
    for (int i = 0; i < kRuns * kColumns; ++i) at(i) *= own;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const float factor = factor_of(others[n]);
      softmax.sum = fmaf(others[n].softmax.sum, factor, softmax.sum);
#pragma unroll
      for (int i = 0; i < kRuns * kColumns; ++i) at(i) = fmaf(others[n].at(i), factor, at(i));
    }
  }

  DEVICE void save(const Split& split, i64 index, int column) const {
    static_assert(kRuns == 1);
    *reinterpret_cast<Sums*>(partial_sums(split, index) + column) = sum[0];
    if (column == 0) *partial_softmax(split, index) = softmax;
  }

  // Combines every `step`-th of these splits from the workspace into this row.
  template <int kInFlight>
  DEVICE void gather(const SplitArguments& args, Span splits, int step, int kv_head, int row, int column) {
    constexpr int kAtOnce = kRuns == 1 ? 4 : 2;
    const Problem& s = args.params.problem;
    const i64 index = partial_index(args.split, s, splits.begin, kv_head, row),
              jump = partial_index(args.split, s, step, 0, 0);
    const float* sums = partial_sums(args.split, index) + column;
    const RowSoftmax* softmaxes = partial_softmax(args.split, index);
    for (int first = splits.begin; first < splits.end; first += kInFlight * step) {
      PartialRuns partials[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        if (n % kAtOnce == 0 && first + n * step >= splits.end) break;
        Vector<float, 2> pair = {{-infinity(), 0}};
        load_from_l2(pair, softmaxes, first + n * step < splits.end);
#pragma unroll
        for (int run = 0; run < kRuns; ++run)
          load_from_l2(partials[n].sum[run], sums + run * kRunStep, first + n * step < splits.end);
        partials[n].softmax = {pair.at[0], pair.at[1]};
        softmaxes = opaque(softmaxes + jump);
        sums = opaque(sums + jump * kValueDim);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; n += kAtOnce) {
        if (first + n * step < splits.end) absorb<kAtOnce>(partials + n, exponent_scale(s));
      }
    }
  }

  // Writes the finished row. `row` counts along q's length axis.
  DEVICE void finish(const SplitArguments& args, int batch, int head, int row, int column) const {
    const Problem& s = args.params.problem;
    float normalizer = softmax.normalizer();
    if (args.outputs.lse || args.params.in.sinks) {
      const RowTotals totals = softmax.finish(s, load_sink(args.params, head), excess);
      if (column == 0) totals.save(args.outputs, s, batch, head, row);
      normalizer = totals.normalizer;
    }
    Element* first =
        static_cast<Element*>(args.outputs.out) + offset_of(args.outputs.strides, batch, head, row) + column;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Vector<Element, kColumns> out;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) out.at[i] = from_float<Element>(sum[run].at[i] * normalizer);
      *reinterpret_cast<Vector<Element, kColumns>*>(first + run * kRunStep) = out;
    }
    if (!args.outputs.saved.nibble_planes) return;
    const SavedRows saved(args.outputs.saved, s, batch, head);
#pragma unroll
    for (int i = 0; i < kRuns * kColumns; i += 2) {
      saved.save_residuals(row, column + i / kColumns * kRunStep + i % kColumns, at(i) * normalizer,
                           at(i + 1) * normalizer);
    }
  }

  // For a row whose partial results have no room, because max_seqlen_q or max_seqlen_k is too small.
  DEVICE void poison() { softmax.sum = not_a_number(); }
};
using PartialRow = PartialRuns<1>;

}  // namespace ad
