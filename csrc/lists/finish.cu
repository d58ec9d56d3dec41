// Writes dK and dV from their float32 sums. Each warp takes a key. Where the two are merged, dV is zeros.
#include "lists/key_sums.cuh"

namespace ad {

template <int kWidth>
DEVICE void write_row(const float* sums, void* gradient, i64 offset) {
  Chunk* target = reinterpret_cast<Chunk*>(static_cast<Element*>(gradient) + offset);
  for (int chunk = lane_index(); chunk < kWidth / kChunkElements; chunk += kWarpSize) {
    Chunk data = {};
#pragma unroll
    for (int i = 0; sums && i < 4; ++i) {
      const int column = chunk * kChunkElements + 2 * i;
      data.word[i] = pack<Element>(sums[place_of_column(column)], sums[place_of_column(column + 1)]);
    }
    target[chunk] = data;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) lists_finish(const FinishListsArguments args) {
  const Gradients& g = args.gradients;
  const u32 row = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  if (row >= args.rows) return;
  const int key = row % args.keys, head = row / args.keys % args.heads, batch = row / args.keys / args.heads;
  const float* sums = args.sums.data + i64(row) * args.sums.width;
  write_row<kHeadDim>(sums, g.d_k, offset_of(g.d_k_strides, batch, head, key));
  write_row<kValueDim>(args.sums.merged ? nullptr : sums + kKeySums, g.d_v,
                       offset_of(g.d_v_strides, batch, head, key));
}

}  // namespace ad
