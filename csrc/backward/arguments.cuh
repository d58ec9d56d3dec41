// The arguments and the scratch space of a backward pass. backends/runtime/gradients.py packs them.
#pragma once

#include "primitives/schedule.cuh"

namespace ad {

// The same in all kernels of one pass, since scratch space is laid out by tiles of queries.
constexpr int kBlockQueries = BLOCK_QUERIES;

// What the kernels need to know of each query in a tile. Rows past the sequence's end have a log2_sum of
// +inf, which makes their probabilities zero.
struct alignas(16) RowTerms {
  float reference[kBlockQueries];
  float log2_sum[kBlockQueries];
  float delta[kBlockQueries];  // sum(out * d_out) - d_lse
  float d_sink[kBlockQueries];
};

// Where dQ is summed in float32. Each family of kernels lays it out to suit its own atomic adds.
struct QuerySums;

struct Gradients {
  const void *out, *d_out;
  const float *lse, *d_lse, *statistics;
  RowTerms* row_terms;
  QuerySums* query_sums;  // Null in a deterministic pass.
  void *d_q, *d_k, *d_v;
  Strides out_strides, d_out_strides, d_q_strides, d_k_strides, d_v_strides;
  i64 query_tiles;  // In each stream.

  // Where a sequence's first tile lies in row_terms and query_sums.
  DEVICE i64 first_tile(const Params& p, const Sequence& sequence, int head) const {
    if (p.in.cu_seqlens_q) {
      return head * query_tiles +
             Sequence::first_packed_tile<kBlockQueries>(sequence.q_first, sequence.index);
    }
    return (i64(sequence.batch) * p.problem.heads + head) * query_tiles;
  }
};

struct BackwardArguments {
  Params params;
  Gradients gradients;
  TileMap map;
  Schedule schedule;
};

}  // namespace ad
