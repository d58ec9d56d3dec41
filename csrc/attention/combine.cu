// The combine step of split-KV: rescales a row's parts to their common maximum, and sums them. Threads lie
// side by side over the output's rows and columns. Where there are many parts, several threads share each
// piece, so that all loads are in flight at once; only then does the block sync.
#include "attention/partial_row.cuh"

namespace ad {

// Finding a row's parts takes more instructions than joining them, so a large output has wider pieces.
using Piece = PartialRuns<COMBINE_RUNS>;
constexpr int kLoadsInFlight = COMBINE_RUNS == 1 ? 8 : 4;
static_assert(SHARED_BYTES >= THREADS * sizeof(Piece));

DEVICE Piece& shared_row(int thread) { return shared_at<Piece>(shared_base() + thread * sizeof(Piece)); }

// With PREFIXED, each row also has the parts of a shared prefix.
using MergeArguments = Either<PREFIXED, PrefixArguments, SplitArguments>;
DEVICE const SplitArguments& common(const SplitArguments& args) { return args; }
DEVICE const SplitArguments& common(const PrefixArguments& args) { return args.common; }
DEVICE Span prefix_items(const SplitArguments&, int) { return {0, 0}; }

extern "C" __global__ void __launch_bounds__(THREADS) attention_combine(const MergeArguments given) {
  const SplitArguments& args = common(given);
  const Params& p = args.params;
  const Problem& s = p.problem;
  const Split& split = args.split;
  const u32 pieces = THREADS / split.combine_threads, sharer = threadIdx.x / pieces;
  const u64 piece = u64(blockIdx.x) * pieces + threadIdx.x % pieces;
  const u32 line = piece / Piece::kInRow, head = line % s.heads, token = line / s.heads % s.q_rows;
  const int column = piece % Piece::kInRow * Piece::kColumns;
  int index = line / s.heads / s.q_rows, query = token;
  pdl_wait();
  pdl_launch_dependents();
  if (const Boundaries<Along::kQueries> starts{p}; starts.data()) {
    index = starts.sequence_of(token);
    query -= starts[index];
  }
  // A token outside every sequence has no parts, and gets zeros. One past max_seqlen_q gets NaN.
  const bool in_sequence = index >= 0 && index < s.batch && query >= 0;
  const bool has_slots = query < split.rows / s.group;
  Span items = {0, 0};
  if (in_sequence && has_slots) {
    items = split.stream_k ? items_to_merge(split)[index] : even_items(split, index);
  }
  const bool is_wanted = line < s.total_queries && (PREFIXED || items.size() != 1);

  Piece row;
  if (is_wanted) {
    row.gather<kLoadsInFlight>(args, {int(items.begin + sharer), items.end}, split.combine_threads,
                               head / s.group, query * s.group + head % s.group, column);
  }
  if (PREFIXED && is_wanted && !items.empty()) {
    const Span more = prefix_items(given, index);
    row.gather<kLoadsInFlight>(args, {int(more.begin + sharer), more.end}, split.combine_threads,
                               head / s.group, query * s.group + head % s.group, column);
  }
  if (split.combine_threads > 1) {
    shared_row(threadIdx.x) = row;
    __syncthreads();
    if (sharer > 0) return;
#pragma unroll 3
    for (int other = 1; other < split.combine_threads; ++other)
      row.absorb<1>(&shared_row(threadIdx.x + other * pieces), exponent_scale(s));
  }
  if (in_sequence && !has_slots) row.poison();
  if (is_wanted) row.finish(args, clamp(index, 0, s.batch - 1), head, token, column);
}

}  // namespace ad
