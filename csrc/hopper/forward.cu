// The forward pass on Hopper, after the design of FlashAttention-3 (Shah et al., 2024).
//
// Each consumer group owns 64 queries. It takes the softmax of one tile while the tensor cores multiply the
// tile before by its values, and the groups take turns to start their products. Tiles come as one stream, so
// this overlap carries on from one tile of queries to the next.
#include "flash/score_tile.cuh"
#include "flash/warp_softmax.cuh"
#include "hopper/forward_producer.cuh"

namespace ad {

constexpr bool kTakesTurns = TAKES_TURNS;

class Consumer {
 public:
  DEVICE Consumer(const Arguments& args, const Shared& shared, int group)
      : args_(args), p_(args.params), shared_(shared), group_(group), softmax_(p_.problem) {}

  DEVICE void run() {
    TileNote note = next_note();
    if (note.is(TileNote::kEnd)) return;
    if (group_ == kGroups - 1) pass_turn();
    Scores scores;
    await_queries(note);
    start_scores(scores);
    finish_products<0>(scores);
    release_keys(note);
    weigh(scores, note);
    weights_.assign(scores);

    TileNote previous = note;
    for (note = next_note(); !note.is(TileNote::kEnd);) {
      await_queries(note);
      await_values(previous);
      await_turn();
      start_scores(scores);
      start_output(previous);
      pass_turn();
      finish_products<1>(scores);
      release_keys(note);
      if (note.is(TileNote::kFirst)) finish_softmax(previous);
      const Softmax::Correction correction = weigh(scores, note);
      // This wait is a loop, which also keeps the assembler from hoisting the next one over the exponentials.
      const TileNote next = next_note();
      finish_products<0>(output_);
      shared_.v_ring.release();
      if (note.is(TileNote::kFirst)) {
        store_output(previous);
      } else {
        correction.apply(output_);
      }
      weights_.assign(scores);
      previous = note;
      note = next;
    }

    await_values(previous);
    start_output(previous);
    finish_softmax(previous);
    finish_products<0>(output_);
    store_output(previous);
  }

 private:
  using Scores = GroupAccumulator<kBlockKeys>;
  using Softmax = WarpSoftmax<16>;

  DEVICE TileNote next_note() const {
    shared_.k_ring.wait_full();
    return shared_.note();
  }

  DEVICE void await_queries(TileNote note) const {
    if (note.is(TileNote::kFirst)) shared_.q_ring.wait_full();
  }

  DEVICE void await_turn() const {
    if constexpr (kTakesTurns) sync_named(kTurn + group_, 2 * kGroupThreads);
  }
  DEVICE void pass_turn() const {
    if constexpr (kTakesTurns) arrive_named(kTurn + (group_ + 1 == kGroups ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  DEVICE int first_query(const Item& item) const { return item.first_query + group_ * kGroupRows + warp_in_group() * 16; }

  DEVICE void start_scores(Scores& scores) const {
    start_product<kDepth>(scores, by_outer(shared_.q[shared_.q_ring.stage()], group_ * kGroupRows),
                          by_outer(shared_.k[shared_.k_ring.stage()]));
  }

  DEVICE void release_keys(TileNote note) {
    shared_.k_ring.release();
    if (note.is(TileNote::kLast)) shared_.q_ring.release();
  }

  DEVICE Softmax::Correction weigh(Scores& scores, TileNote note) {
    const Item& item = shared_.item(note.number());
    const HeadScores head(p_, item.sequence.batch, item.head);
    const ScoreTile<Scores> tile(p_, item.sequence, head, first_query(item), note.first);
    tile.squash_all(scores);
    tile.finish(scores, note.is(TileNote::kMixed), note.is(TileNote::kAtEdge));
    const Softmax::Correction correction = softmax_.follow_peaks(scores);
    softmax_.weigh(scores);
    tile.drop(Dropout(p_, item.sequence, item.head), scores);
    // Otherwise the compiler sinks the exponentials below the wait for the product that they should overlap.
    pin(scores);
    return correction;
  }

  DEVICE void await_values(TileNote note) const {
    shared_.v_ring.wait_full();
    if (note.is(TileNote::kPadded)) {
      // Every group writes the same zeros, which spares them waiting for each other.
      const Span keys = shared_.item(note.number()).keys;
      shared_.v[shared_.v_ring.stage()].zero_rows_outside<kGroupThreads>({keys.begin - note.first, keys.end - note.first});
      sync_named(kOwnGroup + group_, kGroupThreads);
    }
  }

  DEVICE void start_output(TileNote note) {
    start_product<kBlockKeys>(output_, weights_, by_depth(shared_.v[shared_.v_ring.stage()]), !note.is(TileNote::kFirst));
  }

  DEVICE void finish_softmax(TileNote note) {
    const Item& item = shared_.item(note.number());
    softmax_.finish(normalizers_, p_, args_.outputs, item.sequence, item.head, first_query(item));
    softmax_.reset();
  }

  DEVICE void store_output(TileNote note) const {
    const Item& item = shared_.item(note.number());
    const Sequence& sequence = item.sequence;
    const int first = first_query(item);
    const auto rows = rows_of<Element>(args_.outputs.out, args_.outputs.strides, sequence.batch, item.head, sequence.q_first + first);
    store_scaled_rows(output_, normalizers_, rows, sequence.q_len - first, kValueDim);
  }

  const Arguments& args_;
  const Params& p_;
  Shared shared_;
  const int group_;
  Softmax softmax_;
  float normalizers_[Softmax::kLaneRows];
  Fragments<16, kBlockKeys> weights_;
  GroupAccumulator<kValueDepth> output_;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_forward(const __grid_constant__ Arguments args) {
  if (threadIdx.x == kWarpSize) {
    prefetch_map(args.q);
    prefetch_map(args.k);
    prefetch_map(args.v);
  }
  const Shared shared;
  run_roles(
      shared, [&] { Producer(args, shared).run(); }, [&](int group) { Consumer(args, shared, group).run(); });
}

}  // namespace ad
