// Scales the sums of dQ, dK or dV (sums.cuh), and writes them in half precision. A thread takes one row's
// half of a line.
#include "attention/abi.cuh"
#include "runs/sums.cuh"

namespace ad {

extern "C" __global__ void __launch_bounds__(THREADS) runs_finish(const RunSumsArguments args) {
  const u32 lines = ceil_div(args.dim, kLineColumns);
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 row = index / lines, line = index - u64(row) * lines;
  if (index >= u64(args.rows) * lines) return;

  const float* sums = args.sums + row_offset(row, lines * kLineColumns) + line * kLineFloats;
  const auto at = [&](int quad_lane, int c) {
    const int offset = offset_in_line(quad_lane, c);
    return reinterpret_cast<const Vector<float, 4>*>(sums)[offset / 4].at[offset % 4] * args.scale;
  };
  Chunk chunks[2];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    chunks[i / 4].word[i % 4] = pack<Element>(at(i % 4, i / 4 * 2), at(i % 4, i / 4 * 2 + 1));

  const u32 outer = row / args.inner;
  const Strides& s = args.strides;
  Element* target = static_cast<Element*>(args.target) + outer / args.middle * s.batch +
                    outer % args.middle * s.head + row % args.inner * s.row + line * kLineColumns;
  reinterpret_cast<Chunk*>(target)[0] = chunks[0];
  if (line * kLineColumns + 8 < args.dim) reinterpret_cast<Chunk*>(target)[1] = chunks[1];
}

}  // namespace ad
