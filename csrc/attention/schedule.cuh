// Which tile of which head a block works on. Grids have one axis, since the other two stop at 65535.
#pragma once

#include "attention/sequence.cuh"

namespace ad {

// Varlen sequences number their tiles without a prefix sum, and without max_seqlen_q or max_seqlen_k. Each
// starts at the tile of its first token, plus one spare tile for each sequence before it, so `tokens / kSize
// + batch + 2` tiles hold them all. With packed GQA heads, a token takes 2^shift rows of a tile.
template <int kSize>
DEVICE int first_varlen_tile(int first_token, int index, int shift = 0) {
  return (u32(first_token) << shift) / kSize + index + 1;
}

// Blocks are ordered by section, which is a group of batch heads that fit in the L2 cache together. Within a
// section the longest causal tiles start first, so that the short ones fill the last wave.
template <Along kAxis, int kSize>
struct Work {
  int batch_head, head;
  int slot;   // The tile's index within its batch head.
  int first;  // Its first query or key, counted from the start of its sequence.
  Sequence sequence;

  // With a shift, tiles are 2^shift times shorter than kSize, which span() does not know.
  DEVICE Work(const Params& p, const Schedule& schedule, u32 block, int shift = 0) {
    const u32 section_blocks = schedule.section * schedule.tiles;
    const u32 section = lesser<u32>(block / section_blocks, schedule.last_section);
    const u32 first_batch_head = section * schedule.section, place = block - section * section_blocks;
    const u32 width =
        section == schedule.last_section ? schedule.batch_heads - first_batch_head : schedule.section;
    const u32 rank = place / width;
    // Causal work grows with the query, and shrinks with the key.
    *this = Work(p, schedule.heads, first_batch_head + place % width,
                 kAxis == Along::kQueries ? schedule.tiles - 1 - rank : rank, shift);
  }

  DEVICE Work(const Params& p, int heads, int own_batch_head, int own_slot, int shift = 0)
      : batch_head(own_batch_head), head(u32(batch_head) % heads), slot(own_slot) {
    const CuSeqlens<kAxis> starts{p};
    const auto first_tile = [&](int token, int index) {
      return first_varlen_tile<kSize>(token, index, shift);
    };
    const int index = starts.data() ? starts.find(slot, first_tile) : u32(batch_head) / heads;
    sequence = Sequence(p, index);
    const int first_token = starts.kOfQueries ? sequence.q_first : sequence.k_first;
    first = (slot - (starts.data() ? first_tile(first_token, index) : 0)) * (kSize >> shift);
  }

  DEVICE Span span() const { return {first, first + kSize}; }
  // How many of the tile's rows exist; 0 or less for a spare tile.
  DEVICE int rows() const { return (kAxis == Along::kQueries ? sequence.q_len : sequence.k_len) - first; }
};

}  // namespace ad
