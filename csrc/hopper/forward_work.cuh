// What one item of the Hopper forward pass is: usually a tile of one head's queries, with all their keys.
//
// Few queries would leave most rows of a tile and most multiprocessors idle. So with kFewQueries, a tile
// holds the same queries of several heads of a group, one head after another, and the keys may be split into
// parts.
#pragma once

#include "hopper/pipeline.cuh"
#include "primitives/schedule.cuh"
#include "split/work.cuh"

namespace ad {

constexpr int kBlockQueries = kGroups * kGroupRows, kBlockKeys = BLOCK_KEYS;
constexpr bool kFewQueries = FEW_QUERIES;

struct Arguments {
  TensorMap q, k, v;
  Params params;
  Outputs outputs;
  Split split;
  u64 head_shift;  // A tile has room for 2^head_shift heads, with at least a warp's 16 rows for each.
  TileMap map;
  Schedule schedule;
  u32* counter;

  DEVICE u32 parts() const { return kFewQueries ? split.blocks : 1; }
  DEVICE int shift() const { return kFewQueries ? head_shift : 0; }
  DEVICE int head_rows() const { return kBlockQueries >> shift(); }
};

struct QueryWork {
  Sequence sequence;  // Its keys are those of this part.
  int head, heads = 1;
  int slot;  // The tile's number among its heads' tiles.
  Span queries;
  int part;

  DEVICE QueryWork(const Arguments& args, u32 ticket) : part(ticket % args.parts()) {
    const Work<Along::kQueries, kBlockQueries> tile(args.params, args.schedule, ticket / args.parts(),
                                                    args.shift());
    sequence = tile.sequence;
    head = tile.head;
    slot = tile.slot;
    queries = {tile.first, lesser(tile.first + args.head_rows(), sequence.q_len)};
    if constexpr (kFewQueries) {
      choose_heads(args.params.problem.group, args.shift());
      choose_keys(args.parts());
    }
  }

 private:
  // The schedule counts packs of heads. A group's last pack may be short.
  DEVICE void choose_heads(u32 group, int shift) {
    const u32 packs = ((group - 1) >> shift) + 1, within = head % packs << shift;
    head = head / packs * group + within;
    heads = lesser(1u << shift, group - within);
  }

  DEVICE void choose_keys(u32 parts) {
    const Span tiles = sequence.keys_of(queries).tiles<kBlockKeys>();
    const auto edge = [&](u32 n) { return int(tiles.begin + tiles.size() * n / parts) * kBlockKeys; };
    sequence.keys = {greater(sequence.keys.begin, edge(part)), lesser(sequence.keys.end, edge(part + 1))};
  }
};

// What the consumers know of it. TileNote::number() says which slot holds it.
struct Item {
  Sequence sequence;
  int head, first_query;
  Span keys;  // Those whose values may be used.
  int heads, part;

  // For the warp whose 16 rows begin at `row`. One with no head gets queries that don't exist.
  DEVICE int head_at(const Arguments& args, int row) const {
    return kFewQueries ? head + lesser(pack_place(args, row), heads - 1) : head;
  }
  DEVICE int query_at(const Arguments& args, int row) const {
    if constexpr (!kFewQueries) return first_query + row;
    return pack_place(args, row) < heads ? first_query + (row & (args.head_rows() - 1))
                                         : round_up(sequence.q_len, 16);
  }

 private:
  static DEVICE int pack_place(const Arguments& args, int row) {
    return (u32(row) << args.shift()) / kBlockQueries;
  }
};

}  // namespace ad
