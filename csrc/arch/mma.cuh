// A warp's matrix products, on operands in registers or shared memory.
#pragma once

#include "arch/tiles.cuh"

namespace ad {

// Reads a tile with ldmatrix, in blocks of 16 rows by 32 bytes. `outer` is the GEMM's M axis (left operand)
// or N axis (right operand), and `depth` is its K axis. With kDepthIsRows, the tile's rows run along K.
template <bool kLeft, bool kDepthIsRows, class Tile>
class SharedOperand {
 public:
  DEVICE SharedOperand(const Tile& tile, int first_outer) : tile_(tile) {
    // mma wants a left operand's four 8x8 matrices outer-first, and a right operand's depth-first.
    constexpr bool kRowsFirst = kLeft != kDepthIsRows;
    const int lane = lane_index(), second = lane / 8 % 2, third = lane / 16;
    row_ = lane % 8 + 8 * (kRowsFirst ? second : third) + (kDepthIsRows ? 0 : first_outer);
    chunk_ = (kRowsFirst ? third : second) + (kDepthIsRows ? first_outer / kChunkElements : 0);
  }

  DEVICE void load(u32 (&r)[4], int outer, int depth) const {
    const int rows = kDepthIsRows ? depth : outer, columns = kDepthIsRows ? outer : depth;
    ldmatrix<kDepthIsRows>(r, tile_.address(row_, chunk_, rows * 16, columns * 2));
  }

 private:
  Tile tile_;
  int row_, chunk_;
};

// A tile from one of its columns on.
template <class Tile, class T = Element>
struct TileSlice {
  Tile tile;
  int first_chunk;

  DEVICE TileSlice(const Tile& whole, int first_column)
      : tile(whole), first_chunk(first_column * sizeof(T) / kChunkBytes) {}

  DEVICE u32 address(int row, int chunk, int row_step, int chunk_step) const {
    return tile.address(row, first_chunk + chunk, row_step, chunk_step);
  }
};

// The names read as in `left(a) * right_transposed(b)`. The argument is the result's first row or column.
template <class Tile>
DEVICE auto left(const Tile& tile, int first = 0) {
  return SharedOperand<true, false, Tile>(tile, first);
}
template <class Tile>
DEVICE auto left_transposed(const Tile& tile, int first = 0) {
  return SharedOperand<true, true, Tile>(tile, first);
}
template <class Tile>
DEVICE auto right(const Tile& tile, int first = 0) {
  return SharedOperand<false, true, Tile>(tile, first);
}
template <class Tile>
DEVICE auto right_transposed(const Tile& tile, int first = 0) {
  return SharedOperand<false, false, Tile>(tile, first);
}

template <int kDepth, class Traits = Mma, int kRows, int kColumns, class Left, class Right>
DEVICE void multiply_add(Accumulator<kRows, kColumns, typename Traits::Sum>& sum, const Left& a,
                         const Right& b) {
#pragma unroll
  for (int k = 0; k < kDepth / Traits::kDepth; ++k) {
    u32 a_block[kRows / Traits::kRows][4];
#pragma unroll
    for (int m = 0; m < kRows / Traits::kRows; ++m) a.load(a_block[m], m, k);
#pragma unroll
    for (int n = 0; n < kColumns / (2 * Traits::kColumns); ++n) {
      u32 b_block[4];
      b.load(b_block, n, k);
#pragma unroll
      for (int m = 0; m < kRows / Traits::kRows; ++m) {
        Traits::multiply_add(sum.block[m][2 * n], a_block[m], b_block[0], b_block[1]);
        Traits::multiply_add(sum.block[m][2 * n + 1], a_block[m], b_block[2], b_block[3]);
      }
    }
  }
}

template <int kRows, int kColumns, int kDepth, class Left, class Right>
DEVICE Accumulator<kRows, kColumns> multiply(const Left& a, const Right& b) {
  Accumulator<kRows, kColumns> product;
  product.clear();
  multiply_add<kDepth>(product, a, b);
  return product;
}

}  // namespace ad
