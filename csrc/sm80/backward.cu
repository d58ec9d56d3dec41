// FlashAttention-2's backward pass: P anew, dV += P^T dO, dS = P (dO V^T - delta), dK += dS^T Q, dQ += dS K.
//
// Tiling: a block owns kBlockKeys keys, keeps their dK and dV in registers, and walks over the queries of
// their GQA group. Scores are transposed, keys by queries, so a warp holds P and dS just as dV and dK want
// them. dQ goes out through atomic adds, at which the blocks of a deterministic pass take turns.
// Waits: the block syncs when a step's Q and dO have landed, and again before it reads other warps' dS. With
// two stages the next ones load during the whole step, and with one, during the product for dQ.
#include "attention/turns.cuh"
#include "sm80/backward.cuh"

namespace ad {

constexpr int kStages = STAGES;
constexpr bool kOrderedDq = ORDERED_DQ;
// Wide heads don't fit one warp's registers. Then kSharers warps share their keys: they split the queries for
// the scores, swap those through shared memory, and split the head dim for dK and dV.
constexpr int kSharers = HEAD_DIM_SPLITS;
constexpr int kWarpKeys = kBlockKeys * kSharers / kWarps;
// The widest heads leave room for so few scores that each warp takes a single block of them, or none.
constexpr int kScoreKeys = kSharers > 2 ? Mma::kRows : kWarpKeys;
constexpr int kQueryParts = lesser(kSharers, kBlockQueries / Mma::kRows);
constexpr int kWarpQueries = kBlockQueries / kQueryParts, kScorers = kBlockKeys / kScoreKeys * kQueryParts;
static_assert(kScorers <= kWarps);

// How warps lie on a tile of dQ. As many as can take part, and then the squarest split, which reads the least
// shared memory.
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
  WeightTile weights{d_scores.end()};  // Only with sharers.
};
static_assert(SHARED_BYTES >= KeyTile::kBytes + ValueTile::kBytes +
                                  (kSharers > 1 ? 2 : 1) * WeightTile::kBytes +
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

template <int kRows, int kColumns>
DEVICE Accumulator<kRows, kColumns> query_gradient(const Shared& shared, int row, int column) {
  return multiply<kRows, kColumns, kBlockKeys>(left_transposed(shared.d_scores, row),
                                               right(shared.k, column));
}

DEVICE void add_to_query_sums(const QuerySums& sums, const Shared& shared, int warp) {
  constexpr WarpGrid kGrid = query_sum_grid();
  constexpr int kRows = kBlockQueries / kGrid.down, kColumns = kDepth / kGrid.across;
  if (kGrid.warps() < kWarps && warp >= kGrid.warps()) return;
  const int row = warp / kGrid.across * kRows, column = warp % kGrid.across * kColumns;
  // Beside dK and dV, a lane has registers for so many sums at a time.
  constexpr int kMostSums = 64, kRowsAtOnce = kRows / ceil_div(kRows * kColumns, kMostSums * kWarpSize);
  static_assert(kRowsAtOnce % Mma::kRows == 0 && kRows <= 2 * kRowsAtOnce);
  sums.add(query_gradient<kRowsAtOnce, kColumns>(shared, row, column), row, column);
  if constexpr (kRowsAtOnce < kRows)
    sums.add(query_gradient<kRowsAtOnce, kColumns>(shared, row + kRowsAtOnce, column), row + kRowsAtOnce,
             column);
}

// Blocks need not start in the order of their numbers.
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
  const int warp = warp_index(), warp_key = warp / kSharers * kWarpKeys, part = warp % kSharers;
  const bool is_scorer = kScorers == kWarps || warp < kScorers;
  const int score_key = (is_scorer ? warp / kQueryParts : 0) * kScoreKeys,
            warp_query = warp % kQueryParts * kWarpQueries;

  Accumulator<kWarpKeys, kDepth / kSharers> d_k;
  Accumulator<kWarpKeys, kValueDepth / kSharers> d_v;
  d_k.clear();
  d_v.clear();

  Walk::Step step = walk.first();
  if (walk.has(step)) {
    load_keys(shared.k, shared.v, p, sequence, walk.kv_head(p.problem), work.first);
    load_step(args, sequence, step, shared, 0);
  }

  // One warp passes the last step's turn on while another waits for this one's, so the block stalls once.
  i64 held = -1;
  const auto pass_held_turn = [&] {
    if (kOrderedDq && threadIdx.x == 0 && held >= 0) pass_turn(g, held);
  };
  const auto change_turns = [&] {
    if constexpr (kOrderedDq) {
      pass_held_turn();
      held = first_query_tile(g, p, sequence, step.head) + step.tile;
      if (warp == 1) await_turn(g, held, walk.turn(step));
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
    if constexpr (kSharers == 1) {
      multiply_add<kBlockQueries>(d_v, weights, right(d_out));
      multiply_add<kBlockQueries>(d_k, d_weights, right(q));
      change_turns();
    } else {
      if (is_scorer) store_fragments(shared.weights, weights, score_key, warp_query);
      change_turns();
      __syncthreads();
      multiply_add<kBlockQueries>(d_v, left(shared.weights, warp_key), right(d_out, part * d_v.kColumns));
      multiply_add<kBlockQueries>(d_k, left(shared.d_scores, warp_key), right(q, part * d_k.kColumns));
    }

    if constexpr (kStages == 1 || kSharers == 1) __syncthreads();
    if (kStages == 1 && walk.has(next)) load_step(args, sequence, next, shared, 0);
    add_to_query_sums({args, sequence, step.head, step.tile * kBlockQueries}, shared, warp);
    step = next;
  }

  __syncthreads();
  pass_held_turn();
  const auto store = [&](const auto& sum, u32 tile, void* data, const Strides& strides, int width) {
    auto rows = sequence.k_rows<Element>(data, strides, work.head, work.first + warp_key);
    rows.first += part * sum.kColumns;
    const u32 staging = tile + warp * sum.kRows * sum.kColumns * sizeof(Element);
    store_rows(sum, staging, rows, work.rows() - warp_key, width - part * sum.kColumns);
  };
  d_k.scale(p.problem.scale);
  if constexpr (kHasDropout) d_v.scale(p.problem.dropout_scale);
  store(d_k, shared.k.base, g.d_k, g.d_k_strides, kHeadDim);
  store(d_v, shared.v.base, g.d_v, g.d_v_strides, kValueDim);
}

}  // namespace ad
