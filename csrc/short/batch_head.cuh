// The kernels for short sequences are persistent. A block holds all the queries and keys of one head of one
// sequence, and goes through every gridDim.x-th such batch head.
#pragma once

#include "arch/mma.cuh"
#include "attention/sequence.cuh"

namespace ad {

// Queries and keys are padded to the same length, which keeps the variants few.
constexpr int kWarpRows = Mma::kRows, kLength = kWarps * kWarpRows;

// The rows of a tile that belong to the warp whose first is `first`.
template <class Tile>
DEVICE SharedTile<kWarpRows, Tile::kWidth> warp_rows(const Tile& tile, int first) {
  return {tile.base + first * Tile::kPitch};
}

// Heads are numbered fastest. So blocks that run together read neighbouring memory, and in a grid that is a
// multiple of the heads, a block stays on one head.
struct BatchHead {
  Sequence sequence;
  int head;

  DEVICE explicit BatchHead(const Params& p)
      : sequence(p, blockIdx.x / p.problem.heads), head(blockIdx.x % p.problem.heads) {}

  DEVICE bool exists(const Params& p) const { return sequence.index < p.problem.batch; }

  DEVICE BatchHead next(const Params& p) const {
    const int heads = p.problem.heads;
    BatchHead work = *this;
    work.head += gridDim.x % heads;
    const bool wraps = work.head >= heads;
    if (wraps) work.head -= heads;
    const int batch = sequence.index + gridDim.x / heads + wraps;
    // Where sequences are all alike, what follows from their bounds is computed once, outside the loop.
    if constexpr (kMayHaveBounds) work.sequence = Sequence(p, batch);
    if constexpr (!kMayHaveBounds) work.sequence.index = work.sequence.batch = batch;
    return work;
  }

  // Its rows of an input that is shaped like q, or like k.
  DEVICE Rows<const Element> q_rows(const void* data, const Strides& strides) const {
    return sequence.q_rows<const Element>(data, strides, head);
  }
  DEVICE Rows<const Element> k_rows(const Problem& s, const void* data, const Strides& strides) const {
    const int kv_head = s.group == 1 ? head : u32(head) / s.group;
    return {static_cast<const Element*>(data) + offset_of(strides, sequence.batch, kv_head, 0), strides.row};
  }
};

}  // namespace ad
