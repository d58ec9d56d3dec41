// What the forward pass saves for the backward pass: each row's softmax statistics, and the residual of its
// output.
//
// The backward pass needs delta = sum(O * dO). If it took delta from the output as rounded to half precision,
// the rows of dS would not sum to zero, and dQ = dS K would be off by that sum times the mean key. So the
// forward pass keeps the next eight bits of each output element, which we call its residual. The upper and
// lower nibbles are stored in separate arrays, or planes. A call with few keys saves only the upper plane.
#pragma once

#include "attention/sequence.cuh"

namespace ad {

constexpr int kStatisticsPlanes = 2;

// float16 drops 13 bits of a float32, and bfloat16 drops 16. The residual is the top eight of those. Read as
// a signed number, it is the distance from the rounded value, whichever way that was rounded. Only an exact
// tie that was rounded towards zero comes back wrong, by one unit in the output's last place.
constexpr int kResidualShift = kSame<Element, Half> ? 5 : 8;

// The residuals of four values, from the lowest byte up.
DEVICE u32 residuals_of(float a, float b, float c, float d) {
  const auto pair = [](float x, float y) {
    return __byte_perm(__float_as_uint(x), __float_as_uint(y), kResidualShift < 8 ? 0x5410 : 0x6521) >>
           kResidualShift % 8;
  };
  return __byte_perm(pair(a, b), pair(c, d), 0x6420);
}

// The residuals of eight adjacent columns, as one word of upper nibbles and one of lower nibbles.
struct Nibbles {
  u32 upper = 0, lower = 0;

  static constexpr u32 kLow = 0x0f0f0f0f;
  static DEVICE Nibbles of(u32 even, u32 odd) {
    return {(even >> 4 & kLow) | (odd & ~kLow), (even & kLow) | (odd << 4 & ~kLow)};
  }

  // Undoes the rounding of the output element in one of the eight columns.
  DEVICE float unrounded(float x, int column) const {
    const u32 bytes =
        column % 2 ? (upper & ~kLow) | (lower >> 4 & kLow) : (upper << 4 & ~kLow) | (lower & kLow);
    const int distance = i8(bytes >> column / 2 * 8) * (1 << kResidualShift);
    return x == 0 ? x : __uint_as_float(__float_as_uint(x) + distance);
  }
};

// Exchanges bytes within a quad: lane t gets byte t of each lane.
DEVICE u32 transpose_bytes(u32 word) {
  word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 1), lane_index() & 1 ? 0x3715 : 0x6240);
  return __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), lane_index() & 2 ? 0x3276 : 0x5410);
}

// One head's part of the saved tensor. `row` indexes q's length axis, which in a varlen call has all tokens.
class SavedRows {
 public:
  DEVICE SavedRows(const Saved& saved, const Problem& s, int batch, int head)
      : saved_(saved),
        rows_(s.q_rows),
        first_(saved.data + offset_of(s.lse, batch, head, 0) * saved.planes) {}

  DEVICE float& row_max(int row) const { return first_[row]; }
  DEVICE float& log2_sum(int row) const { return first_[rows_ + row]; }

  // A chunk is eight columns. A lower nibble that was not saved reads as the middle of its range.
  DEVICE Nibbles load_residuals(int row, int chunk) const {
    constexpr u32 kMidpoints = 0x88888888;
    Nibbles both = {0, planes() == 1 ? kMidpoints : 0};
    if (planes() > 0) both.upper = nibbles(0, row)[chunk];
    if (planes() > 1) both.lower = nibbles(1, row)[chunk];
    return both;
  }

  // Saves the residuals of two adjacent columns, of which the first is even.
  DEVICE void save_residuals(int row, int column, float left, float right) const {
    const Nibbles both = Nibbles::of(residuals_of(left, 0, 0, 0), residuals_of(right, 0, 0, 0));
    if (planes() > 0) reinterpret_cast<u8*>(nibbles(0, row))[column / 2] = both.upper;
    if (planes() > 1) reinterpret_cast<u8*>(nibbles(1, row))[column / 2] = both.lower;
  }

  // Saves the residuals of the first `rows` rows of a warp's accumulator. `first_column` is a multiple of 16
  // or, without kAligned, of 8. A lane stores 16 adjacent columns of every 64.
  template <bool kAligned = true, class Output>
  DEVICE void save_residuals(const Output& output, int first_row, int rows, int first_column = 0) const {
    if (planes() == 0) return;
#pragma unroll
    for (int r = 0; r < Output::kLaneRows; ++r) {
      const int row = typename Output::Lane().row + Output::row_step(r);
      save_lane_row<kAligned>(output, r, first_row + row, first_column, row < rows ? Output::kColumns : 0);
    }
  }

  // The same for the first `columns` columns of each lane's row r. The whole warp calls it.
  template <bool kAligned = true, class Output>
  DEVICE void save_lane_row(const Output& output, int r, int row, int first_column, int columns) const {
    const typename Output::Lane lane;
    const auto at = [&](int c) { return c < Output::kLaneColumns ? output.at(r, c) : 0; };
    const auto gather = [&](int c) { return residuals_of(at(c), at(c + 4), at(c + 8), at(c + 12)); };
#pragma unroll
    for (int c = 0; c < Output::kLaneColumns; c += 16) {
      const auto store = [&](int plane, u32 first, u32 second) {
        const Vector<u32, 2> words = {{transpose_bytes(first), transpose_bytes(second)}};
        u32* own = nibbles(plane, row) + first_column / 8 + c / 2 + lane.column;
        if (4 * c + 8 * lane.column >= columns) return;
        if constexpr (kAligned) *reinterpret_cast<Vector<u32, 2>*>(own) = words;
        if constexpr (!kAligned) own[0] = words.at[0], own[1] = words.at[1];
      };
      const Nibbles a = Nibbles::of(gather(c), gather(c + 1)), b = Nibbles::of(gather(c + 2), gather(c + 3));
      store(0, a.upper, b.upper);
      if (planes() > 1) store(1, a.lower, b.lower);
    }
  }

 private:
  DEVICE int planes() const { return sizeof(Element) == 2 ? saved_.nibble_planes : 0; }
  DEVICE u32* nibbles(int plane, int row) const {
    const int words = u32(saved_.planes - kStatisticsPlanes) / 2;
    return reinterpret_cast<u32*>(first_) + kStatisticsPlanes * rows_ + i64(plane * rows_ + row) * words;
  }

  const Saved& saved_;
  const int rows_;
  float* const first_;
};

}  // namespace ad
