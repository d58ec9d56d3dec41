// The inverted lists: a number for each pair of a query and a tile of keys that it lists. label.cu writes
// them, and the host sorts them, which brings together the queries of one section that list the same tile.
//
// A section is a stretch of queries whose Q, dO and dQ fit in the L2 cache. Many blocks work on one at a
// time.
#pragma once

#include "attention/sequence.cuh"

namespace ad {

constexpr int kBlockKeys = BLOCK_KEYS;
// A tile begins with its run, or follows another of that run.
constexpr int kTilesOfRun = ceil_div(kIndexBlock, kBlockKeys);
// Stands for an entry that lists no key which its query sees. It sorts last.
constexpr i64 kNoPair = 0x7fffffffffffffffll;

// The rows count along the length axes of q and k.
struct Pair {
  int batch_head, query_row, key_row;

  static DEVICE u32 sections(const Problem& s, int shift) { return (u32(s.q_rows) >> shift) + 1; }
  static DEVICE int place_in_section(i64 number, int shift) { return int(number) & ((1 << shift) - 1); }

  DEVICE i64 number(const Problem& s, int shift) const {
    const i64 section = i64(batch_head) * sections(s, shift) + (query_row >> shift);
    return (section * s.k_rows + key_row) << shift | place_in_section(query_row, shift);
  }

  static DEVICE Pair of(i64 number, const Problem& s, int shift) {
    const u64 tile = number >> shift;
    const u32 section = tile / u32(s.k_rows);
    return {int(section / sections(s, shift)),
            int(section % sections(s, shift) << shift | place_in_section(number, shift)),
            int(tile - u64(section) * s.k_rows)};
  }

  DEVICE Sequence sequence(const Params& p) const {
    const CuSeqlens<Along::kQueries> starts{p};
    return {p, starts.data() ? starts.sequence_of(query_row) : int(u32(batch_head) / p.problem.kv_heads)};
  }
  DEVICE int kv_head(const Problem& s) const { return u32(batch_head) % s.kv_heads; }
};

// The keys of the tile that begins at `first`.
DEVICE Span tile_from(int first) {
  return {first, first + lesser<int>(kBlockKeys, kIndexBlock - u32(first) % kIndexBlock)};
}

}  // namespace ad
