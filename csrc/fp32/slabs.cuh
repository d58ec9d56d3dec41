// Operands in shared memory, as float, and the register-tiled product of two of them.
//
// A block keeps no whole tile of q, k or v. They pass through in thin slabs, so any head dim fits in 48 KB.
#pragma once

#include "fp32/register_tile.cuh"

namespace ad {

constexpr int kSlabDepth = 16;

// A left operand: slab after slab, each row-major. Lanes that load together then never share a bank.
template <int kRows>
struct LeftSlabs {
  static constexpr int kSlabBytes = kRows * kSlabDepth * sizeof(float);

  u32 base;

  DEVICE u32 address(int row, u32 depth) const {
    return base + depth / kSlabDepth * kSlabBytes + (row * kSlabDepth + depth % kSlabDepth) * sizeof(float);
  }
};

// A right operand, with columns adjacent. That keeps each column in one register bank, so the compiler can
// put its sums in another. The skew spreads a transposing store over all banks of shared memory.
template <int kDepth, int kColumns, int kSkew = 8>
struct RightSlab {
  static constexpr int kBytes = (kDepth * kColumns + kDepth / 4 * kSkew) * sizeof(float);

  u32 base;

  DEVICE u32 address(u32 depth, int column) const {
    return base + (depth * kColumns + depth / 4 * kSkew + column) * sizeof(float);
  }
};

DEVICE float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
// With integer sums, each "float" of the operands is four int8 values.
DEVICE int multiply_add(float a, float b, int sum) {
  return dot_bytes(__float_as_uint(a), __float_as_uint(b), sum);
}

// Adds the outer product of left(r) and the row of a right slab that starts, for this lane, at `right`.
template <class Sums, class Left>
DEVICE void add_outer_product(Sums& sums, Left left, u32 right) {
#pragma unroll
  for (int c = 0; c < Sums::kLaneColumns; c += 4) {
    const Quad b = shared_at<Quad>(right + Layout::column_step(c) * sizeof(float));
#pragma unroll
    for (int r = 0; r < Sums::kLaneRows; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at(r, c + i) = multiply_add(left(r), b.at[i], sums.at(r, c + i));
    }
  }
}

// Adds left * right, using `left` from `first_depth` on.
template <class Sums, int kRows, int kDepth, int kColumns, int kSkew>
DEVICE void multiply_slab(Sums& sums, const Lane& lane, LeftSlabs<kRows> left, int first_depth,
                          RightSlab<kDepth, kColumns, kSkew> right) {
  const LeftSlabs<kRows> own_rows{left.address(Sums::block_row(lane), first_depth)};
  const RightSlab<kDepth, kColumns, kSkew> own_columns{right.address(0, lane.column)};
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 4) {
    Quad a[Sums::kLaneRows];
#pragma unroll
    for (int r = 0; r < Sums::kLaneRows; ++r)
      a[r] = shared_at<Quad>(own_rows.address(Layout::row_step(r), depth));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      add_outer_product(sums, [&](int r) { return a[r].at[i]; }, own_columns.address(depth + i, 0));
    }
  }
}

template <class Piece>
DEVICE void store_piece(u32 address, const Piece& piece) {
  shared_at<Quad>(address) = {{piece[0], piece[1], piece[2], piece[3]}};
}

// Runs multiply(step, buffer) on each of kSteps slabs, while the next is loaded into registers. The loader
// must have fetched slab 0. Shared memory is double-buffered, so one barrier for each step is enough.
template <int kSteps, class Loader, class Multiply>
DEVICE void for_each_slab(Loader& loader, Multiply multiply) {
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    loader.store(step % 2);
    __syncthreads();
    if (step + 1 < kSteps) {
      loader.fetch(step + 1);
      __syncwarp();  // Keeps the compiler from moving the loads down to where they are used.
    }
    multiply(step, step % 2);
  }
}

}  // namespace ad
