// The backward pass on Hopper. As in flash/backward.cu, a block owns keys and computes transposed scores.
//
// Each step has five products, ordered so that one is running whenever a group does anything else: dQ of the
// step before goes out under the scores, the exponentials run under dP, and dS under dV.
#include "hopper/backward_producer.cuh"

namespace ad {

constexpr int kGroupQueries = kBlockQueries / kSharers;
// The groups split a tile of dQ by rows if it has enough, and otherwise by columns.
constexpr bool kSplitsSumRows = kBlockQueries == kGroups * kGroupRows;
constexpr int kSumColumns = kSplitsSumRows ? kDepth : kDepth / kGroups;

class Consumer {
 public:
  DEVICE Consumer(const Arguments& args, const Shared& shared, int group)
      : p_(args.backward.params), g_(args.backward.gradients), shared_(shared), group_(group) {}

  DEVICE void run() {
    for (int slot = 0;; slot = (slot + 1) % Item::kSlots) {
      shared_.key_ring.wait_full();
      const Item& item = shared_.item(slot);
      if (item.state == Item::kEnd) break;
      d_k_.clear();
      d_v_.clear();
      if (item.state == Item::kBusy) {
        zero_padding(item);
        walk_queries(item);
      }
      shared_.key_ring.release();
      store(d_k_, p_.problem.scale, item, g_.d_k, g_.d_k_strides, kHeadDim);
      store(d_v_, p_.problem.dropout_scale, item, g_.d_v, g_.d_v_strides, kValueDim);
    }
    if constexpr (kStagesSums) wait_float_sources();
  }

 private:
  using Scores = GroupAccumulator<kGroupQueries>;
  using QueryGradient = GroupAccumulator<kSumColumns>;

  // Where this group's work lies within the block's tiles.
  DEVICE int group_key() const { return kSharers == 1 ? group_ * kGroupRows : 0; }
  DEVICE int warp_key() const { return group_key() + warp_in_group() * 16; }
  DEVICE int share() const { return kSharers == 1 ? 0 : group_; }
  DEVICE int sum_row() const { return kSplitsSumRows ? group_ * kGroupRows : 0; }
  DEVICE int sum_column() const { return kSplitsSumRows ? 0 : group_ * kSumColumns; }

  DEVICE void zero_padding(const Item& item) const {
    const Sequence& sequence = item.sequence;
    const Span valid = {sequence.keys.begin - item.first_key, sequence.keys.end - item.first_key};
    if (valid.begin <= 0 && (valid.end >= kBlockKeys || sequence.k_first + sequence.keys.end == p_.problem.k_rows)) return;
    shared_.k[shared_.key_ring.stage()].zero_rows_outside<kConsumerThreads>(valid);
    shared_.v[shared_.key_ring.stage()].zero_rows_outside<kConsumerThreads>(valid);
    sync_named(kAllConsumers, kConsumerThreads);
  }

  DEVICE TileNote await_queries(const Item& item) const {
    shared_.query_ring.wait_full();
    const TileNote note = shared_.note();
    if (note.is(TileNote::kPadded)) {
      const Span valid = {0, item.sequence.q_len - note.first};
      shared_.q[shared_.query_ring.stage()].zero_rows_outside<kConsumerThreads>(valid);
      shared_.d_out[shared_.query_ring.stage()].zero_rows_outside<kConsumerThreads>(valid);
      sync_named(kAllConsumers, kConsumerThreads);
    }
    return note;
  }

  DEVICE void walk_queries(const Item& item) {
    const auto k = shared_.k[shared_.key_ring.stage()];
    const auto v = shared_.v[shared_.key_ring.stage()];
    QueryGradient unsent;
    TileNote previous = {-1, 0};
    while (!previous.is(TileNote::kLast)) {
      const TileNote note = await_queries(item);
      const auto q = shared_.q[shared_.query_ring.stage()];
      const auto d_out = shared_.d_out[shared_.query_ring.stage()];
      const int group_query = share() * kGroupQueries;

      Scores scores, d_scores;
      start_product<round_up(kHeadDim, 16)>(scores, by_outer(k, group_key()), by_outer(q, group_query));
      if (previous.first >= 0) send_query_gradient(unsent, item, previous);
      start_product<round_up(kValueDim, 16)>(d_scores, by_outer(v, group_key()), by_outer(d_out, group_query));

      const HeadScores head(p_, item.sequence.batch, note.number());
      const ScoreTile<Scores, true> tile(p_, item.sequence, head, note.first + group_query, item.first_key + warp_key());
      ScoreGradient<Scores, true> gradient(p_.problem, tile, {shared_at<RowTerms>(shared_.row_terms()), group_query});
      finish_products<1>(scores);
      gradient.recompute(scores, note.is(TileNote::kMixed), note.is(TileNote::kAtEdge));
      pin(scores);

      // Without dropout the weights are final here, and dV need not wait for dP.
      constexpr bool kEarlyValues = EARLY_VALUES && kSharers == 1 && !kHasDropout;
      Fragments<16, kGroupQueries> weights, d_weights;
      if constexpr (kEarlyValues) {
        weights.assign(scores);
        start_product<kGroupQueries>(d_v_, weights, by_depth(d_out), true);
      } else {
        // A wait that is a loop keeps the assembler from hoisting the next one over the exponentials.
        shared_.query_ring.wait_full();
      }
      finish_products<kEarlyValues ? 1 : 0>(d_scores);
      gradient.differentiate(scores, d_scores, Dropout(p_, item.sequence, note.number()));
      if constexpr (!kEarlyValues) weights.assign(scores);
      d_weights.assign(d_scores);

      const auto d_score_tile = shared_.d_scores[buffer_], weight_tile = shared_.weights[buffer_];
      buffer_ ^= 1;
      if constexpr (kSharers == 1) {
        if constexpr (!kEarlyValues) start_product<kGroupQueries>(d_v_, weights, by_depth(d_out), true);
        start_product<kGroupQueries>(d_k_, d_weights, by_depth(q), true);
      } else {
        store_fragments(weight_tile, weights, warp_key(), group_query);
      }
      if constexpr (kSumsQueries || kSharers > 1) {
        store_fragments(d_score_tile, d_weights, warp_key(), group_query);
        publish_shared();
        sync_named(kAllConsumers, kConsumerThreads);
      }
      if constexpr (kSharers > 1) {
        start_product<kBlockQueries>(d_v_, by_outer(weight_tile), by_depth(d_out, group_ * d_v_.kColumns), true);
        start_product<kBlockQueries>(d_k_, by_outer(d_score_tile), by_depth(q, group_ * d_k_.kColumns), true);
      }
      QueryGradient d_q;
      if constexpr (kSumsQueries) {
        start_product<kBlockKeys>(d_q, by_depth(d_score_tile, sum_row()), by_depth(k, sum_column()));
      }
      finish_products<kSumsQueries ? 1 : 0>(d_k_, d_v_);
      shared_.query_ring.release();
      if constexpr (kSumsQueries) {
        // Scaling moves dQ out of a product's registers. Reading those under a later product would make the
        // assembler run all products one at a time.
        finish_products<0>(d_q);
        unsent = d_q;
        unsent.scale(p_.problem.scale);
      }
      previous = note;
    }
    send_query_gradient(unsent, item, previous);
  }

  DEVICE void send_query_gradient(const QueryGradient& d_q, const Item& item, TileNote note) const {
    if constexpr (kSumsQueries) {
      QuerySums& sums = g_.query_sums[g_.first_tile(p_, item.sequence, note.number()) + u32(note.first) / kBlockQueries];
      const int row = sum_row() + warp_in_group() * 16;
      if (note.first + row >= item.sequence.q_len) return;
      if constexpr (kStagesSums) {
        // A warp's blocks are contiguous, so each warp sends its own and waits for no other.
        const int offset = QuerySums::block_offset(row, sum_column());
        const u32 staging = shared_.sums + offset * sizeof(float);
        wait_float_sources();
        __syncwarp();
#pragma unroll
        for (int n = 0; n < kSumColumns / 8; ++n) {
          const float(&x)[4] = d_q.block[0][n];
          const int index = QuerySums::block_offset(0, n * 8) + QuerySums::lane_offset(0);
          shared_at<Vector<float, 4>>(staging + index * sizeof(float)) = {{x[0], x[1], x[2], x[3]}};
        }
        publish_shared();
        __syncwarp();
        if (is_elected()) add_floats_async(sums.value + offset, staging, 16 * kSumColumns * sizeof(float));
      } else {
        sums.add(d_q, row, sum_column());
      }
    }
  }

  template <class Sum>
  DEVICE void store(const Sum& sum, float factor, const Item& item, void* data, const Strides& strides, int width) const {
    const Sequence& sequence = item.sequence;
    const int first = item.first_key + warp_key(), column = share() * Sum::kColumns;
    auto rows = rows_of<Element>(data, strides, sequence.batch, item.head, sequence.k_first + first);
    rows.first += column;
    store_scaled_rows(sum, {factor, factor}, rows, sequence.k_len - first, width - column);
  }

  const Params& p_;
  const Gradients& g_;
  Shared shared_;
  const int group_;
  int buffer_ = 0;
  GroupAccumulator<kSharers == 1 ? round_up(kHeadDim, 16) : kDepth / kSharers> d_k_;
  GroupAccumulator<kSharers == 1 ? round_up(kValueDim, 16) : kValueDepth / kSharers> d_v_;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_backward(const __grid_constant__ Arguments args) {
  const Shared shared;
  run_roles(
      shared, [&] { Producer(args, shared).run(); }, [&](int group) { Consumer(args, shared, group).run(); });
}

}  // namespace ad
