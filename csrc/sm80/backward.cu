// FlashAttention-2's backward pass: dV += P^T dO, dS = P (dO V^T - delta), dK += dS^T Q, dQ += dS K.
//
// Tiling: a block owns kBlockKeys keys, keeps their dK and dV in registers, and walks over the queries of
// their GQA group. Scores are transposed, keys by queries, so P and dS are already the left operands of dV
// and dK. dQ is summed by atomic adds, which a deterministic pass orders as turns.cuh describes.
// Waits: the block syncs when a step's Q and dO have landed, and again before it reads other warps' dS. With
// two stages the next ones load during the whole step, and with one, during the product for dQ.
#include "attention/turns.cuh"
#include "sm80/backward.cuh"

namespace ad {

constexpr int kStages = STAGES;
constexpr bool kOrderedDq = ORDERED_DQ;
// A wide head's dK and dV don't fit one warp's registers. Then kHeadDimSplits warps have the same keys. They
// split the queries for P and dS, exchange those through shared memory, and split the head dim for dK and dV.
constexpr int kHeadDimSplits = HEAD_DIM_SPLITS;
constexpr int kWarpKeys = kBlockKeys * kHeadDimSplits / kWarps;
// With the widest heads, tiles are so small that a warp computes one 16 x 16 block of scores, or none.
constexpr int kScoreKeys = kHeadDimSplits > 2 ? Mma::kRows : kWarpKeys;
constexpr int kQuerySplits = lesser(kHeadDimSplits, kBlockQueries / Mma::kRows);
constexpr int kWarpQueries = kBlockQueries / kQuerySplits, kScorers = kBlockKeys / kScoreKeys * kQuerySplits;
static_assert(kScorers <= kWarps);

// The warp layout for dQ. It uses the most warps, and then the squarest shape, which reads the least.
struct WarpGrid {
  int down, across;

  DEVICE constexpr int warps() const { return down * across; }
  DEVICE constexpr int reads() const { return kBlockQueries / down + kDepth / across; }
};

DEVICE constexpr WarpGrid query_sum_grid() {
  WarpGrid best = {1, 1};
  for (int across = 1; across <= kWarps; ++across) {
    for (WarpGrid grid = {1, across}; grid.warps() <= kWarps; ++grid.down) {
      if (kBlockQueries % (Mma::kRows * grid.down) != 0 || kDepth % (2 * Mma::kColumns * across) != 0)
        continue;
      if (grid.warps() == best.warps() ? grid.reads() < best.reads() : grid.warps() > best.warps())
        best = grid;
    }
  }
  return best;
}

using WeightTile = SharedTile<kBlockKeys, kBlockQueries>;
using Scores = Accumulator<kScoreKeys, kWarpQueries>;
using Walk = Either<kOrderedDq, OrderedQueryWalk<kBlockKeys>, QueryWalk<kBlockKeys>>;

struct Shared {
  KeyTile k{shared_base()};
  ValueTile v{k.end()};
  QueryTile q{v.end()};
  OutputTile d_out{q[kStages].base};
  u32 terms = d_out[kStages].base;
  WeightTile d_scores{terms + kStages * u32(sizeof(RowTerms))};
  WeightTile weights{d_scores.end()};  // Only if the head dim is split.
};
static_assert(SHARED_BYTES >= KeyTile::kBytes + ValueTile::kBytes +
                                  (kHeadDimSplits > 1 ? 2 : 1) * WeightTile::kBytes +
                                  kStages * (QueryTile::kBytes + OutputTile::kBytes + sizeof(RowTerms)));

DEVICE void load_step(const BackwardArguments& args, const Sequence& sequence, Walk::Step step,
                      const Shared& shared, int stage) {
  load_queries(shared.q[stage], shared.d_out[stage], args, sequence, step.head, step.tile * kBlockQueries);
  load_row_terms(shared.terms + stage * sizeof(RowTerms), args, sequence, step.head, step.tile);
  Copy::commit();
}

template <int kSummed, class Left, class Right>
DEVICE Scores dot_products(bool is_scorer, const Left& a, const Right& b) {
  return is_scorer ? multiply<kScoreKeys, kWarpQueries, kSummed>(a, b) : Scores{};
}

DEVICE void add_to_query_sums(const QuerySums& sums, const Shared& shared, int warp) {
  constexpr WarpGrid kGrid = query_sum_grid();
  constexpr int kRows = kBlockQueries / kGrid.down, kColumns = kDepth / kGrid.across;
  if (kGrid.warps() < kWarps && warp >= kGrid.warps()) return;
  const int row = warp / kGrid.across * kRows, column = warp % kGrid.across * kColumns;
  // Beside dK and dV, a lane has registers for only kMostSums elements of dQ at a time.
  constexpr int kMostSums = 64, kRowsAtOnce = kRows / ceil_div(kRows * kColumns, kMostSums * kWarpSize);
  static_assert(kRowsAtOnce % Mma::kRows == 0 && kRows % kRowsAtOnce == 0);
#pragma unroll
  for (int step = 0; step < kRows; step += kRowsAtOnce) {
    const auto d_scores = left_transposed(shared.d_scores, row + step);
    sums.add(multiply<kRowsAtOnce, kColumns, kBlockKeys>(d_scores, right(shared.k, column)), row + step,
             column);
  }
}

// Blocks need not start in the order of blockIdx, so a deterministic pass numbers them as they start.
DEVICE u32 draw_ticket(const Gradients& g) {
  u32& ticket = shared_at<u32>(Shared().d_scores.base);
  if (threadIdx.x == 0) ticket = atomicAdd(ticket_counter(g), 1u);
  __syncthreads();
  return ticket;
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    sm80_backward(const BackwardArguments args) {
  const Params& p = args.params;
  const Gradients& g = args.gradients;
  const Walk::KeyWork work(p, args.schedule, kOrderedDq ? draw_ticket(g) : blockIdx.x);
  if (work.rows() <= 0) return;
  const Sequence& sequence = work.sequence;
  const Walk walk(args, work);
  const Shared shared;
  const int warp = warp_index(), warp_key = warp / kHeadDimSplits * kWarpKeys,
            dim_split = warp % kHeadDimSplits;
  const bool is_scorer = kScorers == kWarps || warp < kScorers;
  const int score_key = (is_scorer ? warp / kQuerySplits : 0) * kScoreKeys,
            warp_query = warp % kQuerySplits * kWarpQueries;

  Accumulator<kWarpKeys, kDepth / kHeadDimSplits> d_k;
  Accumulator<kWarpKeys, kValueDepth / kHeadDimSplits> d_v;
  d_k.clear();
  d_v.clear();

  Walk::Step step = walk.first();
  if (walk.has(step)) {
    load_keys(shared.k, shared.v, p, sequence, walk.kv_head(p.problem), work.first);
    load_step(args, sequence, step, shared, 0);
  }

  // One warp releases the last step's semaphore while another waits for the next, so the block stalls once.
  i64 held = -1;
  const auto pass_held_turn = [&] {
    if (kOrderedDq && threadIdx.x == 0 && held >= 0) pass_dq_turn(g, held);
  };
  const auto change_turns = [&] {
    if constexpr (kOrderedDq) {
      pass_held_turn();
      held = first_query_tile(g, p, sequence, step.head) + step.tile;
      if (warp == 1) wait_for_dq_turn(g, held, walk.turn(step));
    }
  };

  for (int stage = 0; walk.has(step); stage = (stage + 1) % kStages) {
    const Walk::Step next = walk.after(step);
    Copy::wait();
    __syncthreads();
    if (kStages == 2 && walk.has(next)) load_step(args, sequence, next, shared, 1 - stage);
    const QueryTile q = shared.q[stage];
    const OutputTile d_out = shared.d_out[stage];

    const ScoreMod<> mod(p, sequence, step.head);
    const RowTerms& terms = shared_at<RowTerms>(shared.terms + stage * sizeof(RowTerms));
    ScoreGradient<Scores, true> gradient{
        {mod, step.tile * kBlockQueries + warp_query, work.first + score_key}, terms, warp_query};
    gradient.tile.prefetch_mask(walk.is_mixed(step));
    Scores scores =
        dot_products<kDepth>(is_scorer, left(shared.k, score_key), right_transposed(q, warp_query));
    gradient.recompute(scores, walk.is_mixed(step));
    Scores d_scores =
        dot_products<kValueDepth>(is_scorer, left(shared.v, score_key), right_transposed(d_out, warp_query));
    gradient.differentiate(scores, d_scores, Dropout(p, sequence, step.head),
                           is_scorer ? g.d_captured : nullptr);

    const Fragments weights(scores), d_weights(d_scores);
    if (is_scorer) store_fragments(shared.d_scores, d_weights, score_key, warp_query);
    if constexpr (kHeadDimSplits == 1) {
      multiply_add<kBlockQueries>(d_v, weights, right(d_out));
      multiply_add<kBlockQueries>(d_k, d_weights, right(q));
      change_turns();
    } else {
      if (is_scorer) store_fragments(shared.weights, weights, score_key, warp_query);
      change_turns();
      __syncthreads();
      multiply_add<kBlockQueries>(d_v, left(shared.weights, warp_key),
                                  right(d_out, dim_split * d_v.kColumns));
      multiply_add<kBlockQueries>(d_k, left(shared.d_scores, warp_key), right(q, dim_split * d_k.kColumns));
    }

    if constexpr (kStages == 1 || kHeadDimSplits == 1) __syncthreads();
    if (kStages == 1 && walk.has(next)) load_step(args, sequence, next, shared, 0);
    add_to_query_sums({args, sequence, step.head, step.tile * kBlockQueries}, shared, warp);
    step = next;
  }

  __syncthreads();
  pass_held_turn();
  const auto store = [&](const auto& sum, u32 tile, void* data, const Strides& strides, int width) {
    auto rows = sequence.k_rows<Element>(data, strides, work.head, work.first + warp_key);
    rows.first += dim_split * sum.kColumns;
    const u32 staging = tile + warp * sum.kRows * sum.kColumns * sizeof(Element);
    store_rows(sum, staging, rows, work.rows() - warp_key, width - dim_split * sum.kColumns);
  };
  d_k.scale(p.problem.scale);
  if constexpr (kHasDropout) d_v.scale(p.problem.dropout_scale);
  store(d_k, shared.k.base, g.d_k, g.d_k_strides, kHeadDim);
  store(d_v, shared.v.base, g.d_v, g.d_v_strides, kValueDim);
}

}  // namespace ad
