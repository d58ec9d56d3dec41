// FlashAttention-3's forward pass (Shah et al., 2024), as a persistent, warp-specialised kernel.
//
// Tiling: an item is 64 queries for each consumer warpgroup, against tiles of kBlockKeys keys. Tiles come as
// one stream, so the overlap below carries on from one item to the next. Values over 256 wide come in slices.
// Waits: the producer waits for empty buffers in the rings of Q, K and V, and the consumers for full ones. A
// consumer starts S = Q K^T of one tile together with O += P V of the tile before, and takes the online
// softmax of S while the latter runs. The consumers ping-pong: each starts its products in its turn, and has
// its softmax during the others', or the reverse.
#include "attention/mask_bits.cuh"
#include "attention/score_tile.cuh"
#include "attention/softmax.cuh"
#include "sm90/forward_producer.cuh"
#include "sm90/forward_products.cuh"

namespace ad {

// Whether kValueDim is a slice of wider values.
constexpr bool kSliced = SLICED;
// Wide outputs leave few registers, and their products are long enough to hide a slow step.
constexpr bool kIsNarrow = kValueDepth <= 128;
// Dropout and 8-bit products need the registers.
constexpr bool kSpeculates = (kIsNarrow || !kMayClimb) && !kHasDropout && !kInt8Keys;
constexpr bool kPrefetchesBias = !kStagesBias && kConsumers == 2 && kIsNarrow;

// P V is over by the time that the exponentials begin, so they can be packed over its weights.
constexpr bool kValuesEndEarly = kFloat8Values || kHasScoreMod;
// Otherwise they are packed beside those, and copied later: while Q K^T runs, if that is long enough.
constexpr bool kPacksAhead = !kValuesEndEarly && (kSpeculates || kInt8Keys);
constexpr bool kCopiesLate = kIsNarrow && kDepth >= 128;
// The softmax takes longer than the products, so that is what the consumers take turns at.
constexpr bool kTurnsAtSoftmax = kIsNarrow && kConsumers == 2 && (kHasScoreMod || kHasSoftcap) && !kInt8Keys;

class Consumer {
 public:
  DEVICE Consumer(const Sm90ForwardArguments& args, const Shared& shared, int group)
      : args_(args),
        p_(args.params),
        shared_(shared),
        group_(group),
        softmax_(p_.problem),
        values_(staging()) {}

  DEVICE void run() {
    TileNote previous = next_note();
    if (previous.is(TileNote::kEnd)) return;
    // No product reads these zeros. Left undefined, the registers make assemblers before CUDA 12.9 run all
    // products one at a time.
    output_.clear();
    pin(output_);
    if (group_ == kConsumers - 1) pass_turn();
    step<kOpening>(previous, previous);
    for (TileNote note = next_note();; previous = note, note = next_note()) {
      for (; (kIsNarrow || kInt8Keys) && is_steady(note, previous); previous = note, note = next_note())
        step<kSteady>(note.without(kUnsteady), previous.without(kHasPadding));
      if (note.is(TileNote::kEnd)) break;
      step<kAny>(note, previous);
    }
    await_values(previous);
    if constexpr (kCopiesLate) copy_weights(previous);
    values_.start(output_, weights_, shared_, previous);
    finish_softmax(previous);
    finish_products<0>(output_);
    store_output(previous);
  }

 private:
  using Softmax = OnlineSoftmax<Scores>;

  // Most tiles are steady: they go on with an item, and hide nothing. A warp's steps are one chain, in which
  // a branch costs as much as three exponentials, so those tiles have a loop of their own.
  enum Step { kOpening, kSteady, kAny };
  static constexpr u32 kUnsteady = TileNote::kFirst | TileNote::kMixed | TileNote::kAtEdge | TileNote::kEnd;
  static DEVICE bool is_steady(TileNote note, TileNote previous) {
    return !((note.bits & kUnsteady) | (previous.bits & kHasPadding));
  }

  // Takes the softmax of the tile of `note`, and adds the one before it, if any, to the output.
  template <Step kStep>
  DEVICE void step(TileNote note, TileNote previous) {
    constexpr bool kHasPrevious = kStep != kOpening;
    const Item& item = shared_.item(note.number());
    const ScoreMod<> mod(p_, item.sequence, head_of(item));
    ScoreTile<Scores> tile(mod, first_query(item), note.first);
    if constexpr (kPrefetchesBias) tile.prefetch_bias();
    tile.hoist_loads();
    tile.take_mask(mask_bits(item, note));
    keys_.prepare(shared_, {args_, item}, note, warp_row());
    values_.prepare(shared_);

    Keys::Sums sums;
    start_products<kHasPrevious>(sums, previous);
    take_bias(tile);
    finish_products<kHasPrevious>(sums);
    shared_.k_ring.release();
    const auto& dots = keys_.dots(sums, shared_, note);

    // P V still owns output_, so changes to it wait.
    const bool fresh = note.is(TileNote::kFirst);
    bool rescales = false;
    const auto note_factors = [&](const float (&factor)[Softmax::kLaneRows]) {
      rescales = true;
#pragma unroll
      for (int r = 0; r < Softmax::kLaneRows; ++r) factors_[r] = fresh ? factors_[r] : factor[r];
    };
    Scores scores;
    if constexpr (kHasPrevious && kTurnsAtSoftmax) await_turn();
    if constexpr (kWeighsRoughly && kStep == kSteady) {
      weigh_roughly(dots, softmax_, new_weights(), note_factors, [&] { finish_early_values(); });
    } else {
      scores = as_floats(dots);
      tile.apply(scores, note.is(TileNote::kMixed), note.is(TileNote::kAtEdge));
      if (kHasPrevious && fresh) finish_softmax(previous);
      weigh<kHasPrevious>(scores, tile, item, note_factors);
    }
    if constexpr (kHasPrevious && kTurnsAtSoftmax) pass_turn();

    if constexpr (kHasPrevious) {
      if constexpr (!kValuesEndEarly) finish_products<0>(output_);
      shared_.v_ring.release();
    }
    if (kHasPrevious && !fresh) {
      values_.go_on(output_);
      if (rescales) values_.rescale(output_, factors_);
    } else {
      if constexpr (kHasPrevious) store_output(previous);
      values_.begin();
    }
    if constexpr (!kValuesEndEarly && !kPacksAhead) weights_.assign(scores);
    if constexpr (!kCopiesLate) copy_weights(note);
  }

  template <bool kHasPrevious>
  DEVICE void start_products(Keys::Sums& sums, TileNote previous) {
    if constexpr (!kHasPrevious) return keys_.start(sums, shared_, group_);
    if constexpr (!kIsNarrow) await_values(previous);
    if constexpr (!kTurnsAtSoftmax) await_turn();
    keys_.start(sums, shared_, group_);
    if constexpr (kCopiesLate) copy_weights(previous);
    if constexpr (kIsNarrow) await_values(previous);
    values_.start(output_, weights_, shared_, previous);
    if constexpr (!kTurnsAtSoftmax) pass_turn();
  }

  // Packs the weights, unless they have nowhere to go until P V has ended.
  template <bool kHasPrevious, class Rescale>
  DEVICE void weigh(Scores& scores, const ScoreTile<Scores>& tile, const Item& item, Rescale rescale) {
    if constexpr (kValuesEndEarly) pin(scores);
    finish_early_values();
    if constexpr (kSpeculates)
      return softmax_.update_speculatively<kMayClimb>(scores, new_weights(), rescale);
    softmax_.update(scores, rescale);
    tile.drop(Dropout(p_, item.sequence, head_of(item)), scores);
    if constexpr (kValuesEndEarly || kPacksAhead) {
      new_weights().assign(scores);
    } else if constexpr (kHasPrevious) {
      // These two keep the compiler and the assembler from hoisting the wait for P V over the exponentials.
      pin(scores);
      shared_.v_ring.wait_full();
    }
  }

  DEVICE void finish_early_values() {
    if constexpr (kValuesEndEarly) finish_products<0>(output_);
  }

  DEVICE Values::Weights& new_weights() { return kPacksAhead ? next_weights_ : weights_; }

  DEVICE void copy_weights(TileNote note) {
    if constexpr (kPacksAhead) {
      // The assembler would merge a plain copy's registers, and then run all products one at a time.
      u32 zero = note.first >> 31;
      pin(zero);
#pragma unroll
      for (int i = 0; i < sizeof(weights_) / sizeof(u32); ++i)
        weights_.block[0][i / 4][i % 4] = next_weights_.block[0][i / 4][i % 4] + zero;
    }
  }

  DEVICE MaskBits<Scores> mask_bits(const Item& item, TileNote note) const {
    const int query_tile = (u32(item.first_query) << head_shift(args_)) / kBlockQueries;
    const Axes place = {item.sequence.batch, item.head, query_tile, int(u32(note.first) / kBlockKeys)};
    return {args_.map, place, note.is(TileNote::kMixed), head_rows(args_),
            kPacksGqa ? warp_row() & (head_rows(args_) - 1) : warp_row()};
  }

  DEVICE void take_bias(ScoreTile<Scores>& tile) const {
    if constexpr (kStagesBias) tile.take_bias(left(shared_.bias[shared_.k_ring.stage()], warp_row()));
  }

  DEVICE TileNote next_note() const {
    shared_.k_ring.wait_full();
    return shared_.note();
  }

  DEVICE void await_turn() const { sync_named(kPingPong + group_, 2 * kWarpgroupThreads); }
  DEVICE void pass_turn() const {
    arrive_named(kPingPong + (group_ + 1 == kConsumers ? 0 : group_ + 1), 2 * kWarpgroupThreads);
  }

  DEVICE int warp_row() const { return group_ * kWarpgroupRows + warp_in_group() * 16; }
  DEVICE u32 staging() const { return shared_.staging[warp_row() / Mma::kRows].base; }
  DEVICE int head_of(const Item& item) const { return item.head_at(args_, warp_row()); }
  DEVICE int first_query(const Item& item) const { return item.query_at(args_, warp_row()); }

  // Calls visit(r, slot) for those of this lane's rows that exist.
  template <class Visit>
  DEVICE void each_partial_row(const Item& item, Visit visit) const {
    const Problem& s = p_.problem;
    const u32 head = head_of(item), number = even_items(args_.split, item.sequence.index).begin + item.part;
    // Tokens outside every varlen sequence, or past max_seqlen_q, have no slot. The merge writes them.
    const int rows = item.sequence.index == item.sequence.batch ? args_.split.rows : 0;
#pragma unroll
    for (int r = 0; r < Softmax::kLaneRows; ++r) {
      const int query = first_query(item) + lane_row(r);
      const i64 row = i64(query) * s.group + head % s.group;
      if (query < item.sequence.q_len && row < rows)
        visit(r, slot_of_part(args_.split, s, number, head / s.group, row));
    }
  }

  // Leaves the softmax for attention/combine.cu, which takes weights of exactly exp(score - reference).
  DEVICE void save_partial_softmax(const Item& item) {
    RowSoftmax rows[Softmax::kLaneRows];
#pragma unroll
    for (int r = 0; r < Softmax::kLaneRows; ++r) {
      rows[r] = softmax_.whole_row(r);
      factors_[r] = fast_exp2(-rows[r].rounding(exponent_scale(p_.problem)));
      rows[r].sum *= factors_[r];
    }
    each_partial_row(item, [&](int r, i64 slot) {
      if (lane_column() == 0) *partial_softmax(args_.split, slot) = rows[r];
    });
  }

  DEVICE void save_partial_output(const Item& item) const {
    each_partial_row(item, [&](int r, i64 slot) {
      float* sums = partial_sums(args_.split, slot) + lane_column();
#pragma unroll
      for (int c = 0; c < kValueDim / 4; c += 2) {
        *reinterpret_cast<Vector<float, 2>*>(sums + MmaLayout::column_step(c)) = {
            {output_.at(r, c) * factors_[r], output_.at(r, c + 1) * factors_[r]}};
      }
    });
  }

  DEVICE void await_values(TileNote note) const {
    shared_.v_ring.wait_full();
    if (note.is(kHasPadding)) {
      // Every consumer writes the same zeros, which spares them waiting for each other.
      const Span keys = shared_.item(note.number()).keys;
      shared_.v[shared_.v_ring.stage()].zero_rows_outside<kWarpgroupThreads>(
          {keys.begin - note.first, keys.end - note.first});
      sync_named(kOwnGroup + group_, kWarpgroupThreads);
    }
  }

  DEVICE void finish_softmax(TileNote note) {
    const Item& item = shared_.item(note.number());
#pragma unroll
    for (int r = 0; kFloat8Values && r < Softmax::kLaneRows; ++r) sums_[r] = softmax_.whole_row(r).sum;
    if (key_parts(args_) > 1) {
      save_partial_softmax(item);
    } else {
      softmax_.finish(factors_, p_, args_.outputs, item.sequence, head_of(item), first_query(item));
    }
    softmax_.reset();
  }

  DEVICE void store_output(TileNote note) {
    const Item& item = shared_.item(note.number());
    if (key_parts(args_) > 1) return save_partial_output(item);
    const Sequence& sequence = item.sequence;
    const int first = first_query(item);
    auto rows = sequence.q_rows<Element>(args_.outputs.out, args_.outputs.strides, head_of(item), first);
    if constexpr (kSliced) rows.first += args_.first_column;
    values_.complete(output_, {args_, item}, sums_);
    if constexpr (kSharedEpilogue) {
      output_.scale_rows(factors_);
      store_rows(output_, staging(), rows, sequence.q_len - first, kValueDim);
      save_residuals(item, {1, 1});
    } else {
      store_scaled_rows(output_, factors_, rows, sequence.q_len - first, kValueDim);
      save_residuals(item, factors_);
    }
  }

  DEVICE void save_residuals(const Item& item, const float (&factor)[Softmax::kLaneRows]) const {
    if (kInt8Keys || !args_.outputs.saved.has_residuals) return;
    const Sequence& sequence = item.sequence;
    const SavedRows saved(args_.outputs.saved, p_.problem, sequence.batch, head_of(item));
    const int first = sequence.q_first + first_query(item), rows = sequence.q_len - first_query(item);
    if constexpr (kSliced) {
      saved.save_residuals_in_pairs(output_, factor, first, rows, args_.first_column, kValueDim);
    } else {
      saved.save_residuals(output_, factor, first, rows);
    }
  }

  const Sm90ForwardArguments& args_;
  const Params& p_;
  Shared shared_;
  const int group_;
  Softmax softmax_;
  float factors_[Softmax::kLaneRows] = {};  // For output_: its correction, or at the end its normalisation.
  float sums_[Softmax::kLaneRows];          // Of a finished item's weights.
  Keys keys_;
  Values values_;
  Values::Weights weights_, next_weights_;
  Output output_;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sm90_forward(const __grid_constant__ Sm90ForwardArguments args) {
  if (threadIdx.x == kWarpSize) {
    prefetch_map(&args.q);
    if constexpr (kStagesBias) prefetch_map(&args.bias);
    if constexpr (!kGathers) {
      if constexpr (!kInt8Keys) prefetch_map(&args.k);
      if constexpr (!kFloat8Values) prefetch_map(&args.v);
    }
  }
  const Shared shared;
  run_roles<kProducerWarps>(
      shared, [&] { Producer(args, shared).run(); }, [&](int group) { Consumer(args, shared, group).run(); });
}

}  // namespace ad
