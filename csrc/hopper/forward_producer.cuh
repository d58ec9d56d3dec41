// The Hopper forward pass: its shared memory, and the producer that fills it.
#pragma once

#include "hopper/forward_work.cuh"
#include "primitives/tile_walk.cuh"

namespace ad {

constexpr int kStages = STAGES, kQueryStages = QUERY_STAGES;
// Whether the output goes through shared memory, which is faster than shuffles where there is room.
constexpr bool kStagesOutput = STAGES_OUTPUT;
constexpr int kDepth = round_up(kHeadDim, 16), kValueDepth = round_up(kValueDim, 16);
// The consumers still need the item before their current tile's, and the producer is at most kStages + 1
// tiles ahead of that. So items' slots need no barrier of their own.
constexpr int kItemSlots = 8;
static_assert(kStages + 3 <= kItemSlots);

struct Shared {
  using QueryTile = PanelTile<kBlockQueries, kDepth>;
  using KeyTile = PanelTile<kBlockKeys, kDepth>;
  using ValueTile = PanelTile<kBlockKeys, kValueDepth>;
  using Staging = SharedTile<16, kValueDepth>;
  static constexpr int kStagingTiles = kStagesOutput ? kConsumerThreads / kWarpSize : 0;

  QueryTile q{shared_base()};
  KeyTile k{q[kQueryStages].base};
  ValueTile v{k[kStages].base};
  Staging staging{v[kStages].base};
  u32 barriers = staging[kStagingTiles].base;
  Ring<kQueryStages> q_ring{barriers};
  Ring<kStages> k_ring{barriers + u32(sizeof(Ring<kQueryStages>::Barriers))};
  Ring<kStages> v_ring{barriers +
                       u32(sizeof(Ring<kQueryStages>::Barriers) + sizeof(Ring<kStages>::Barriers))};

  static constexpr int kNotesAt = sizeof(Ring<kQueryStages>::Barriers) + 2 * sizeof(Ring<kStages>::Barriers);
  static constexpr int kItemsAt = kNotesAt + kStages * sizeof(TileNote);
  static_assert(SHARED_BYTES >= kQueryStages * QueryTile::kBytes +
                                    kStages * (KeyTile::kBytes + ValueTile::kBytes) +
                                    kStagingTiles * Staging::kBytes + kItemsAt + kItemSlots * sizeof(Item));

  // A tile's note travels with its keys.
  DEVICE TileNote& note() const {
    return shared_at<TileNote>(barriers + kNotesAt + k_ring.stage() * sizeof(TileNote));
  }
  DEVICE Item& item(int slot) const { return shared_at<Item>(barriers + kItemsAt + slot * sizeof(Item)); }

  DEVICE void init() const {
    q_ring.init();
    k_ring.init();
    v_ring.init();
  }
};

class Producer {
 public:
  DEVICE Producer(const Arguments& args, const Shared& shared) : args_(args), shared_(shared) {}

  DEVICE void run() {
    const u32 items = args_.schedule.tiles * args_.schedule.streams * args_.parts();
    for (Tickets tickets(args_.counter); tickets.current() < items; tickets.advance()) {
      const QueryWork work(args_, tickets.current());
      if (!work.queries.empty()) send_item(work);
    }
    let_next_kernel_start();
    shared_.k_ring.wait_empty();
    if (is_elected()) {
      shared_.note() = {0, TileNote::kEnd};
      shared_.k_ring.fill(0);
    }
    send_owed_values();
  }

 private:
  struct Place {
    int row = -1, head, batch;
  };

  DEVICE void send_item(const QueryWork& work) {
    const Params& p = args_.params;
    const Sequence& sequence = work.sequence;
    const int batch = map_batch(p, sequence), kv_head = u32(work.head) / p.problem.group;
    const Span seen = sequence.keys_of(work.queries);
    const TileWalk walk =
        TileWalk::over_keys(args_.map, sequence.batch, work.head, work.slot, seen.tiles<kBlockKeys>());
    int tile = walk.first();
    // Queries that see nothing get one tile all the same, wholly hidden, and so take the usual way to their
    // zeros.
    const bool blind = !walk.has(tile);
    const Span usable = blind ? Span{0, 0} : sequence.keys;

    shared_.q_ring.wait_empty();
    if (is_elected()) {
      shared_.item(slot_) = {sequence, work.head, work.queries.begin, usable, work.heads, work.part};
      const u32 barrier = shared_.q_ring.fill(Shared::QueryTile::kBytes);
      for (int n = 0; n < 1 << args_.shift(); ++n) {
        const Shared::QueryTile rows{shared_.q[shared_.q_ring.stage()].address(n * args_.head_rows(), 0)};
        rows.load(args_.q, sequence.q_first + work.queries.begin, work.head + lesser(n, work.heads - 1),
                  batch, barrier);
      }
    }
    shared_.q_ring.advance();

    for (u32 flags = TileNote::kFirst; !(flags & TileNote::kLast); flags &= ~TileNote::kFirst) {
      const int first = blind ? 0 : tile * kBlockKeys, end = first + kBlockKeys;
      // Past the tensor's end the TMA gives zeros by itself.
      const bool padded =
          first < usable.begin || (end > usable.end && sequence.k_first + usable.end < p.problem.k_rows);
      flags = (flags & TileNote::kFirst) | TileNote::when(blind || walk.is_mixed(tile), TileNote::kMixed) |
              TileNote::when(!sequence.sees_all(work.queries, {first, end}), TileNote::kAtEdge) |
              TileNote::when(padded, TileNote::kPadded);
      tile = walk.after(tile);
      flags |= TileNote::when(!walk.has(tile), TileNote::kLast);
      send_tile({first, flags | slot_ << TileNote::kFlagBits}, {sequence.k_first + first, kv_head, batch});
    }
    slot_ = (slot_ + 1) % kItemSlots;
  }

  // Consumers use a tile's keys together with the values of the tile before, so that is the order of loading.
  DEVICE void send_tile(TileNote note, Place place) {
    shared_.k_ring.wait_empty();
    if (is_elected()) {
      shared_.note() = note;
      const u32 barrier = shared_.k_ring.fill(Shared::KeyTile::kBytes);
      shared_.k[shared_.k_ring.stage()].load(args_.k, place.row, place.head, place.batch, barrier);
    }
    shared_.k_ring.advance();
    send_owed_values();
    owed_ = place;
  }

  DEVICE void send_owed_values() {
    if (owed_.row < 0) return;
    shared_.v_ring.wait_empty();
    if (is_elected()) {
      const u32 barrier = shared_.v_ring.fill(Shared::ValueTile::kBytes);
      shared_.v[shared_.v_ring.stage()].load(args_.v, owed_.row, owed_.head, owed_.batch, barrier);
    }
    shared_.v_ring.advance();
  }

  const Arguments& args_;
  Shared shared_;
  u32 slot_ = 0;
  Place owed_;
};

}  // namespace ad
