// Adds the rows that a deterministic pass has stored, one for each key of an item, to their keys' sums.
//
// The host has sorted the rows by key, stably. A block takes one of them. If that is its key's first, it
// adds them all, in order.
#include "lists/key_sums.cuh"

namespace ad {

extern "C" __global__ void __launch_bounds__(kThreads) lists_add_rows(const AddRowsArguments args) {
  using Run = Vector<float, 4>;
  const int row = args.rows[blockIdx.x], width = args.sums.width;
  if (row == kNoRow || (blockIdx.x > 0 && args.rows[blockIdx.x - 1] == row)) return;
  u32 end = blockIdx.x + 1;
  while (end < gridDim.x && args.rows[end] == row) ++end;

  for (int column = 4 * threadIdx.x; column < width; column += 4 * kThreads) {
    Run& target = *reinterpret_cast<Run*>(args.sums.data + i64(row) * width + column);
    Run sum = target;
#pragma unroll 8
    for (u32 n = blockIdx.x; n < end; ++n) {
      const Run x = *reinterpret_cast<const Run*>(args.stored + args.order[n] * width + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[i] += x.at[i];
    }
    target = sum;
  }
}

}  // namespace ad
