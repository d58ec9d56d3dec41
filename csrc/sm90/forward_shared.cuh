// The shared memory of the Hopper forward pass.
#pragma once

#include "attention/eight_bit.cuh"
#include "sm90/bias_stage.cuh"
#include "sm90/forward_work.cuh"

namespace ad {

constexpr int kStages = STAGES, kQueryStages = QUERY_STAGES;
// The keys that one copy by the TMA brings. With none, threads copy them row by row.
constexpr int kBoxKeys = BOX_KEYS ? BOX_KEYS : kBlockKeys;
constexpr bool kGathers = BOX_KEYS == 0;
// Only the TMA's boxes bring rows that must be zeroed.
constexpr auto kHasPadding = kGathers || kFloat8Values ? TileNote::Flag{} : TileNote::kPadded;
// Whether the output goes through shared memory, which is faster than shuffles where there is room.
constexpr bool kSharedEpilogue = SHARED_EPILOGUE;
constexpr int kDepth = round_up(kHeadDim, 16), kValueDepth = round_up(kValueDim, 16);
// The consumers still need the item before their current tile's, and the producer is at most kStages + 1
// tiles ahead of that. So items' slots need no barrier of their own.
constexpr int kItemSlots = 8;
static_assert(kSharedEpilogue || !kFloat8Values);
static_assert(kStages + 3 <= kItemSlots);
static_assert(!(kStagesBias || kInt8Keys) || !(kGathers || kPacksGqa));

struct Shared {
  using QueryTile = PanelTile<kBlockQueries, kDepth>;
  using KeyTile = PanelTile<kBlockKeys, kInt8Keys ? kDepth / 2 : kDepth>;
  using ValueTile =
      Either<kFloat8Values, PanelTile<kValueDepth, kBlockKeys / 2>, PanelTile<kBlockKeys, kValueDepth>>;
  using BiasTile = BiasStage<kBlockQueries, kBlockKeys>;
  // A warp's own. With float8 values it holds the float32 totals of the output before that.
  using Staging = SharedTile<16, kValueDepth*(kFloat8Values ? 2 : 1)>;
  static constexpr int kStagingTiles = kSharedEpilogue ? kConsumerThreads / kWarpSize : 0;

  QueryTile q{shared_base()};
  KeyTile k{q[kQueryStages].base};
  ValueTile v{k[kStages].base};
  BiasTile bias{{v[kStages].base}};  // It travels with the keys.
  Staging staging{bias[kStages].base};
  u32 barriers = staging[kStagingTiles].base;
  Ring<kQueryStages> q_ring{barriers};
  Ring<kStages> k_ring{barriers + Ring<kQueryStages>::kBytes};
  Ring<kStages> v_ring{barriers + Ring<kQueryStages>::kBytes + Ring<kStages>::kBytes};

  static constexpr int kNotesAt = Ring<kQueryStages>::kBytes + 2 * Ring<kStages>::kBytes;
  static constexpr int kTicketAt = kNotesAt + kStages * sizeof(TileNote), kItemsAt = kTicketAt + sizeof(u64);
  static constexpr int kScalesAt = round_up(kItemsAt + kItemSlots * sizeof(Item), sizeof(TileScales));
  static_assert(SHARED_BYTES >= kQueryStages * QueryTile::kBytes +
                                    kStages * (KeyTile::kBytes + ValueTile::kBytes + BiasTile::kBytes) +
                                    kStagingTiles * Staging::kBytes + kScalesAt +
                                    kStages * sizeof(TileScales));

  // A tile's note travels with its keys.
  DEVICE TileNote& note() const {
    return shared_at<TileNote>(barriers + kNotesAt + k_ring.stage() * sizeof(TileNote));
  }
  // So do the scales of 8-bit keys and values.
  DEVICE u32 scales() const { return barriers + kScalesAt + k_ring.stage() * sizeof(TileScales); }
  DEVICE u32& ticket() const { return shared_at<u32>(barriers + kTicketAt); }
  DEVICE Item& item(int slot) const { return shared_at<Item>(barriers + kItemsAt + slot * sizeof(Item)); }

  DEVICE void init() const {
    q_ring.init();
    k_ring.init(kGathers ? kWarpgroupThreads : 1 + kStagesBias + kInt8Keys);
    v_ring.init(kGathers ? kWarpgroupThreads : 1);
  }
};

}  // namespace ad
