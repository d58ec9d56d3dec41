// A warp's float32 matrix products on tensor cores, as three TF32 products each (Ootomo and Yokota, 2022).
//
// An operand is split into its leading 11 bits and the rest, both with float32's exponent, so nothing needs
// scaling. Tiles stay float32 in shared memory: a split takes two instructions, which hide behind the
// products, whereas split tiles would double the reads and halve the blocks that fit.
#pragma once

#include "arch/mma.cuh"

namespace ad {

using Tf32 = MmaM16N8K8;
constexpr int kFloatBytes = sizeof(float);

// Row-major float32. An odd number of chunks from row to row spreads both kinds of read over all banks.
template <int kRowCount, int kColumns>
struct PaddedTile {
  static_assert(kColumns % Tf32::kDepth == 0);
  static constexpr int kRows = kRowCount, kWidth = kColumns, kChunks = kColumns / kChunkElements;
  static constexpr int kPitch = (kChunks + 1) * kChunkBytes, kBytes = kRows * kPitch;
  static constexpr int kRun = kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : 2;  // Threads that copy a row.

  u32 base;

  DEVICE u32 address(int row, int chunk, int row_step = 0, int chunk_step = 0) const {
    return base + (row * kPitch + chunk * kChunkBytes) + (row_step * kPitch + chunk_step * kChunkBytes);
  }
  // The tile from this element on. A lane that starts at its own finds the rest by constant steps.
  DEVICE PaddedTile from(int row, int column) const { return {base + row * kPitch + column * kFloatBytes}; }
  template <int kCount = 1>
  DEVICE Vector<float, kCount>& at(int row, int column) const {
    return shared_at<Vector<float, kCount>>(from(row, column).base);
  }
  DEVICE u32 end() const { return base + kBytes; }
};

// One lane's share of an operand. Truncating, unlike rounding, leaves NaN a NaN and large numbers finite.
template <int kCount>
struct Pieces {
  u32 high[kCount], low[kCount];

  DEVICE void set(int i, float x, u32 high_bits = Tf32::kOperandBits) {
    high[i] = __float_as_uint(x) & high_bits;
    low[i] = __float_as_uint(x - __uint_as_float(high[i]));
  }
};

// Tensor cores truncate each time that they add to a sum. So the small products have a sum of their own, and
// neither sum outlives a tile: longer ones are kept by ordinary additions, which round.
template <int kRows, int kColumns>
class SplitSum {
 public:
  DEVICE SplitSum() {
    large_.clear();
    small_.clear();
  }

  // With kSwapped, B^T A^T is bitwise equal to A B without it, so the backward pass recomputes the same S.
  template <bool kSwapped = false>
  DEVICE void add(const Pieces<4> (&a)[kRows / Tf32::kRows],
                  const Pieces<2> (&b)[kColumns / Tf32::kColumns]) {
    add_product<!kSwapped, kSwapped>(small_, a, b);
    add_product<false, false>(large_, a, b);
    add_product<kSwapped, !kSwapped>(small_, a, b);
  }

  // An infinite operand has a low piece of NaN. The large sum is then all that counts, and fmaxf drops a NaN.
  DEVICE float at(int r, int c) const {
    constexpr float kLowest = -0x1.fffffep127f;
    return large_.at(r, c) + fmaxf(small_.at(r, c), kLowest);
  }

 private:
  template <bool kLowA, bool kLowB>
  static DEVICE void add_product(Accumulator<kRows, kColumns>& sum, const Pieces<4>* a, const Pieces<2>* b) {
#pragma unroll
    for (int m = 0; m < kRows / Tf32::kRows; ++m) {
#pragma unroll
      for (int n = 0; n < kColumns / Tf32::kColumns; ++n)
        Tf32::multiply_add(sum.block[m][n], kLowA ? a[m].low : a[m].high, kLowB ? b[n].low : b[n].high);
    }
  }

  Accumulator<kRows, kColumns> large_, small_;
};

// The dot products of kRows rows of `a` with kColumns rows of `b`.
template <int kRows, int kColumns, bool kSwapped = false, class Left, class Right>
DEVICE Accumulator<kRows, kColumns> dots(const Left& a, int first_a, const Right& b, int first_b) {
  const auto a_operand = left(a, first_a);
  const auto b_operand = right_transposed(b, first_b);
  SplitSum<kRows, kColumns> sum;
#pragma unroll
  for (int k = 0; k < Left::kWidth / Tf32::kDepth; ++k) {
    u32 words[4];
    Pieces<4> a_pieces[kRows / Tf32::kRows];
#pragma unroll
    for (int m = 0; m < kRows / Tf32::kRows; ++m) {
      a_operand.load(words, m, k);
#pragma unroll
      for (int i = 0; i < 4; ++i) a_pieces[m].set(i, __uint_as_float(words[i]));
    }
    Pieces<2> b_pieces[kColumns / Tf32::kColumns];
#pragma unroll
    for (int n = 0; n < kColumns / Tf32::kColumns; n += 2) {
      b_operand.load(words, n / 2, k);
#pragma unroll
      for (int i = 0; i < 4; ++i) b_pieces[n + i / 2].set(i % 2, __uint_as_float(words[i]));
    }
    sum.template add<kSwapped>(a_pieces, b_pieces);
  }
  Accumulator<kRows, kColumns> result;
  result.each([&](int r, int c) { result.at(r, c) = sum.at(r, c); });
  return result;
}

// Weighted sums of a tile's rows, such as P V.
//
// ldmatrix can't transpose floats, so lanes read the tile themselves, and two permutations make that cheap.
// Along the summed axis a lane takes the rows whose weights it already holds. Across, it reads a run of
// adjacent columns at once, and gives one to each of a panel's blocks.
template <int kRows, int kColumns>
class WeightedSum {
 public:
  DEVICE WeightedSum() { sum_.clear(); }

  DEVICE void scale(float factor) { sum_.scale(factor); }
  DEVICE void scale_rows(const float (&factor)[kRows / 8]) { sum_.scale_rows(factor); }

  // Columns past the tile's width read on into the next row, and spoil only themselves.
  template <int kDepth, class Tile>
  DEVICE void add(const Accumulator<kRows, kDepth>& weights, const Tile& tile, int first_row,
                  int first_column = 0) {
    each_panel([&](auto panel) { add_panel(panel, weights, tile, first_row, first_column); });
  }

  // Calls visit(row, column, run) for each Vector of adjacent sums that this lane holds.
  template <class Visit>
  DEVICE void each_run(Visit visit) const {
    each_panel([&](auto panel) {
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const int r = i / 2, c = i % 2;
        Vector<float, panel.kRun> run;
#pragma unroll
        for (int n = 0; n < panel.kRun; ++n) run.at[n] = sum_.at(r, 2 * (panel.kFirstBlock + n) + c);
        visit(lane_row(r), panel.kFirstColumn + panel.run(lane_column(c)), run);
      }
    });
  }

  // Writes the first `rows` rows and `columns` columns.
  DEVICE void store(const Rows<float>& destination, int rows, int columns) const {
    each_run([&](int row, int column, auto run) {
      if (row < rows && column < columns) *reinterpret_cast<decltype(run)*>(destination[row] + column) = run;
    });
  }

 private:
  static constexpr int kBlocks = kColumns / Tf32::kColumns;

  template <int kFirst>
  struct Panel {
    static constexpr int kFirstBlock = kFirst, kFirstColumn = kFirst * Tf32::kColumns;
    static constexpr int kRun = kBlocks - kFirst >= 4 ? 4 : kBlocks - kFirst >= 2 ? 2 : 1;

    // The first column of the run that supplies column n of the panel's blocks. This order avoids bank
    // conflicts, and lets each quad's store fill whole sectors.
    static DEVICE int run(int n) { return kRun * (kRun == 4 ? (n >> 1) ^ (n & 1) * 0b101 : n); }
  };

  template <int kFirst = 0, class Visit>
  static DEVICE void each_panel(Visit visit) {
    if constexpr (kFirst < kBlocks) {
      visit(Panel<kFirst>{});
      each_panel<kFirst + Panel<kFirst>::kRun>(visit);
    }
  }

  template <int kFirst, int kDepth, class Tile>
  DEVICE void add_panel(Panel<kFirst> panel, const Accumulator<kRows, kDepth>& weights, const Tile& tile,
                        int first_row, int first_column) {
    constexpr int kRun = Panel<kFirst>::kRun;
    const Tile own = tile.from(first_row + lane_column(), first_column + panel.run(lane_row()));
    const u32 high_bits = Tf32::opaque_operand_bits();
    SplitSum<kRows, kRun * Tf32::kColumns> part;
#pragma unroll
    for (int k = 0; k < kDepth / Tf32::kDepth; ++k) {
      Pieces<2> b[kRun];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Vector<float, kRun> run = own.template at<kRun>(k * Tf32::kDepth + i, panel.kFirstColumn);
#pragma unroll
        for (int n = 0; n < kRun; ++n) b[n].set(i, run.at[n], high_bits);
      }
      Pieces<4> a[kRows / Tf32::kRows];
#pragma unroll
      for (int m = 0; m < kRows / Tf32::kRows; ++m) {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[m].set(i, weights.at(2 * m + i % 2, 2 * k + i / 2), high_bits);
      }
      part.add(a, b);
    }
    Accumulator<kRows, kRun * Tf32::kColumns>::each(
        [&](int r, int c) { sum_.at(r, 2 * kFirst + c) += part.at(r, c); });
  }

  Accumulator<kRows, kColumns> sum_;
};

}  // namespace ad
