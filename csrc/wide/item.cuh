// What a block of the wide kernels works on: a tile of one key head's rows, against some of their keys.
// Row r of a key head is query r / group of its query head r % group.
#pragma once

#include "attention/split_kv.cuh"

namespace ad {

constexpr int kRows = BLOCK_ROWS, kTileKeys = TILE_KEYS;
// Each query has a list of keys.
constexpr bool kListed = LISTED;
// The values are the keys' first columns. The host checks that at each launch.
constexpr bool kLatent = LATENT;

// How blocks get their items; work.cuh has each way.
enum Sharing { kByLengths, kByTiles, kByPrefix };
constexpr int kSharing = WORK_DIVISION;

struct ItemRow : GroupRow {
  Sequence sequence;
  bool exists;
};

struct Item {
  const SplitArguments& args;
  const Sequence& sequence;  // Whose keys are read.
  int kv_head, first_row, row_count;
  Span walk;             // The keys, or the places in the list.
  int number = 0;        // Among the items of split_kv.cuh.
  bool is_whole = true;  // No other item has keys of these rows.
  bool is_last = true;   // Of this block's items.
  int origin = 0;        // Tiles begin here, and at multiples of kTileKeys from here.
  const KeyLists* lists = nullptr;
  // If not 0, the walk is one of so many parts of a shared prefix. Then the rows run through the tokens of
  // all sequences, and `number` is that of sequence 0.
  int prefix_parts = 0;

  DEVICE int rows() const { return row_count; }
  DEVICE int query(int row) const { return u32(first_row + row) / args.params.problem.group; }
  // The keys that any row may see here. No others are read.
  DEVICE Span seen() const { return kListed ? sequence.keys_of({query(0), query(0) + 1}) : walk; }
  // Where the first tile begins. There is none if that is not before the walk's end.
  DEVICE int start() const {
    return walk.empty() ? walk.end : walk.begin - u32(walk.begin - origin) % kTileKeys;
  }

  // A row past the tile's last repeats the first one.
  DEVICE ItemRow row(int index) const {
    const Params& p = args.params;
    const int group = p.problem.group, own = index < row_count ? index : 0, token = query(own);
    ItemRow row = {{token, kv_head * group + first_row + own - token * group}, sequence, index < row_count};
    if (kSharing == kByPrefix && prefix_parts) {
      const Boundaries<Along::kQueries> starts{p};
      row.sequence = Sequence(p, starts.data() ? starts.sequence_of(token) : u32(token) / p.problem.q_rows);
      row.query -= starts.data() ? row.sequence.q_first : row.sequence.index * p.problem.q_rows;
      row.exists &= has_slot(args, row.sequence, row.query);
    }
    row.keys = row.sequence.keys_of({row.query, row.query + 1}).within(seen());
    return row;
  }

  static DEVICE const Sequence& sequence_of(const ItemRow& row) { return row.sequence; }

  // Where a row's partial result goes.
  DEVICE i64 slot(const ItemRow& row) const {
    const Problem& s = args.params.problem;
    return slot_of_part(args.split, s, number + row.sequence.index * prefix_parts, kv_head,
                        (row.query - kv_head) * s.group + row.head);
  }
};

}  // namespace ad
