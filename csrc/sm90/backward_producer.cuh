// The Hopper backward pass: its shared memory, and the producer that fills it.
#pragma once

#include "attention/mma_backward.cuh"
#include "attention/turns.cuh"
#include "sm90/bias_stage.cuh"

namespace ad {

// With wide heads, dK and dV of 64 keys fill the registers of both consumers, which then share those keys.
constexpr int kSharers = HEAD_DIM_SPLITS;
constexpr int kBlockKeys = kConsumers * kWarpgroupRows / kSharers;
constexpr int kStages = STAGES, kKeyStages = KEY_STAGES;
constexpr bool kOrderedDq = ORDERED_DQ;
constexpr int kUshers = kOrderedDq ? kStages : 0;
static_assert(kUshers < kWarpgroupThreads / kWarpSize);
// Whether each step takes dQ of the step before. An item's first step then computes one that it drops.
constexpr bool kDefersDq = DEFER_DQ;
constexpr int kWeightBuffers = kDefersDq ? 3 : 2;
static_assert(kConsumers == 2 && !(kDefersDq && kSharers > 1));

using Walk = Either<kOrderedDq, OrderedQueryWalk<kBlockKeys>, QueryWalk<kBlockKeys>>;

// A tile of keys.
struct Item {
  // Consumers release an item's keys before they store its gradients, so one more may be written meanwhile.
  static constexpr int kSlots = kKeyStages + 1;
  enum State { kBusy, kUnseen, kEnd };

  Sequence sequence;
  int head, first_key;
  State state;
};

// Reads of shared memory queue behind the atomic adds, so a step gets all that it needs in one.
struct alignas(16) StepNote {
  TileNote tile;  // Its number is the query head.
  int rows;       // That lie inside the sequence.
  u32 sums;       // The query_index() of the tile's first row.
};

// In a deterministic pass, when a step may add to dQ.
struct Turn {
  u32 query_tile, number;
};

struct Shared {
  using KeyTile = PanelTile<kBlockKeys, kHeadDim>;
  using ValueTile = PanelTile<kBlockKeys, kValueDim>;
  using QueryTile = PanelTile<kBlockQueries, kHeadDim>;
  using OutputTile = PanelTile<kBlockQueries, kValueDim>;
  using BiasTile = BiasStage<kBlockQueries, kBlockKeys>;
  using WeightTile = PanelTile<kBlockKeys, kBlockQueries>;

  KeyTile k{shared_base()};
  ValueTile v{k[kKeyStages].base};
  QueryTile q{v[kKeyStages].base};
  OutputTile d_out{q[kStages].base};
  BiasTile bias{{d_out[kStages].base}};
  WeightTile d_scores{bias[kStages].base};
  WeightTile weights{d_scores[kWeightBuffers].base};  // Only with sharers.
  u32 terms = weights[kSharers > 1 ? kWeightBuffers : 0].base;
  u32 barriers = terms + kStages * sizeof(RowTerms);
  Ring<kKeyStages> key_ring{barriers};
  Ring<kStages> query_ring{barriers + Ring<kKeyStages>::kBytes};
  // Full once it is the block's turn at a step's dQ, and empty once the consumers have added to that.
  Ring<kStages> turn_ring{barriers + kTurnRingAt};

  static constexpr int kStepBytes =
      QueryTile::kBytes + OutputTile::kBytes + BiasTile::kBytes + sizeof(RowTerms);
  static constexpr int kReadyAt = Ring<kKeyStages>::kBytes + Ring<kStages>::kBytes;
  static constexpr int kNotesAt = kReadyAt + sizeof(StepNote);
  static constexpr int kItemsAt = kNotesAt + kStages * sizeof(StepNote);
  static constexpr int kTurnRingAt = round_up(kItemsAt + Item::kSlots * sizeof(Item), sizeof(u64));
  static constexpr int kTurnsAt = kTurnRingAt + Ring<kStages>::kBytes;
  static_assert(SHARED_BYTES >= kKeyStages * (KeyTile::kBytes + ValueTile::kBytes) + kStages * kStepBytes +
                                    kWeightBuffers * kSharers * WeightTile::kBytes + kTurnsAt +
                                    kStages * sizeof(Turn));

  // A tile's note travels with its queries.
  DEVICE StepNote& note() const {
    return shared_at<StepNote>(barriers + kNotesAt + query_ring.stage() * sizeof(StepNote));
  }
  DEVICE Turn& turn() const {
    return shared_at<Turn>(barriers + kTurnsAt + query_ring.stage() * sizeof(Turn));
  }
  DEVICE u32 weights_ready() const { return barriers + kReadyAt; }
  DEVICE u32 row_terms() const { return terms + query_ring.stage() * sizeof(RowTerms); }
  DEVICE Item& item(int slot) const { return shared_at<Item>(barriers + kItemsAt + slot * sizeof(Item)); }

  DEVICE void init() const {
    key_ring.init();
    query_ring.init(1, kConsumerThreads + kOrderedDq);
    if constexpr (kOrderedDq) turn_ring.init();
    init_barrier(weights_ready(), kConsumerThreads);
  }
};

class Producer {
 public:
  DEVICE Producer(const Sm90BackwardArguments& args, const Shared& shared)
      : args_(args), p_(args.backward.params), shared_(shared) {}

  DEVICE void run() {
    const Schedule& schedule = args_.backward.schedule;
    u32* const counter = kOrderedDq ? ticket_counter(args_.backward.gradients) : args_.counter;
    for (TileScheduler<kOrderedDq> scheduler(counter);
         scheduler.current() < schedule.tiles * schedule.batch_heads; scheduler.advance()) {
      const Walk::KeyWork work(p_, schedule, scheduler.current());
      if (work.rows() > 0) send_item(work);
    }
    // No pdl_launch_dependents(): the next kernel's small blocks would crowd onto the few multiprocessors
    // that are idle first.
    shared_.key_ring.wait_empty();
    if (is_elected()) {
      shared_.item(slot_).state = Item::kEnd;
      shared_.key_ring.fill(0);
    }
    for (int usher = 0; usher < kUshers; ++usher) dismiss_usher();
  }

 private:
  DEVICE void dismiss_usher() {
    shared_.query_ring.wait_empty();
    if (is_elected()) {
      shared_.note().tile = {0, TileNote::kEnd};
      shared_.query_ring.fill(0);
    }
    shared_.query_ring.advance();
  }

  DEVICE void send_item(const Walk::KeyWork& work) {
    const Sequence& sequence = work.sequence;
    const Walk walk(args_.backward, work);
    Walk::Step step = walk.first();
    const bool seen = walk.has(step);
    // The first queries can load while the consumers still hold the last item's keys.
    if (seen) step = send_queries(work, walk, step);

    shared_.key_ring.wait_empty();
    if (is_elected()) {
      shared_.item(slot_) = {sequence, work.head, work.first, seen ? Item::kBusy : Item::kUnseen};
      const u32 barrier =
          shared_.key_ring.fill(seen ? Shared::KeyTile::kBytes + Shared::ValueTile::kBytes : 0);
      const int stage = shared_.key_ring.stage(), row = sequence.k_first + work.first,
                head = walk.kv_head(p_.problem);
      if (seen) {
        shared_.k[stage].load(&args_.k, row, head, map_batch(p_, sequence), barrier);
        shared_.v[stage].load(&args_.v, row, head, map_batch(p_, sequence), barrier);
      }
    }
    shared_.key_ring.advance();
    slot_ = (slot_ + 1) % Item::kSlots;

    while (walk.has(step)) step = send_queries(work, walk, step);
  }

  // Returns the next step.
  DEVICE Walk::Step send_queries(const Walk::KeyWork& work, const Walk& walk, Walk::Step step) {
    const Sequence& sequence = work.sequence;
    const Walk::Step next = walk.after(step);
    const int first = step.tile * kBlockQueries, end = first + kBlockQueries;
    const u32 flags =
        TileNote::when(!walk.has(next), TileNote::kLast) |
        TileNote::when(walk.is_mixed(step), TileNote::kMixed) |
        TileNote::when(!sequence.sees_all({first, end}, work.span()), TileNote::kAtEdge) |
        TileNote::when(end > sequence.q_len && sequence.q_first + sequence.q_len < p_.problem.q_rows,
                       TileNote::kPadded);
    const u32 turn = walk.turn(step);

    shared_.query_ring.wait_empty();
    if (is_elected()) {
      const Gradients& g = args_.backward.gradients;
      const int stage = shared_.query_ring.stage(), row = sequence.q_first + first,
                batch = map_batch(p_, sequence);
      const u32 sums = query_index(p_, sequence, step.head, first);
      shared_.note() = {{first, flags | step.head << TileNote::kFlagBits}, sequence.q_len - first, sums};
      if constexpr (kOrderedDq)
        shared_.turn() = {u32(first_query_tile(g, p_, sequence, step.head) + step.tile), turn};
      const u32 barrier = shared_.query_ring.fill(Shared::kStepBytes);
      shared_.q[stage].load(&args_.q, row, step.head, batch, barrier);
      shared_.d_out[stage].load(&args_.d_out, row, step.head, batch, barrier);
      if constexpr (kStagesBias)
        shared_.bias[stage].load(args_.bias, p_.problem, {batch, step.head, first, work.first}, barrier);
      send_row_terms({g, p_, sequence, step.head, first}, barrier);
    }
    shared_.query_ring.advance();
    return next;
  }

  DEVICE void send_row_terms(const StoredTerms& terms, u32 barrier) const {
    if (terms.rows == kBlockQueries)
      return tma_load_bytes(shared_.row_terms(), terms.data, sizeof(RowTerms), barrier);
    const u32 stored = terms.rows * sizeof(float), whole = kBlockQueries * sizeof(float);
#pragma unroll 1
    for (int plane = 0; plane < RowTerms::kPlanes; ++plane) {
      const u32 destination = shared_.row_terms() + plane * whole;
      tma_load_bytes(destination, terms.at(plane, 0), stored, barrier);
      tma_load_bytes(destination + stored, terms.at(plane, terms.rows), whole - stored, barrier);
    }
  }

  const Sm90BackwardArguments& args_;
  const Params& p_;
  Shared shared_;
  int slot_ = 0;
};

}  // namespace ad
