// The arguments that every kernel gets. backends/runtime/params.py packs them, field for field.
#pragma once

#include "primitives/types.cuh"

namespace ad {

// In elements. The last axis is contiguous. Packed tensors have a batch stride of 0.
struct Strides {
  i64 batch, head, row;

  DEVICE i64 offset(int b, int h, int r) const { return b * batch + h * head + r * row; }
};

// Of a tensor that broadcasts to the scores.
struct ScoreStrides {
  i64 batch, head, query, key;
};

// A tensor of one or two axes whose dtype is an argument.
struct Small {
  i64 outer, inner;
  int dtype, unused;
};

// The call's tensors, null where absent.
struct Inputs {
  const void *q, *k, *v, *mask, *bias, *alibi_slopes, *sinks, *q_offset, *kv_starts, *kv_lens;
  const void *cu_seqlens_q, *cu_seqlens_k, *block_table, *k_scale, *v_scale, *seed;
};

// What stays the same from one run of a plan to the next.
struct Problem {
  Strides q, k, v, k_scale, v_scale;
  Strides lse;  // Of anything with one number for each query.
  ScoreStrides mask, bias;
  Small alibi_slopes, sinks, q_offset, kv_starts, kv_lens, cu_seqlens_q, cu_seqlens_k, block_table;
  i64 fixed_offset;  // Used if has_fixed_offset.
  i64 left, right;   // Huge where open.
  i64 queries;       // Over all rows and heads: the distance between the two planes of saved statistics.
  int has_fixed_offset;
  int batch, heads, kv_heads, group;
  int q_rows;  // The length axis of q: all tokens, if packed.
  int k_rows;  // Likewise; if paged, what a row of block_table can hold.
  int pages, page_size;
  u32 page_multiplier, page_shift;  // key / page_size == key * page_multiplier >> page_shift
  int k_scale_dtype, v_scale_dtype;
  u32 dropout_threshold;  // Of 2^16.
  float dropout_scale;
  float scale, softcap, scale_over_softcap;
};

struct Params {
  Inputs in;
  Problem problem;
};

// What a boolean mask leaves of each tile. mask/classify.cu fills it.
enum TileKind : u8 { kEmptyTile, kMixedTile, kFullTile };

struct TileMap {
  const u8* kinds;
  ScoreStrides strides;  // By tile; 0 where the mask broadcasts.
};

// What a forward pass writes. The last two may be null.
struct Outputs {
  void* out;
  float* lse;
  float* statistics;  // Two planes: RowSoftmax's reference score, and the log2 of the sum relative to it.
  Strides strides;
};

}  // namespace ad
