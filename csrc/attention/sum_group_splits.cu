// Sums the partial dK and dV of a backward pass that has split each GQA group to make more blocks. A thread
// takes 16 bytes of a row.
#include "arch/convert.cuh"
#include "arch/ptx.cuh"
#include "attention/abi.cuh"

namespace ad {

constexpr int kPieceElements = sizeof(Chunk) / sizeof(Element);
using Piece = Vector<Element, kPieceElements>;

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_sum_group_splits(const SumGroupSplitsArguments args) {
  const bool of_keys = blockIdx.x < args.key_blocks;
  const SummedSide side = of_keys ? args.k : args.v;
  const u32 index = (of_keys ? blockIdx.x : blockIdx.x - args.key_blocks) * THREADS + threadIdx.x;
  const u32 head_chunks = args.rows * side.row_chunks, batch_head = index / head_chunks,
            place = index % head_chunks;
  pdl_wait();
  if (batch_head >= args.batch_heads) return;

  const Piece* first =
      static_cast<const Piece*>(side.partials) + u64(batch_head) * args.num_splits * head_chunks + place;
  float sum[kPieceElements] = {};
#pragma unroll 4
  for (u32 split = 0; split < args.num_splits; ++split) {
    const Piece piece = first[u64(split) * head_chunks];
#pragma unroll
    for (int i = 0; i < kPieceElements; ++i) sum[i] += to_float(piece.at[i]);
  }

  Piece total;
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) total.at[i] = from_float<Element>(sum[i]);
  const Strides& s = side.strides;
  const i64 row =
      batch_head / args.heads * s.batch + batch_head % args.heads * s.head + place / side.row_chunks * s.row;
  reinterpret_cast<Piece*>(static_cast<Element*>(side.sum) + row)[place % side.row_chunks] = total;
}

}  // namespace ad
