// The backward pass for float32 on tensor cores, with the maths of sm80/backward.cu.
//
// Tiling: a block owns kBlockKeys keys, keeps their dK and dV in registers, and walks over the queries of
// their GQA group. kHeadDimSplits warps have the same keys. They split the queries for P and dS, which go to
// shared memory, and then the head dim for dK and dV. Atomic adds go straight to dQ and the bias's gradient.
// Waits: the block syncs when Q and dO have landed, when P and dS are complete, and when dK and dV have read
// Q and dO. The next ones load during the product for dQ.
#include "attention/mma_backward.cuh"
#include "tf32/products.cuh"

namespace ad {

constexpr int kBlockKeys = BLOCK_KEYS, kHeadDimSplits = HEAD_DIM_SPLITS;
constexpr int kWarpKeys = kBlockKeys * kHeadDimSplits / kWarps, kWarpQueries = kBlockQueries / kHeadDimSplits;
constexpr bool kTrainsBias = TRAINS_BIAS;
// The most columns of P or dS that a warp holds in registers at a time.
constexpr int kMostWeights = 32;

DEVICE constexpr int share_of(int width, int warps) {
  return round_up(ceil_div(width, warps), Tf32::kColumns);
}

using Scores = Accumulator<kWarpKeys, kWarpQueries>;
using WeightTile = PaddedTile<kBlockKeys, kBlockQueries>;
using Walk = QueryWalk<kBlockKeys>;

struct Shared {
  PaddedTile<kBlockKeys, kHeadDim> k{shared_base()};
  PaddedTile<kBlockKeys, kValueDim> v{k.end()};
  PaddedTile<kBlockQueries, kHeadDim> q{v.end()};
  PaddedTile<kBlockQueries, kValueDim> d_out{q.end()};
  u32 terms = d_out.end();
  WeightTile d_scores{terms + u32(sizeof(RowTerms))};
  WeightTile weights{d_scores.end()};  // Only if the head dim is split.
};
static_assert(SHARED_BYTES >= PaddedTile<kBlockKeys + kBlockQueries, kHeadDim>::kBytes +
                                  PaddedTile<kBlockKeys + kBlockQueries, kValueDim>::kBytes +
                                  sizeof(RowTerms) + lesser(kHeadDimSplits, 2) * WeightTile::kBytes);

DEVICE void load_step(const Shared& shared, const BackwardArguments& args, const Sequence& sequence,
                      Walk::Step step) {
  load_queries(shared.q, shared.d_out, args, sequence, step.head, step.tile * kBlockQueries);
  load_row_terms(shared.terms, args, sequence, step.head, step.tile);
  Copy::commit();
}

DEVICE void store_scores(const WeightTile& tile, const Scores& scores, int key, int query) {
  const WeightTile own = tile.from(key + lane_row(), query + lane_column());
  Scores::each([&](int r, int c) {
    if (c % 2 == 0)
      own.at<2>(Scores::row_step(r), Scores::column_step(c)) = {{scores.at(r, c), scores.at(r, c + 1)}};
  });
}

DEVICE void add_to_bias(const Tf32BackwardArguments& own, const Sequence& sequence, int head,
                        const ScoreTile<Scores, true>& tile, const Scores& d_scores) {
  const ScoreStrides& strides = own.d_bias_strides;
  const ScoreIndex first = tile.index(0, 0);
  float* start = own.d_bias + (u32(sequence.batch) / u32(own.rows_in_sum) * strides.batch +
                               head * strides.head + first.query * strides.query + first.key);
  Scores::each([&](int r, int c) {
    const ScoreIndex at = tile.index(r, c);
    if (at.query_step < sequence.q_len - at.query && at.key_step < sequence.k_len - at.key)
      reduce_add(start + at.query_step * strides.query + at.key_step, d_scores.at(r, c));
  });
}

// dV += P^T dO or dK += dS^T Q, for a warp's keys and the columns from `column` on.
template <class Sum, class Tile>
DEVICE void add_to_keys(Sum& sum, const WeightTile& tile, int key, const Tile& rows, int column,
                        int queries) {
  using Weights = Accumulator<kWarpKeys, lesser(kBlockQueries, kMostWeights)>;
#pragma unroll 1
  for (int query = 0; query < kBlockQueries && (query == 0 || query < queries); query += Weights::kColumns) {
    const WeightTile own = tile.from(key + lane_row(), query + lane_column());
    Weights weights;
    Weights::each([&](int r, int c) {
      weights.at(r, c) = own.at<2>(Weights::row_step(r), Weights::column_step(c & ~1)).at[c % 2];
    });
    sum.add(weights, rows, query, column);
  }
}

// dQ += dS K over the block's `keys`, for the first `queries` rows.
DEVICE void add_to_queries(const Rows<float>& d_q, int queries, const Shared& shared, Span keys,
                           float scale) {
  using Weights = Accumulator<Tf32::kRows, lesser(kBlockKeys, kMostWeights)>;
  constexpr int kDown = kBlockQueries / Weights::kRows, kColumns = share_of(kHeadDim, kWarps / kDown);
  static_assert(kWarps % kDown == 0);
  const int warp = warp_index(), query = warp % kDown * Weights::kRows, column = warp / kDown * kColumns;
  if (query >= queries || column >= kHeadDim) return;

  WeightedSum<Weights::kRows, kColumns> sum;
  const Span groups = keys.tiles<Weights::kColumns>();
#pragma unroll 1
  for (int group = groups.begin; group < groups.end; ++group) {
    const int key = group * Weights::kColumns;
    const WeightTile own = shared.d_scores.from(key + lane_column(), query + lane_row());
    Weights weights;
    Weights::each([&](int r, int c) {
      weights.at(r, c) = own.at(Weights::column_step(c), Weights::row_step(r)).at[0];
    });
    sum.add(weights, shared.k, key, column);
  }
  sum.scale(scale);
  sum.each_run([&](int row, int step, auto run) {
    if (query + row >= queries || (kHeadDim % kColumns != 0 && column + step >= kHeadDim)) return;
    reduce_add<sizeof run / sizeof(float)>(d_q[query + row] + column + step, run.at);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    tf32_backward(const Tf32BackwardArguments own) {
  const BackwardArguments& args = own.backward;
  const Params& p = args.params;
  const Gradients& g = args.gradients;
  pdl_wait();
  const Walk::KeyWork work(p, args.schedule, blockIdx.x);
  if (work.rows() <= 0) return;
  const Sequence& sequence = work.sequence;
  const Walk walk(args, work);
  const Shared shared;
  const int warp = warp_index(), key = warp / kHeadDimSplits * kWarpKeys, dim_split = warp % kHeadDimSplits;
  const int query = dim_split * kWarpQueries;
  constexpr int kKeyColumns = share_of(kHeadDim, kHeadDimSplits),
                kValueColumns = share_of(kValueDim, kHeadDimSplits);
  WeightedSum<kWarpKeys, kKeyColumns> d_k;
  WeightedSum<kWarpKeys, kValueColumns> d_v;

  Walk::Step step = walk.first();
  if (walk.has(step)) {
    load_keys(shared.k, shared.v, p, sequence, walk.kv_head(p.problem), work.first);
    load_step(shared, args, sequence, step);
  }

  while (walk.has(step)) {
    const Walk::Step next = walk.after(step);
    const bool mixed = walk.is_mixed(step);
    const int first_query = step.tile * kBlockQueries, queries = sequence.q_len - first_query;
    const Span all_seen = sequence.keys_of({first_query, first_query + kBlockQueries});
    const Span seen = Span{all_seen.begin - work.first, all_seen.end - work.first}.within({0, kBlockKeys});
    const bool is_seen = !seen.within({key, key + kWarpKeys}).empty();
    Copy::wait();
    __syncthreads();

    Scores weights, d_scores;
    if (is_seen && query < queries) {
      const ScoreMod<> mod(p, sequence, step.head);
      ScoreGradient<Scores, true> gradient{
          {mod, first_query + query, work.first + key}, shared_at<RowTerms>(shared.terms), query};
      weights = dots<kWarpKeys, kWarpQueries, true>(shared.k, key, shared.q, query);
      gradient.recompute(weights, mixed);
      d_scores = dots<kWarpKeys, kWarpQueries>(shared.v, key, shared.d_out, query);
      gradient.differentiate<false>(weights, d_scores, Dropout(p, sequence, step.head), g.d_captured);
      if constexpr (kTrainsBias) add_to_bias(own, sequence, step.head, gradient.tile, d_scores);
      Scores::each([&](int r, int c) { d_scores.at(r, c) *= gradient.derivative.at(r, c); });
    } else {
      weights.clear();
      d_scores.clear();
    }
    store_scores(shared.d_scores, d_scores, key, query);
    if constexpr (kHeadDimSplits > 1) {
      store_scores(shared.weights, weights, key, query);
      __syncthreads();
    }

    if (is_seen) {
      if constexpr (kHeadDimSplits == 1) {
        d_v.add(weights, shared.d_out, 0);
      } else {
        add_to_keys(d_v, shared.weights, key, shared.d_out, dim_split * kValueColumns, queries);
      }
      add_to_keys(d_k, shared.d_scores, key, shared.q, dim_split * kKeyColumns, queries);
    }
    __syncthreads();
    if (walk.has(next)) load_step(shared, args, sequence, next);
    add_to_queries(sequence.q_rows<float>(g.d_q, g.d_q_strides, step.head, first_query), queries, shared,
                   seen, p.problem.scale);
    step = next;
  }

  const auto store = [&](const auto& sum, void* data, const Strides& strides, int column, int width) {
    const Rows<float> rows = sequence.k_rows<float>(data, strides, work.head, work.first + key);
    sum.store(rows.from_column(column), work.rows() - key, width - column);
  };
  d_k.scale(p.problem.scale);
  if constexpr (kHasDropout) d_v.scale(p.problem.dropout_scale);
  store(d_k, g.d_k, g.d_k_strides, dim_split * kKeyColumns, kHeadDim);
  store(d_v, g.d_v, g.d_v_strides, dim_split * kValueColumns, kValueDim);
}

}  // namespace ad
