// The combine step of split-KV: rescales a row's partial outputs to their common maximum, and sums them. A
// thread takes a piece of an output row. With many splits, several threads divide each piece's splits, so
// that all loads are in flight at once. Only then does the block sync.
#include "attention/partial_row.cuh"

namespace ad {

// Locating a row's splits takes more instructions than combining them, so a large output has wider pieces.
using Piece = PartialRuns<COMBINE_RUNS>;
constexpr int kLoadsInFlight = COMBINE_RUNS == 1 ? 8 : 4;
static_assert(SHARED_BYTES >= THREADS * sizeof(Piece));

DEVICE Piece& shared_row(int thread) { return shared_at<Piece>(shared_base() + thread * sizeof(Piece)); }

// With PREFIXED, each row also has the splits of a shared prefix.
using CombineArguments = Either<PREFIXED, PrefixArguments, SplitArguments>;
DEVICE const SplitArguments& common(const SplitArguments& args) { return args; }
DEVICE const SplitArguments& common(const PrefixArguments& args) { return args.common; }
DEVICE Span prefix_splits(const SplitArguments&, int) { return {0, 0}; }

extern "C" __global__ void __launch_bounds__(THREADS) attention_combine(const CombineArguments given) {
  const SplitArguments& args = common(given);
  const Params& p = args.params;
  const Problem& s = p.problem;
  const Split& split = args.split;
  const u32 pieces = THREADS / split.combine_threads, split_lane = threadIdx.x / pieces;
  const u64 piece = u64(blockIdx.x) * pieces + threadIdx.x % pieces;
  const u32 out_row = piece / Piece::kInRow, head = out_row % s.heads, token = out_row / s.heads % s.q_rows;
  const int column = piece % Piece::kInRow * Piece::kColumns;
  int index = out_row / s.heads / s.q_rows, query = token;
  pdl_wait();
  pdl_launch_dependents();
  if (const CuSeqlens<Along::kQueries> starts{p}; starts.data()) {
    index = starts.sequence_of(token);
    query -= starts[index];
  }
  // A token outside every sequence has no splits, and gets zeros. One past max_seqlen_q gets NaN.
  const bool in_sequence = index >= 0 && index < s.batch && query >= 0;
  const bool has_partials = query < split.rows / s.group;
  Span splits = {0, 0};
  if (in_sequence && has_partials) {
    splits = split.stream_k ? splits_to_combine(split)[index] : splits_of(split, index);
  }
  const bool is_wanted = out_row < s.total_queries && (PREFIXED || splits.size() != 1);

  Piece row;
  const auto gather = [&](Span some) {
    row.gather<kLoadsInFlight>(args, {int(some.begin + split_lane), some.end}, split.combine_threads,
                               head / s.group, query * s.group + head % s.group, column);
  };
  if (is_wanted) gather(splits);
  if (PREFIXED && is_wanted && !splits.empty()) gather(prefix_splits(given, index));
  if (split.combine_threads > 1) {
    shared_row(threadIdx.x) = row;
    __syncthreads();
    if (split_lane > 0) return;
#pragma unroll 3
    for (int other = 1; other < split.combine_threads; ++other)
      row.absorb<1>(&shared_row(threadIdx.x + other * pieces), exponent_scale(s));
  }
  if (in_sequence && !has_partials) row.poison();
  if (is_wanted) row.finish(args, clamp(index, 0, s.batch - 1), head, token, column);
}

}  // namespace ad
