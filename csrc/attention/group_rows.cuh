// For kernels that pack a GQA group's heads into the rows of a tile, so that adjacent rows differ in head.
//
// Their `work` provides the number of rows(), a GroupRow for each row(index), and the sequence_of(row).
#pragma once

#include "arch/fragments.cuh"
#include "attention/score_mod.cuh"

namespace ad {

// Loads a warp's slice of Q from global memory, with zeros for missing rows and for the padding up to
// kWholeDepth. For 8-bit keys, the columns are permuted as quantized_mma.cuh describes.
template <int kRows, int kDepth, int kWholeDepth = kDepth, class Work>
DEVICE Fragments<kRows, kDepth> load_group_queries(const Params& p, const Work& work, int first_row = 0,
                                                   int first_column = 0) {
  Fragments<kRows, kDepth> q;
#pragma unroll
  for (int r = 0; r < Accumulator<kRows, kDepth>::kLaneRows; ++r) {
    const auto row = work.row(first_row + lane_row(r));
    const Sequence& sequence = work.sequence_of(row);
    const auto head = sequence.q_rows<const Element>(p.in.q, p.problem.q, row.head);
    const int own = first_column + (kQuantized ? 2 * lane_column() : lane_column());
    const Element* start = opaque(head[row.query] + own);
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      const auto pair = [&](int step) {
        const bool inside = kWholeDepth - kDepth + k * 16 + 16 <= kHeadDim || k * 16 + own + step < kHeadDim;
        return load_or_zero<sizeof(u32)>(start + k * 16 + step,
                                         first_row + lane_row(r) < work.rows() && inside);
      };
      u32 &low = q.block[r / 2][k][r % 2], &high = q.block[r / 2][k][r % 2 + 2];
      if constexpr (kQuantized) {
        constexpr u32 kEvenHalves = 0x5410, kOddHalves = 0x7632;
        const u32 first = pair(0), second = pair(2);
        low = __byte_perm(first, second, kEvenHalves);
        high = __byte_perm(first, second, kOddHalves);
      } else {
        low = pair(0);
        high = pair(8);
      }
    }
  }
  return q;
}

// Calls visit(r, c, mod, at, seen) for each of a lane's scores, where index(query, c) gives column c's
// ScoreIndex. It stands in for ScoreTile, which needs all rows to have the same head.
template <class Scores, class Work, class Index, class Visit>
DEVICE void each_of_group(const Params& p, const Work& work, int first_row, Index index, Visit visit) {
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const auto row = work.row(first_row + lane_row(r));
    const ScoreMod<> mod(p, work.sequence_of(row), row.head);
#pragma unroll
    for (int c = 0; c < Scores::kLaneColumns; ++c) visit(r, c, mod, index(row.query, c), row.keys);
  }
}

}  // namespace ad
