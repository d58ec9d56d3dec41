// The backward pass for short runs, in which neighbouring queries share the union of theirs.
//
// Tiling: a block owns kTileQueries queries, keeps their dQ in registers, and walks over their union
// (attention/run_union.cuh). dK and dV are summed by atomic adds, which take most of the time. The queries
// share those too, so at worst there are as many as if each query gathered its own keys.
// Waits: all threads copy. The block syncs when a step's K and V have landed, before it reads other warps'
// dS, and when it is done with K. The next keys load while it adds to dK and dV.
#include "attention/run_union.cuh"
#include "runs/backward.cuh"

namespace ad {

constexpr int kBlockKeys = BLOCK_KEYS;
static_assert(kStages == 1 && kTileQueries * kGroup <= kBlockQueries);

// A tag is the query's bit.
struct TileQueries {
  static constexpr int kNoTag = 0;

  const Sequence& sequence;
  const int kv_head, count, first;

  DEVICE int query(int i) const { return first + i; }
  static DEVICE int tag(int i) { return 1u << i; }
};

// Adds a step's dK or dV to its sums. start(piece, column) starts a product, and the atomic adds of one piece
// drain while the next is computed.
template <int kDim, class Gradient, class Start>
DEVICE void add_in_pieces(float* sums, const SumRows& rows, int split, Start start) {
  using Part = Piece<Gradient::kColumns>;
  constexpr int kPieces = Gradient::kColumns / Part::kColumns;
  Part parts[2];
  start(parts[0], 0);
#pragma unroll
  for (int n = 0; n < kPieces; ++n) {
    if (kWgmma && n + 1 < kPieces) start(parts[(n + 1) % 2], (n + 1) * Part::kColumns);
    n + 1 < kPieces ? finish<1>(parts[n % 2]) : finish<0>(parts[n % 2]);
    add_to_sums<kDim, kSplits * Gradient::kColumns>(sums, parts[n % 2], rows,
                                                    split * Gradient::kColumns + n * Part::kColumns);
    if (!kWgmma && n + 1 < kPieces) start(parts[(n + 1) % 2], (n + 1) * Part::kColumns);
  }
}

// A warp's rows of dQ, as store_scaled_rows() takes them.
struct QueryGradientRows {
  const Steps<TileQueries>& steps;
  const Sequence& sequence;
  const Gradients& g;

  DEVICE Element* operator[](int r) const {
    const int row = steps.warp_row() + r;
    return sequence.q_rows<Element>(g.d_q, g.d_q_strides, steps.head(row))[steps.query(row)] +
           steps.warp_column();
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    runs_backward_by_queries(const __grid_constant__ RunBackwardArguments args) {
  const Params& p = args.backward.params;
  const QueryTileWork work(p, args.unions.schedule, blockIdx.x);
  if (work.rows() <= 0) return;
  const RunUnion runs(args.unions, blockIdx.x);
  const TileQueries queries = {work.sequence, work.head, lesser(work.rows(), kTileQueries), work.first};
  Steps steps(args, queries);
  const Shared& shared = steps.shared;

  // The first threads look up a key each. Its run is loaded two steps ahead, and it is listed one step ahead.
  UnitedRun run = runs.load(threadIdx.x);
  const auto list_keys = [&](int first, int buffer) {
    if (threadIdx.x >= kBlockKeys) return;
    const SharedKey own = runs.key(work, run, first + threadIdx.x);
    shared.keys(buffer)[threadIdx.x] = {own.queries ? own.key : kNoKey, own.queries};
    run = runs.load(first + kBlockKeys + threadIdx.x);
  };
  steps.load_rows(0, 0);
  list_keys(0, 0);
  __syncthreads();
  steps.load_keys<false>(shared.k, shared.keys(0));
  steps.load_keys<true>(shared.v, shared.keys(0));

  Accumulator<Mma::kRows, kQueryColumns> d_q;
  d_q.clear();
  for (int first = 0, buffer = 0; __any_sync(kAllLanes, first < runs.size());
       first += kBlockKeys, buffer ^= 1) {
    wait_for_copies();
    Scores scores, d_scores;
    steps.start_scores(scores, d_scores, 0);
    list_keys(first + kBlockKeys, buffer ^ 1);
    const StepKey* own = shared.keys(buffer) + steps.warp_key();
    const u32 seen_by[] = {own[lane_row(0)].queries, own[lane_row(1)].queries};
    steps.differentiate(scores, d_scores, 0, [&](int r, int bit) { return (seen_by[r] & bit) != 0; });
    sync_operands();

    steps.start_query_gradient(d_q, 0, true);
    steps.load_keys<true>(shared.v, shared.keys(buffer ^ 1));
    finish<0>(d_q);
    __syncthreads();
    steps.load_keys<false>(shared.k, shared.keys(buffer ^ 1));

    const SumRows rows = steps.key_sum_rows(shared.keys(buffer));
    add_in_pieces<kValueDim, ValueGradient>(args.d_v_sums, rows, steps.split(), [&](auto& part, int column) {
      steps.start_value_gradient(part, 0, column, false);
    });
    add_in_pieces<kHeadDim, KeyGradient>(args.d_k_sums, rows, steps.split(), [&](auto& part, int column) {
      steps.start_key_gradient(part, 0, column, false);
    });
  }
  Copy::commit();
  Copy::wait();
  store_scaled_rows(d_q, {p.problem.scale, p.problem.scale},
                    QueryGradientRows{steps, work.sequence, args.backward.gradients},
                    steps.rows() - steps.warp_row(), kHeadDim - steps.warp_column());
}

}  // namespace ad
