// What the forward pass saves for the backward pass: each row's softmax statistics, and the residual of its
// output.
//
// The backward pass needs delta = sum(O * dO). If it took delta from the output as rounded to half precision,
// the rows of dS would not sum to zero, and any offset that the keys share would multiply that error into dQ.
// So the forward pass keeps seven more bits of each output element, in a byte that we call its residual.
#pragma once

#include "attention/sequence.cuh"

namespace ad {

constexpr int kStatisticsPlanes = 2;

// A residual is a field of the float32 value's bits. Its top bit is the last one that the output keeps, which
// tells which way the output was rounded.
constexpr int kResidualShift = kSame<Element, Half> ? 6 : 9;

// The residuals of four values, from the lowest byte up.
DEVICE u32 residuals_of(float a, float b, float c, float d) {
  const auto pair = [](float x, float y) {
    return __byte_perm(__float_as_uint(x), __float_as_uint(y), kResidualShift < 8 ? 0x5410 : 0x6521) >>
           kResidualShift % 8;
  };
  return __byte_perm(pair(a, b), pair(c, d), 0x6420);
}

// Undoes an output element's rounding, given its residual in the low byte.
DEVICE float unrounded(float x, u32 residual) {
  const u32 bits = __float_as_uint(x);
  const int steps = i8(residual - (bits >> kResidualShift));
  return x == 0 ? x : __uint_as_float(bits + (2 * steps + 1) * (1 << (kResidualShift - 1)));
}

// Within each 32 columns, residuals lie in the order in which the lanes of an MMA accumulator hold them.
DEVICE constexpr int residual_place(int column) {
  return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}

// The residuals of the eight columns from `column` on, which is a multiple of 8.
struct ChunkResiduals {
  u16 pair[4] = {};

  DEVICE void load(const u8* row, int column) {
    const u16* first = reinterpret_cast<const u16*>(row + residual_place(column));
#pragma unroll
    for (int i = 0; i < 4; ++i) pair[i] = first[4 * i];
  }
  DEVICE u32 operator[](int column) const { return pair[column / 2] >> column % 2 * 8; }
};

// One head's rows of the saved tensor. They count along the length axis of q.
class SavedRows {
 public:
  DEVICE SavedRows(const Saved& saved, const Problem& s, int batch, int head)
      : saved_(saved),
        rows_(s.q_rows),
        first_(saved.data + offset_of(s.lse, batch, head, 0) * saved.planes) {}

  DEVICE float& row_max(int row) const { return first_[row]; }
  DEVICE float& log2_sum(int row) const { return first_[rows_ + row]; }

  DEVICE bool has_residuals() const { return sizeof(Element) == 2 && saved_.has_residuals; }
  DEVICE u8* residuals(int row) const {
    return reinterpret_cast<u8*>(first_ + kStatisticsPlanes * rows_ +
                                 i64(row) * (saved_.planes - kStatisticsPlanes));
  }

  // Saves the residuals of two adjacent columns, of which the first is even.
  DEVICE void save_residuals(int row, int column, float left, float right) const {
    if (has_residuals())
      *reinterpret_cast<u16*>(residuals(row) + residual_place(column)) = residuals_of(left, right, 0, 0);
  }

  // Saves the residuals of a warp's first `rows` rows, each times its factor. 32 must divide `first_column`.
  template <class Output>
  DEVICE void save_residuals(const Output& output, const float (&factor)[Output::kLaneRows], int first_row,
                             int rows, int first_column = 0) const {
    if (!has_residuals()) return;
    const typename Output::Lane lane;
#pragma unroll
    for (int r = 0; r < Output::kLaneRows; ++r) {
      const int row = lane.row + Output::row_step(r);
      const auto at = [&](int c) { return c < Output::kLaneColumns ? output.at(r, c) * factor[r] : 0; };
      u8* own = residuals(first_row + row) + first_column + 4 * lane.column;
#pragma unroll
      for (int c = 0; c < Output::kLaneColumns; c += 8) {
        const Vector<u32, 2> words = {{residuals_of(at(c), at(c + 1), at(c + 2), at(c + 3)),
                                       residuals_of(at(c + 4), at(c + 5), at(c + 6), at(c + 7))}};
        if (row < rows) *reinterpret_cast<Vector<u32, 2>*>(own + 4 * c) = words;
      }
    }
  }

  // The same for the first `columns` columns of an accumulator in any layout, from any even column on. It
  // takes four times as many stores.
  template <class Output>
  DEVICE void save_residuals_in_pairs(const Output& output, const float (&factor)[Output::kLaneRows],
                                      int first_row, int rows, int first_column = 0,
                                      int columns = Output::kColumns) const {
    if (!has_residuals()) return;
    const typename Output::Lane lane;
    Output::each([&](int r, int c) {
      const int row = lane.row + Output::row_step(r), column = lane.column + Output::column_step(c);
      if (c % 2 == 0 && row < rows && Output::column_step(c) < columns) {
        save_residuals(first_row + row, first_column + column, output.at(r, c) * factor[r],
                       output.at(r, c + 1) * factor[r]);
      }
    });
  }

 private:
  const Saved& saved_;
  const int rows_;
  float* const first_;
};

}  // namespace ad
