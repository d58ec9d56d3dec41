// The combine step under `batch_invariant`: folds a row's splits together in order, as fixed_splits.cuh
// describes. A thread takes four columns of one row.
#include "attention/partial_row.cuh"
#include "wide/fixed_splits.cuh"

namespace ad {

// Aiming for higher occupancy, the assembler would save registers by serialising the loads.
constexpr int kLoadsInFlight = 16, kResidentBlocks = 4;

extern "C" __global__ void __launch_bounds__(THREADS, kResidentBlocks) wide_fold(const TiledArguments tiled) {
  const SplitArguments& args = tiled.common;
  const Problem& s = args.params.problem;
  const u64 piece = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 out_row = piece / PartialRow::kInRow, head = out_row % s.heads,
            token = out_row / s.heads % s.q_rows;
  const int column = piece % PartialRow::kInRow * PartialRow::kColumns;
  pdl_wait();
  pdl_launch_dependents();
  if (out_row >= s.total_queries) return;
  const CuSeqlens<Along::kQueries> starts{args.params};
  const Sequence sequence(args.params,
                          starts.data() ? starts.sequence_of(token) : out_row / s.heads / s.q_rows);
  const int query = token - sequence.q_first;
  const FixedSplits splits(tiled, sequence);
  const Span walk = walk_of(tiled, sequence, {query, query + 1});
  const bool fits = has_partial_row(args, sequence, query) && splits.fit_workspace(walk);
  const Span wanted = fits ? splits.touching(walk) : Span{0, 0};

  const int first_split = splits_of(args.split, sequence.batch).begin;
  PartialRow row;
  for (int first = wanted.begin; first < wanted.end; first += kLoadsInFlight) {
    Vector<float, 2> softmaxes[kLoadsInFlight] = {};
    PartialRow::Sums sums[kLoadsInFlight] = {};
#pragma unroll
    for (int n = 0; n < kLoadsInFlight; ++n) {
      const i64 index = partial_index(args.split, s, first_split + first + n, head / s.group,
                                      query * s.group + head % s.group);
      load_from_l2(softmaxes[n], partial_softmax(args.split, index), first + n < wanted.end);
      load_from_l2(sums[n], partial_sums(args.split, index) + column, first + n < wanted.end);
    }
#pragma unroll
    for (int n = 0; n < kLoadsInFlight; ++n) {
      const Fold fold(row.softmax, {softmaxes[n].at[0], softmaxes[n].at[1]}, exponent_scale(s));
#pragma unroll
      for (int i = 0; i < PartialRow::kColumns; ++i) row.at(i) = fold(row.at(i), sums[n].at[i]);
    }
  }
  if (!fits && sequence.index == sequence.batch) row.poison();
  row.finish(args, sequence.batch, head, token, column);
}

}  // namespace ad
