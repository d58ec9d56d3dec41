// Accumulators and operands in a warp's registers, in the fragment layout of mma.sync and wgmma.
#pragma once

#include "arch/lanes.cuh"
#include "arch/traits.cuh"

namespace ad {

// A lane holds two adjacent columns of every 8, in two rows of every 16. A quad (4 lanes) shares its rows.
using MmaLayout = LaneLayout<8, 2, 3, 0b11>;
static_assert(Mma::kRows == 16 && Mma::kColumns == 8, "other shapes need another layout");

// Where this lane's row r and column c lie in the warp's matrix.
DEVICE int lane_row(int r = 0) { return lane_index() / 4 + MmaLayout::row_step(r); }
DEVICE int lane_column(int c = 0) { return lane_index() % 4 * 2 + MmaLayout::column_step(c); }

template <int kRowCount, int kColumnCount, class T = float>
struct Accumulator : MmaLayout {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kLaneRows = kRows / 8, kLaneColumns = kColumns / 4;
  struct Lane {
    int row = lane_row(), column = lane_column();
  };

  T block[kRows / Mma::kRows][kColumns / Mma::kColumns][4];

  DEVICE T& at(int r, int c) { return block[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  DEVICE T at(int r, int c) const { return block[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls visit(r, c) for each of this lane's elements.
  template <class Visit>
  static DEVICE void each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) visit(r, c);
    }
  }

  DEVICE void clear() {
    each([&](int r, int c) { at(r, c) = 0; });
  }
  DEVICE void scale(float factor) {
    each([&](int r, int c) { at(r, c) *= factor; });
  }
  DEVICE void scale_rows(const float (&factor)[kLaneRows]) {
    each([&](int r, int c) { at(r, c) *= factor[r]; });
  }
};

// A half-precision matrix in registers, as the left operand of a product.
template <int kRows, int kColumns>
struct Fragments {
  static constexpr bool kByDepth = false;
  u32 block[kRows / 16][kColumns / 16][4];

  Fragments() = default;
  DEVICE explicit Fragments(const Accumulator<kRows, kColumns>& source) { assign(source); }

  DEVICE void assign(const Accumulator<kRows, kColumns>& source) {
#pragma unroll
    for (int m = 0; m < kRows / 16; ++m) {
#pragma unroll
      for (int n = 0; n < kColumns / 8; ++n) {
        const float (&x)[4] = source.block[m][n];
        block[m][n / 2][n % 2 * 2] = pack<Element>(x[0], x[1]);
        block[m][n / 2][n % 2 * 2 + 1] = pack<Element>(x[2], x[3]);
      }
    }
  }

  DEVICE const auto& slice(int k) const { return block[0][k]; }
  DEVICE void load(u32 (&r)[4], int m, int k) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) r[i] = block[m][k][i];
  }
};

}  // namespace ad
