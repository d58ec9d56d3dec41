// The softmax and the epilogue of the wide kernels, for a warp's 16 rows.
#pragma once

#include "attention/dropout.cuh"
#include "attention/group_rows.cuh"
#include "wide/fixed_splits.cuh"
#include "wide/ring.cuh"

namespace ad {

using Scores = Accumulator<Mma::kRows, kTileKeys>;

// What it takes to turn a row's sums of weighted values into its output.
struct RowResult {
  RowSoftmax softmax;
  float excess = 0;  // As in PartialRow.
  float unit = 1;    // The factor that the sums still lack.

  // The same with weights of exactly exp(score - row_max), as the workspace holds them.
  DEVICE RowResult exact() const {
    const float factor = fast_exp2(-excess);
    return {{softmax.row_max, softmax.sum * factor}, 0, unit * factor};
  }
};
using LaneResults = Vector<RowResult, Scores::kLaneRows>;

// The online softmax of the rows from `first_row` on.
class RowWeights {
 public:
  DEVICE RowWeights(const WorkTile& work, int first_row)
      : work_(work),
        p_(work.args.params),
        first_row_(first_row),
        seen_by_both_(row(0).keys.within(row(1).keys)),
        softmax_(p_.problem) {}

  // Turns q.k into weights, in place. The tile begins at `first`, and shared memory has a list's keys at
  // `listed`.
  template <class Rescale>
  DEVICE void update(Scores& scores, int first, u32 listed, Rescale rescale) {
    int keys[Scores::kLaneColumns] = {};
    if constexpr (kListed) load_by_column(keys, listed);
    const auto index = [&](int query, int c) {
      return kListed ? ScoreIndex{query, keys[c]}
                     : ScoreIndex{query, first + lane_column(), 0, Scores::column_step(c)};
    };

    const bool at_edge = first < seen_by_both_.begin || first + kTileKeys > seen_by_both_.end;
    if constexpr (ScoreMod<>::kIsIdentity && kListed) {
      Scores::each(
          [&](int r, int c) { scores.at(r, c) = keys[c] == kNoKey ? -infinity() : scores.at(r, c); });
    } else if (!ScoreMod<>::kIsIdentity || __any_sync(kAllLanes, at_edge)) {
      each_of_group<Scores>(p_, work_, first_row_, index,
                            [&](int r, int c, const auto& mod, ScoreIndex at, Span seen) {
                              scores.at(r, c) = mod(scores.at(r, c), at, seen);
                            });
    }
    softmax_.update(scores, rescale);
    if constexpr (kHasDropout) drop(scores, index);
  }

  // Multiplies the weights by the scales of 8-bit values, as ValueUnit does. Here each row has a unit of its
  // own, from the keys that it sees, so that its result is bitwise independent of the other rows.
  template <class Output>
  DEVICE void scale(Scores& weights, u32 address, Output& output) {
    float scales[Scores::kLaneColumns];
    load_by_column(scales, address);
    if constexpr (kHasUnits) {
      float largest[] = {unit_[0], unit_[1]}, factor[Scores::kLaneRows];
      Scores::each(
          [&](int r, int c) { largest[r] = fmaxf(largest[r], weights.at(r, c) > 0 ? fabsf(scales[c]) : 0); });
      if (__any_sync(kAllLanes, largest[0] > unit_[0] || largest[1] > unit_[1])) {
#pragma unroll
        for (int r = 0; r < Scores::kLaneRows; ++r) {
          largest[r] = Scores::row_max(largest[r]);
          factor[r] = largest[r] > unit_[r] ? unit_[r] / largest[r] : 1;
          unit_[r] = largest[r];
        }
        output.scale_rows(factor);
      }
    }
    Scores::each([&](int r, int c) {
      weights.at(r, c) = weights.at(r, c) * scales[c] * (kHasUnits ? __fdividef(1, unit_[r]) : 1);
    });
  }

  // It also resets the softmax.
  DEVICE LaneResults finish() {
    LaneResults results;
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const RowSoftmax row = softmax_.whole_row(r);
      results.at[r] = {row, row.rounding(exponent_scale(p_.problem)),
                       unit_[r] * (kHasDropout ? p_.problem.dropout_scale : 1)};
      unit_[r] = kFirstUnit;
    }
    softmax_.reset();
    return results;
  }

 private:
  static constexpr bool kHasUnits = kQuantized && kSame<Element, Half>;
  static constexpr float kFirstUnit = kHasUnits ? 0x1p-100f : 1;

  DEVICE WorkRow row(int r) const { return work_.row(first_row_ + lane_row(r)); }

  template <class Index>
  DEVICE void drop(Scores& weights, Index index) const {
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const WorkRow own = row(r);
      const Dropout dropout(p_, own.sequence, own.head);
#pragma unroll
      for (int c = 0; c < Scores::kLaneColumns; ++c) {
        if (!dropout.keeps(index(own.query, c))) weights.at(r, c) = 0;
      }
    }
  }

  const WorkTile& work_;
  const Params& p_;
  const int first_row_;
  const Span seen_by_both_;  // The keys that both of this lane's rows see.
  OnlineSoftmax<Scores, kInvariant> softmax_;
  float unit_[Scores::kLaneRows] = {kFirstUnit, kFirstUnit};
};

// Calls visit(column, left, right) for each pair of neighbours in this lane's row r of a warp's output.
template <class Output, class Visit>
DEVICE void each_pair(const Output& output, int r, int first_column, float factor, Visit visit) {
#pragma unroll
  for (int c = 0; c < Output::kLaneColumns; ++c) {
    if (c & kOutputPartner) continue;
    const int column = first_column + output_column(c);
    if (kValueDim % Output::kColumns == 0 ? first_column < kValueDim : column < kValueDim)
      visit(column, output.at(r, c) * factor, output.at(r, c + kOutputPartner) * factor);
  }
}

// Saves an unsplit row's statistics, and returns the factor that turns its sums into its output.
DEVICE float finish_row(const WorkTile& work, const WorkRow& row, const RowResult& result, int first_column) {
  const Params& p = work.args.params;
  const RowTotals totals = result.softmax.finish(p.problem, load_sink(p, row.head), result.excess);
  if (row.exists && first_column == 0 && lane_column() == 0)
    totals.save(work.args.outputs, p.problem, row.sequence.batch, row.head, row.sequence.q_first + row.query);
  return totals.normalizer * result.unit;
}

// The epilogue. It writes a warp's slice of the output, or saves it for the combine kernel.
template <class Output>
DEVICE void store_output(const WorkTile& work, const LaneResults& results, const Output& output,
                         int first_row, int first_column) {
  const SplitArguments& args = work.args;
  const Problem& s = args.params.problem;
  const bool saves_softmax = first_column == 0 && lane_column() == 0;
  if (work.is_last) pdl_launch_dependents();
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const WorkRow row = work.row(first_row + lane_row(r));
    if (!row.exists) continue;
    if (work.is_unsplit) {
      const Sequence& sequence = row.sequence;
      const float factor = finish_row(work, row, results.at[r], first_column);
      const int token = sequence.q_first + row.query;
      Element* out = sequence.q_rows<Element>(args.outputs.out, args.outputs.strides, row.head)[row.query];
      each_pair(output, r, first_column, factor, [&](int column, float left, float right) {
        *reinterpret_cast<u32*>(out + column) = pack<Element>(left, right);
      });
      if (!args.outputs.saved.nibble_planes) continue;
      const SavedRows saved(args.outputs.saved, s, sequence.batch, row.head);
      each_pair(output, r, first_column, factor, [&](int column, float left, float right) {
        saved.save_residuals(token, column, left, right);
      });
    } else {
      const RowResult result = results.at[r].exact();
      if (saves_softmax) *partial_softmax(args.split, work.workspace_index(row)) = result.softmax;
      float* sums = partial_sums(args.split, work.workspace_index(row));
      each_pair(output, r, first_column, result.unit, [&](int column, float left, float right) {
        *reinterpret_cast<Vector<float, 2>*>(sums + column) = {{left, right}};
      });
    }
  }
}

}  // namespace ad
