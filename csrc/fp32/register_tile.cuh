// A warp's tile of a matrix, spread over the registers of 4 rows of 8 lanes. A block's warps are stacked.
#pragma once

#include "arch/compat.cuh"
#include "arch/lanes.cuh"
#include "attention/score_mod.cuh"

namespace ad {

using Quad = Vector<float, 4>;

// Where a thread's first element lies. Construct one for each use, so that it holds no registers in between.
//
// A 128-bit shared load takes two cycles instead of four if lanes that differ only in bit 0, or only in bit
// 1, read the same address. So bit 0 counts columns and bit 1 counts rows, which serves both operands.
struct Lane {
  u32 thread = fresh_thread_index() % THREADS;
  int warp = thread / kWarpSize;
  int row = (thread >> 1 & 1) | (thread >> 3 & 2);
  int column = 4 * ((thread & 1) | (thread >> 1 & 6));
};

// A lane holds every fourth row, and four adjacent columns of every 32.
using Layout = LaneLayout<4, 4, 5, 0b1101>;
// These kernels serve float32 too, for which the hardware's tanh is too coarse.
using PreciseScoreMod = ScoreMod<false>;

// The elements that one lane holds.
template <int kRowCount, int kColumnCount, class T = float>
struct LaneMatrix {
  static constexpr int kLaneRows = kRowCount, kLaneColumns = kColumnCount;

  T element[kLaneRows][kLaneColumns] = {};

  DEVICE T& at(int r, int c) { return element[r][c]; }
  DEVICE T at(int r, int c) const { return element[r][c]; }

  template <class Visit>
  static DEVICE void each(Visit visit) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) visit(r, c);
    }
  }

  DEVICE void scale_rows(const float (&factor)[kLaneRows]) {
    each([&](int r, int c) { at(r, c) *= factor[r]; });
  }
};

template <int kRowCount, int kColumnCount, class T = float>
struct RegisterTile : Layout, LaneMatrix<kRowCount / 4, kColumnCount / 8, T> {
  using Lane = ad::Lane;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static_assert(kRows % 4 == 0 && kColumns % 32 == 0);

  static DEVICE int block_row(const Lane& lane) { return lane.warp * kRows + lane.row; }

  // Columns c to c + 3 of row r.
  template <class Stored>
  DEVICE Vector<Stored, 4> four(int r, int c) const {
    const T* x = this->element[r] + c;
    return {{from_float<Stored>(x[0]), from_float<Stored>(x[1]), from_float<Stored>(x[2]),
             from_float<Stored>(x[3])}};
  }

  // Writes the block's first `count` rows and kWidth columns.
  template <int kWidth, class Stored>
  DEVICE void store(const Rows<Stored>& rows, int count) const {
    const Lane lane;
    this->each([&](int r, int c) {
      const int row = block_row(lane) + row_step(r), column = lane.column + column_step(c);
      if (c % 4 == 0 && row < count && column < kWidth) {
        *reinterpret_cast<Vector<Stored, 4>*>(rows[row] + column) = four<Stored>(r, c);
      }
    });
  }
};

}  // namespace ad
