// The three ways in which the wide kernels' blocks share a call. In each, the whole block calls
// for_each_item(), which calls visit(item) for each of the block's items.
#pragma once

#include "wide/item.cuh"
#include "wide/stretches.cuh"

namespace ad {

using WideArguments = Either<kSharing == kByTiles, TiledArguments,
                             Either<kSharing == kByPrefix, PrefixArguments, SplitArguments>>;

// With few queries, blocks share the keys as in decoding, by the lengths on the device.
template <class Visit>
DEVICE void for_each_item(const SplitArguments& args, Visit visit, int first_key = 0) {
  constexpr bool kHasPrefix = kSharing == kByPrefix;
  for (SplitWork<kRows, kTileKeys, 1, true, kHasPrefix> work(args, first_key); work.advance();) {
    if (work.is_balanced()) work.tell_merge();
    visit(Item{args, work.sequence, work.kv_head, work.first_row, work.rows(), work.keys, work.item(),
               !kHasPrefix && work.is_whole(), work.is_last()});
  }
}

// A block's share of a span, cut between tiles.
DEVICE Span part_of(Span all, u32 part, u32 parts) {
  const Span tiles = all.tiles<kTileKeys>();
  const auto edge = [&](u32 n) { return (tiles.begin + int(u64(tiles.size()) * n / parts)) * kTileKeys; };
  return all.within({edge(part), edge(part + 1)});
}

// With a shared prefix, the first blocks share the keys behind it in that way. The rest take the prefix, in
// tiles that hold the rows of several sequences.
template <class Visit>
DEVICE void for_each_item(const PrefixArguments& prefix, Visit visit) {
  const SplitArguments& args = prefix.common;
  const Problem& s = args.params.problem;
  if (blockIdx.x < prefix.first_block) return for_each_item(args, visit, prefix.keys);

  // Neighbouring blocks read the same keys.
  const int rows = s.total_queries / s.kv_heads;
  const u32 block = blockIdx.x - prefix.first_block, tiles = ceil_div(rows, kRows);
  const int first_row = block % tiles * kRows, part = block / tiles / s.kv_heads;
  const Sequence any(args.params, 0);
  Item item = {args,
               any,
               int(block / tiles % s.kv_heads),
               first_row,
               lesser(rows - first_row, kRows),
               part_of({0, prefix.keys}, part, prefix.num_splits),
               prefix_items(prefix, 0).begin + part,
               false};
  item.prefix_parts = prefix.num_splits;

  // The prefix may reach past every row's keys. None of those start later than it does.
  int end = 0;
#pragma unroll
  for (int row = lane_index(); row < kRows; row += kWarpSize) end = greater(end, item.row(row).keys.end);
  item.walk.end = reduce_lanes<kWarpSize - 1>(end, [](int a, int b) { return greater(a, b); });
  visit(item);
}

// Otherwise each tile of rows has blocks of its own. With lists, a tile holds the heads of one query.
template <class Visit>
DEVICE void for_each_item(const TiledArguments& tiled, Visit visit) {
  const SplitArguments& args = tiled.common;
  const Params& p = args.params;
  const u32 group = p.problem.group, parts = args.split.num_splits;
  const u32 sharer = blockIdx.x % tiled.blocks_per_tile,
            stream = blockIdx.x / tiled.blocks_per_tile / tiled.tiles;
  // Causal work grows with the query, so the last tile starts first.
  const int tile = tiled.tiles - 1 - blockIdx.x / tiled.blocks_per_tile % tiled.tiles;

  // Without lists, varlen sequences number their tiles as in schedule.cuh.
  const u32 tiles_of_query = ceil_div(group, kRows);
  const auto first_tile = [&](int token, int index) -> int {
    return kListed ? token * tiles_of_query : token * group / kRows + index + 1;
  };
  const Boundaries<Along::kQueries> starts{p};
  const Sequence sequence(p, starts.data() ? starts.find(tile, first_tile) : stream / p.problem.kv_heads);
  const u32 own = tile - (starts.data() ? first_tile(sequence.q_first, sequence.index) : 0);
  const int first_row = kListed ? own / tiles_of_query * group + own % tiles_of_query * kRows : own * kRows;
  int end_row = (kListed ? own / tiles_of_query + 1 : sequence.q_len) * group;
  // Tokens outside every varlen sequence, or past max_seqlen_q, have no slot. The merge writes them.
  if (parts > 1) end_row = lesser(end_row, sequence.index == sequence.batch ? args.split.rows : 0);
  if (first_row >= end_row) return;

  Item item = {args, sequence, int(stream % p.problem.kv_heads), first_row,
               lesser(end_row - first_row, kRows)};
  item.is_whole = parts == 1;
  item.lists = &tiled.lists;
  const int first_item = even_items(args.split, sequence.index).begin;
  const Span all = walk_of(tiled, sequence, {item.query(0), item.query(item.row_count - 1) + 1});
  if constexpr (kInvariant) {
    const Stretches stretches(tiled, sequence);
    const Span wanted = item.is_whole ? Span{0, 1} : stretches.touching(all);
    item.origin = stretches.origin;
    for (int n = wanted.begin + sharer; n < wanted.end; n += tiled.blocks_per_tile) {
      item.number = first_item + n;
      item.is_last = n + tiled.blocks_per_tile >= wanted.end;
      item.walk = item.is_whole ? all : all.within(stretches[n]);
      visit(item);
    }
  } else {
    item.number = first_item + sharer;
    item.walk = part_of(all, sharer, parts);
    visit(item);
  }
}

}  // namespace ad
