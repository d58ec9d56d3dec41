// The one declaration of what the host passes to kernels. The host makes its packers by parsing this file.
//
// So it holds, beside one enum, only structs of scalars, pointers, earlier structs and byte arrays, each
// naturally aligned. Functions on them live with their users. A pointer is void where the variant decides
// what it points to.
#pragma once

#include "arch/types.cuh"

namespace ad {

// In elements. The last axis is contiguous. Varlen tensors have a batch stride of 0.
struct Strides {
  i64 batch, head, row;
};

// Of a tensor that broadcasts to the scores; 0 where it does.
struct ScoreStrides {
  i64 batch, head, query, key;
};

// Of a tensor with one or two axes, whose dtype is not worth a kernel variant.
struct TypedStrides {
  i64 outer, inner;
  int dtype;  // A DType.
};

// For any x from 0 to 2^31 - 1, x / divisor == x * multiplier >> shift.
struct Divisor {
  u32 multiplier, shift;
};

// The axes of the tensors that a score_mod and a mask_mod capture, tensor after tensor.
struct CapturedAxes {
  u32 sizes[16], strides[16];
};

// The call's tensors, null where absent.
struct Inputs {
  const void *q, *k, *v, *mask, *bias, *alibi_slopes, *sinks, *q_offset, *kv_starts, *kv_lens;
  const void *cu_seqlens_q, *cu_seqlens_k, *block_table, *k_scale, *v_scale, *seed, *block_mask;
  const void *captured_0, *captured_1, *captured_2, *captured_3;
  const void *captured_4, *captured_5, *captured_6, *captured_7;
};

// What stays the same from one run of a plan to the next.
struct Problem {
  Strides q, k, v, k_scale, v_scale;
  Strides lse;  // Of anything with one number for each query.
  ScoreStrides mask, bias;
  TypedStrides alibi_slopes, sinks, q_offset, kv_starts, kv_lens, cu_seqlens_q, cu_seqlens_k, block_table;
  i64 fixed_offset;               // Used if has_fixed_offset.
  i64 window_left, window_right;  // 2^62 - 1 where open.
  i64 total_queries;              // Over all rows and heads.
  int has_fixed_offset;
  int batch, heads, kv_heads, group;
  int q_rows;  // The length axis of q: all tokens, if varlen.
  int k_rows;  // Likewise; if paged, what a row of block_table can hold.
  int pages, page_size;
  Divisor page_keys;  // Divides by page_size.
  int k_scale_dtype, v_scale_dtype;
  u32 dropout_threshold;  // Of 2^16, so rates are multiples of 2^-16.
  float dropout_scale;
  float scale, softcap, scale_over_softcap;
  ScoreStrides block_mask;
  Divisor block_queries, block_keys;
  CapturedAxes captured;
};

struct Params {
  Inputs in;
  Problem problem;
};

// What a forward pass saves for the backward pass; see saved.cuh.
struct Saved {
  float* data;
  int planes;  // Each head has this many words for each query.
  bool has_residuals;
};

// What a forward pass writes. The LSE and the saved data may be null.
struct Outputs {
  void* out;
  float* lse;
  Saved saved;
  Strides strides;
};

// What the masks leave of a tile. classify.cu or classify_scores.cu finds it.
enum TileKind : u8 { kEmptyTile, kMixedTile, kFullTile };

struct TileMap {
  const u8* kinds;       // A TileKind each.
  const void* bits;      // MaskBits, for the kernels that take them.
  ScoreStrides strides;  // By tile.
};

// A block for each tile of each stream: one head of one batch row, or of all varlen sequences.
struct Schedule {
  int tiles;  // In each stream.
  int batch_heads;
  int section;       // Streams whose data fit in the L2 cache together.
  int last_section;  // Its number. It has all the streams that are left.
  int heads;         // Streams in a batch row.
};

// How split-KV shares out the keys, and where the partial results go.
struct Split {
  u8* workspace;                  // Starts with the partial outputs.
  i64 softmaxes_at, counters_at;  // In bytes.
  u32 num_splits;                 // Of a stream: for each sequence or, if `balanced`, for all together.
  u32 min_keys;                   // A block is worth starting for this many.
  u32 switch_keys;                // Going on to another sequence takes about as long as reading this many.
  int rows;                       // Of a key head.
  u32 row_tiles;
  bool stream_k;
  bool has_bounds;     // Tensors say which keys a sequence sees.
  bool fused_combine;  // The last block to finish a sequence merges its parts. Otherwise combine.cu does.
  u8 combine_threads;  // Those of combine.cu that share a piece of the output.
};

// What a backward pass reads and writes, beyond the inputs.
struct Gradients {
  const void *out, *d_out;
  const float *lse, *d_lse;
  Saved saved;
  float* row_terms;  // Scratch: the StoredTerms of backward.cuh.
  float* d_q_sums;   // Scratch: dQ in float32. Null where another way sums it.
  float* d_sinks;    // Each query's term of that gradient, or null.
  u32* turns;        // Scratch for turns.cuh, or null.
  void *d_q, *d_k, *d_v;
  float* d_captured;  // Starts as zeros. Those of the trained tensors, each contiguous, end to end.
  Strides out_strides, d_out_strides, d_q_strides, d_k_strides, d_v_strides;
  i64 query_tiles, row_groups;  // In each stream. The latter are StoredTerms' groups of rows.
};

struct Axes {
  int batch, head, query, key;
};

// A CUtensorMap, which describes a tensor to the TMA.
struct alignas(64) TensorMap {
  u8 bytes[128];
};

// The scratch space of eight_bit.cuh. The first three have an entry for each tile of keys.
struct EightBit {
  u8 *keys, *values;
  void *scales, *channels;
  u32 tiles;  // In each stream.
};

// attention/survey.cu and attention/quantize.cu
struct QuantizeKeysArguments {
  Params params;
  EightBit eight_bit;
  Schedule schedule;
};

// cache/widen.cu
struct WidenArguments {
  Params params;
  void* k;
  void* v;
  int* block_table;  // Of a paged copy.
  Strides k_strides;
  Strides v_strides;
  Schedule schedule;
};

// sm80/forward.cu
struct ForwardArguments {
  Params params;
  Outputs outputs;
  TileMap map;
  Schedule schedule;
  EightBit eight_bit;
};

// sm80/tangent.cu. The outputs are the tangents of the output and the LSE.
struct TangentArguments {
  ForwardArguments forward;
  const void* out;
  const float* lse;
  void *d_q, *d_k, *d_v;  // The inputs' tangents.
  Strides out_strides, d_q_strides, d_k_strides, d_v_strides;
};

// fp32/forward.cu
struct Fp32ForwardArguments {
  ForwardArguments forward;
  const void* planes;  // A QueryPlanes for each query, or null.
};

// fp32/quantize_queries.cu
struct QuantizeArguments {
  Params params;
  void* planes;
};

// sm90/forward.cu
struct Sm90ForwardArguments {
  TensorMap q, k, v, bias;
  Params params;
  Outputs outputs;
  Split split;
  u64 head_shift;  // A tile has room for 2^head_shift heads, with at least a warp's 16 rows for each.
  TileMap map;
  Schedule schedule;
  u32* counter;  // Starts at 0 and hands out work. Null where blocks take work in turn.
  EightBit eight_bit;
  int first_column;  // Of the output, where wide values are computed in slices.
};

// decode/split_kv.cu, fp32/decode.cu, attention/combine.cu, and wide/ with few queries
struct SplitArguments {
  Params params;
  Outputs outputs;
  Split split;
};

// kv_indices: the keys that each query sees.
struct KeyLists {
  const void* indices;
  ScoreStrides strides;  // Its heads are key heads, and its keys places in a list.
  int length, dtype;
};

// wide/ with many queries, lists of keys or batch_invariant
struct TiledArguments {
  SplitArguments common;
  KeyLists lists;
  u32 tiles;            // Of rows, in one key head of one batch row or of all varlen sequences.
  u32 blocks_per_tile;  // Blocks for each tile.
};

// wide/ and attention/combine.cu, with a prefix that all sequences share. The Split is of the keys behind it.
struct PrefixArguments {
  SplitArguments common;
  int keys, num_splits;
  int first_item;   // Of the prefix's parts.
  u32 first_block;  // That takes one of them.
};

// tf32/forward.cu
struct Tf32ForwardArguments {
  SplitArguments common;
  TileMap map;
  Schedule schedule;
};

// attention/prepare.cu, and the backward kernels that are not named below
struct BackwardArguments {
  Params params;
  Gradients gradients;
  TileMap map;
  Schedule schedule;
};

// dK or dV, and its parts. Those are contiguous, and each key head's follow each other.
struct SummedSide {
  const void* partials;
  void* sum;
  Strides strides;
  u32 row_chunks;
};

// attention/sum_group_splits.cu
struct SumGroupSplitsArguments {
  SummedSide k, v;
  u32 key_blocks;  // The rest take v.
  u32 num_splits, batch_heads, heads, rows;
};

// tf32/backward.cu
struct Tf32BackwardArguments {
  BackwardArguments backward;
  float* d_bias;  // Starts as zeros.
  ScoreStrides d_bias_strides;
  i64 rows_in_sum;  // So many batch rows add to each of d_bias.
};

// sm90/backward.cu
struct Sm90BackwardArguments {
  TensorMap q, k, v, d_out, bias;
  BackwardArguments backward;
  u32* counter;
};

// strips/scores.cu and strips/products.cu
struct StripArguments {
  BackwardArguments backward;
  void* weights;                                         // Scratch: P and dS.
  int first_batch_head, batch_heads, first_slot, slots;  // The tiles of keys that make up the strip.
  int reach;            // The most tiles of one head's queries that see one of them.
  int blocks_per_tile;  // Blocks of scores.cu for each of them.
};

// sm80/backward_bias.cu and fp32/backward_bias.cu
struct BiasArguments {
  BackwardArguments backward;
  void* d_bias;  // Contiguous.
  Axes shape;    // A summed axis has a few parts, or one tile for queries and keys. The host sums those.
  Axes repeats;  // How many rows, heads or tiles each one stands for.
};

// short/forward.cu
struct ShortForwardArguments {
  Params params;
  Outputs outputs;
};

// short/backward.cu and short/backward_by_keys.cu
struct ShortBackwardArguments {
  Params params;
  Gradients gradients;  // With no scratch space.
  void* d_bias;
};

// The new keys, values or queries of an append, and where they go.
struct AppendSide {
  Strides source, target, scales;
  u32 items;  // One for each token and head.
  int heads, tokens, dim;
  int scale_dtype;
  bool writes_scales;
};

struct AppendProblem {
  AppendSide k, v, q;
  TypedStrides kv_lens, block_table, cu_seqlens, cos, sin;
  int batch, pages, page_size;
  int capacity;          // Of a row.
  int positions, pairs;  // The sizes of the rotary tables. Without them, the capacity and 0.
  int step_queries;
  bool interleaved, queries_advance;
};

// cache/append.cu. The pointers begin with those of the host's Append, in its order.
struct AppendArguments {
  void *k_cache, *v_cache;
  const void *k, *v, *kv_lens, *block_table, *cu_seqlens;
  void *k_scale, *v_scale;
  const void *q, *cos, *sin;
  void* rotated_q;
  i64* lengths;  // For a step, whose kv_lens are those before the append: the new ones, then q_offset.
  i64 length;    // Stands for kv_lens where that is null.
  AppendProblem problem;
};

// attention/classify.cu
struct ClassifyArguments {
  const u8* mask;
  u8* kinds;   // Contiguous.
  void* bits;  // Likewise, or null.
  ScoreStrides strides;
  int heads, queries, keys;  // The mask's own sizes. Where it broadcasts: 1, or for keys a tile.
  int tile_queries, tile_keys;
  int aligned;     // Whether every row of a tile starts on 16 bytes.
  int lane_bytes;  // Of a word of the bits.
};

// attention/classify_scores.cu
struct ClassifyScoresArguments {
  Params params;
  u8* kinds;   // Contiguous.
  Axes shape;  // Of the kinds. Rows and heads that are all alike count as one.
  u64 tiles;
  int tile_queries, tile_keys;
  int run;  // The tiles that a warp takes.
};

}  // namespace ad
