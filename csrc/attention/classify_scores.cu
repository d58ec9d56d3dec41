// Classifies tiles as empty, mixed or full, as classify.cu does, for a call with a mask_mod or a block_mask.
//
// A warp takes up to 32 tiles. Each lane first classifies one from the window and the block_mask alone. The
// warp then evaluates the mask and mask_mod on each visible tile, patch by patch, until it proves mixed.
#include "attention/score_mod.cuh"

namespace ad {

// A lane takes 8 x 4 scores of a patch, so it reuses whatever depends on the query or the key alone.
constexpr int kLaneQueries = 8, kLaneKeys = 4;
constexpr int kKeyLanes = 8, kPatchKeys = kKeyLanes * kLaneKeys,
              kPatchQueries = kWarpSize / kKeyLanes * kLaneQueries;
constexpr bool kVariesByScore = kHasMaskMod || kMaskLayout != kNoKeys;

enum Seen : u32 { kSomeVisible = 1, kSomeHidden = 2, kBoth = 3 };

// The part of a tile that lies inside the causal, window and length bounds, which kernels apply themselves.
struct Tile {
  int head;
  Sequence sequence;
  Span queries, keys;

  DEVICE Tile(const ClassifyScoresArguments& args, u64 number) {
    const Axes& shape = args.shape;
    const u64 row = number / shape.key, plane = row / shape.query;
    const int first_query = int(row % shape.query) * args.tile_queries,
              first_key = int(number % shape.key) * args.tile_keys;
    head = plane % shape.head;
    sequence = Sequence(args.params, plane / shape.head);
    queries = {first_query, lesser(first_query + args.tile_queries, sequence.q_len)};
    keys = sequence.keys_of(queries).within({first_key, first_key + args.tile_keys});
  }
};

DEVICE u32 see_blocks(const Params& p, const Tile& tile) {
  if (!p.in.block_mask) return kSomeVisible;
  const BlockMask blocks(p, tile.sequence, tile.head);
  const Span rows = blocks.rows(tile.queries), columns = blocks.columns(tile.keys);
  u32 seen = 0;
  for (int row = rows.begin; row < rows.end && seen != kBoth; ++row) {
    for (int column = columns.begin; column < columns.end; ++column)
      seen |= blocks.at(row, column) ? kSomeVisible : kSomeHidden;
  }
  return seen;
}

// Past the tile's edges, a lane repeats the last query or key.
DEVICE u32 see_patch(const ScoreMod<>& mod, const Tile& tile, int first_query, int first_key) {
  bool any = false, all = true;
#pragma unroll
  for (int r = 0; r < kLaneQueries; ++r) {
    const int query = lesser(first_query + lane_index() / kKeyLanes * kLaneQueries + r, tile.queries.end - 1);
#pragma unroll
    for (int c = 0; c < kLaneKeys; ++c) {
      const int key = lesser(first_key + lane_index() % kKeyLanes + c * kKeyLanes, tile.keys.end - 1);
      const bool visible = mod.mask({query, key});
      any |= visible;
      all &= visible;
    }
  }
  return (__any_sync(kAllLanes, any) ? kSomeVisible : 0) | (__all_sync(kAllLanes, all) ? 0 : kSomeHidden);
}

DEVICE u32 see_scores(const Params& p, const Tile& tile) {
  const ScoreMod<> mod(p, tile.sequence, tile.head);
  u32 seen = 0;
  for (int query = tile.queries.begin; query < tile.queries.end && seen != kBoth; query += kPatchQueries) {
    for (int key = tile.keys.begin; key < tile.keys.end && seen != kBoth; key += kPatchKeys)
      seen |= see_patch(mod, tile, query, key);
  }
  return seen;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_classify_scores(const ClassifyScoresArguments args) {
  const Params& p = args.params;
  const u64 first = (u64(blockIdx.x) * kWarps + warp_index()) * args.run, own = first + lane_index();
  const bool has_tile = lane_index() < args.run && own < args.tiles;
  pdl_wait();
  pdl_launch_dependents();

  // The host can't know where varlen sequences' tiles lie, so their map is one entry that stands for all.
  if (p.in.cu_seqlens_q) {
    if (has_tile) args.kinds[own] = kMixedTile;
    return;
  }

  u32 seen = 0;
  if (has_tile) {
    const Tile tile(args, own);
    if (!tile.keys.empty()) seen = see_blocks(p, tile);
  }
  if constexpr (kVariesByScore) {
    for (u32 left = __ballot_sync(kAllLanes, seen & kSomeVisible); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const u32 found = see_scores(p, Tile(args, first + owner));
      if (lane_index() == owner) seen = found | (seen & kSomeHidden);
    }
  }
  if (has_tile)
    args.kinds[own] = !(seen & kSomeVisible) ? kEmptyTile : seen == kBoth ? kMixedTile : kFullTile;
}

}  // namespace ad
