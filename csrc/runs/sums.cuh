// The float32 sums of dQ, dK and dV, laid out for atomic adds from the fragments of any 16 rows.
//
// Two neighbouring rows share a line of 128 bytes for every 16 columns. Within it, what one instruction of
// a quad adds is contiguous, and lies beside what the next row's quad adds.
#pragma once

#include "arch/fragments.cuh"

namespace ad {

constexpr int kLineColumns = 16, kLineFloats = 2 * kLineColumns;
constexpr int kAtomicFloats = TARGET_ARCH >= 90 ? 4 : 1;

// Where a row's lines begin. `width` is a multiple of kLineColumns.
DEVICE i64 row_offset(i64 row, int width) { return (row & ~1ll) * width + (row & 1) * 4 * kAtomicFloats; }

// Where a quad's lane has its column c of a line, from the row's offset on.
DEVICE constexpr int offset_in_line(int quad_lane, int c) {
  return c / kAtomicFloats * 8 * kAtomicFloats + quad_lane * kAtomicFloats + c % kAtomicFloats;
}

using SumRows = Vector<i64, 2>;  // A lane's two.
constexpr i64 kNoRow = -1;

// Adds a warp's part to the sums of a tensor with kDim columns.
template <int kDim, int kPaddedDim, class Part>
DEVICE void add_to_sums(float* sums, const Part& part, const SumRows& rows, int first_column) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (rows.at[r] < 0) continue;
    float* const own = opaque(sums + row_offset(rows.at[r], round_up(kDim, kLineColumns)) + 2 * first_column +
                              offset_in_line(lane_index() % 4, 0));
#pragma unroll
    for (int line = 0; line < Part::kColumns / kLineColumns; ++line) {
      if (kDim < kPaddedDim && first_column + line * kLineColumns >= kDim) break;
      const int c = 4 * line;
      const float x[] = {part.at(r, c), part.at(r, c + 1), part.at(r, c + 2), part.at(r, c + 3)};
#pragma unroll
      for (int i = 0; i < 4; i += kAtomicFloats)
        reduce_add<kAtomicFloats>(own + line * kLineFloats + offset_in_line(0, i), x + i);
    }
  }
}

}  // namespace ad
