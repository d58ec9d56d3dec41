// The backward pass for long runs, from the inverted lists (pairs.cuh). It wastes no product, whether or not
// neighbouring queries agree.
//
// Tiling: a block takes an equal slice of the sorted pairs, so a tile of keys that all queries list is split
// like any other. For each tile in its slice, it keeps dK and dV in registers and walks over the queries that
// list it. All three gradients are summed by atomic adds.
// Waits: all threads copy. The block syncs when a step's Q and dO have landed, and again before it reads
// other warps' dS. The next rows load during the whole step.
#include "runs/backward.cuh"
#include "runs/pairs.cuh"

namespace ad {

static_assert(kStages == 2);

// The queries of one slice and one section that list a tile of keys, in rising order. A tag is the query.
struct ListingQueries {
  static constexpr int kNoTag = -1;

  const Sequence sequence;
  const int kv_head, count;
  const i64* const numbers;
  const int shift, section_start;  // The second is counted from the sequence's first query.

  // The clamp matters only if cu_seqlens are wrong.
  DEVICE int query(int i) const {
    return clamp(section_start + Pair::place_in_section(numbers[i], shift), 0, sequence.q_len - 1);
  }
  DEVICE int tag(int i) const { return query(i); }

  DEVICE bool any_within(Span queries) const {
    int i = queries.empty() ? -1 : count - 1;
    while (i >= 0 && query(i) >= queries.end) --i;
    return i >= 0 && query(i) >= queries.begin;
  }
};

// The atomic adds of dQ drain while the products for dV and dK run.
DEVICE void add_gradients(const RunBackwardArguments& args, Steps<ListingQueries>& steps, int stage,
                          const SumRows& rows, KeyGradient& d_k, ValueGradient& d_v) {
  using Part = Piece<kQueryColumns>;
#pragma unroll
  for (int column = 0; column < kQueryColumns; column += Part::kColumns) {
    const bool is_first = column == 0, is_last = column + Part::kColumns == kQueryColumns;
    Part d_q;
    const auto add = [&] {
      add_to_sums<kHeadDim, kDepth>(args.d_q_sums, d_q, rows, steps.warp_column() + column);
    };
    steps.start_query_gradient(d_q, column, false);
    if constexpr (!kWgmma) add();
    if (is_first) steps.start_value_gradient(d_v, stage, 0, true);
    if (is_last) steps.start_key_gradient(d_k, stage, 0, true);
    is_first&& is_last ? finish<2>(d_q) : is_first || is_last ? finish<1>(d_q) : finish<0>(d_q);
    if constexpr (kWgmma) add();
  }
  finish<0>(d_k, d_v);
}

DEVICE void walk_queries(const RunBackwardArguments& args, const ListingQueries& queries, Span tile) {
  const Problem& s = args.backward.params.problem;
  const Sequence& sequence = queries.sequence;
  Steps steps(args, queries);
  auto& keys = steps.shared.keys(0);
  const auto seeing = [&](int row) {
    return sequence.queries_of(tile.within({tile.begin + row, tile.begin + row + 1}));
  };

  __syncthreads();  // The last tile is done with shared memory.
  steps.load_rows(0, 0);
  if (const int row = threadIdx.x; row < kBlockKeys)
    keys[row].key = queries.any_within(seeing(row)) ? tile.begin + row : kNoKey;
  __syncthreads();
  steps.load_keys<false>(steps.shared.k, keys);
  steps.load_keys<true>(steps.shared.v, keys);

  const Span seen_by[] = {seeing(steps.warp_key() + lane_row(0)), seeing(steps.warp_key() + lane_row(1))};
  KeyGradient d_k;
  ValueGradient d_v;
  d_k.clear();
  d_v.clear();
  for (int first = 0, stage = 0; __any_sync(kAllLanes, first < steps.rows());
       first += kBlockQueries, stage ^= 1) {
    wait_for_copies();
    Scores scores, d_scores;
    const auto load_next = [&] {
      if (first + kBlockQueries < steps.rows()) steps.load_rows(first + kBlockQueries, stage ^ 1);
    };
    if constexpr (!kWgmma) load_next();
    steps.start_scores(scores, d_scores, stage);
    if constexpr (kWgmma) load_next();
    steps.differentiate(scores, d_scores, stage, [&](int r, int query) {
      return u32(query - seen_by[r].begin) < u32(seen_by[r].size());
    });

    const auto sum_row = [&](int r) {
      const int row = steps.warp_row() + lane_row(r), query = steps.shared.rows(stage).tag[row];
      const u32 token = u32(steps.batch()) * s.q_rows + sequence.q_first + query;
      return query == ListingQueries::kNoTag ? kNoRow : i64(token * s.heads + steps.head(first + row));
    };
    const SumRows rows = {{sum_row(0), sum_row(1)}};
    sync_operands();
    add_gradients(args, steps, stage, rows, d_k, d_v);
  }
  const SumRows rows = steps.key_sum_rows(keys);
  add_to_sums<kHeadDim, kDepth>(args.d_k_sums, d_k, rows, steps.split() * d_k.kColumns);
  add_to_sums<kValueDim, kValueDepth>(args.d_v_sums, d_v, rows, steps.split() * d_v.kColumns);
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    runs_backward_by_keys(const __grid_constant__ RunBackwardArguments args) {
  const Params& p = args.backward.params;
  const Pairs& pairs = args.pairs;
  const int shift = pairs.section_shift;
  const u32 end = lesser(blockIdx.x * pairs.slice + pairs.slice, pairs.count);
  for (u32 first = blockIdx.x * pairs.slice, next; first < end; first = next) {
    const i64 number = __shfl_sync(kAllLanes, pairs.numbers[first], 0);
    if (number == kNoPair) return;
    next = first;
    for (u32 alike = kAllLanes; alike == kAllLanes; next += __popc(alike)) {
      const u32 own = next + lane_index();
      alike = __ballot_sync(kAllLanes, own < end && (pairs.numbers[own] ^ number) >> shift == 0);
    }
    const Pair pair = Pair::of(number, p.problem, shift);
    const Sequence sequence = pair.sequence(p);
    const int section_start = (pair.query_row >> shift << shift) - sequence.q_first;
    walk_queries(
        args,
        {sequence, pair.kv_head(p.problem), int(next - first), pairs.numbers + first, shift, section_start},
        tile_from(pair.key_row - sequence.k_first));
  }
}

}  // namespace ad
