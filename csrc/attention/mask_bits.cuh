// A mixed tile of a boolean mask, as classify.cu packs it for tensor cores. Each row of the tile has a word
// for each lane of a quad, with a bit for each of that lane's columns. So a lane loads one word for a row.
#pragma once

#include "arch/ptx.cuh"
#include "attention/abi.cuh"
#include "attention/variant.cuh"

namespace ad {

template <class Scores>
struct MaskBits {
  u32 word[Scores::kLaneRows];  // Bit c stands for the lane's column c.

  // `row` is the warp's first row in the tile. Construct this before a product, which then hides the loads.
  DEVICE MaskBits(const TileMap& map, Axes tile, bool mixed, int tile_rows, int row) {
    if constexpr (kHasMaskBits) {
      static_assert(!kHasMaskBits || Scores::kColumns <= 128);
      using Word = Either<Scores::kColumns <= 32, u8, Either<Scores::kColumns <= 64, u16, u32>>;
      const ScoreStrides& s = map.strides;
      const i64 index = tile.batch * s.batch + tile.head * s.head + tile.query * s.query + tile.key * s.key;
      const Word* first = static_cast<const Word*>(map.bits) + (index * tile_rows + row) * 4 + lane_index();
#pragma unroll
      for (int r = 0; r < Scores::kLaneRows; ++r)
        word[r] = load_or_zero<sizeof(Word)>(first + Scores::row_step(r) * 4, mixed);
    }
  }
};

}  // namespace ad
