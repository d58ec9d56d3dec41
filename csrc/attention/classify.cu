// Classifies each tile of a boolean mask as empty, mixed or full. Kernels skip the empty tiles, and read the
// mask only in the mixed ones. For forward passes on tensor cores, those are also packed into MaskBits.
//
// A block takes one tile, and a thread turns runs of 16 keys into bits. The block syncs only to vote.
#include "arch/ptx.cuh"
#include "attention/score_tensor.cuh"

namespace ad {

constexpr int kRunKeys = sizeof(Chunk), kRunsAtOnce = 4;
// Shared memory holds a row of bits for each query.
using RowBits = Vector<u32, 4>;

// A bit for each byte that is not zero.
DEVICE u32 bits_of(const Chunk& bytes) {
  constexpr u32 kLowSeven = 0x7f7f7f7fu, kGatherTops = 0x00204081u;
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 tops = (((bytes.word[i] & kLowSeven) + kLowSeven) | bytes.word[i]) & ~kLowSeven;
    bits |= tops * kGatherTops >> 28 << 4 * i;
  }
  return bits;
}

// Rows of odd lengths start anywhere. So this reads the aligned chunks that hold any of the `count` keys.
DEVICE u32 read_adjacent(const u8* first, int count) {
  const int skipped = reinterpret_cast<u64>(first) % sizeof(Chunk);
  const Chunk* chunks = reinterpret_cast<const Chunk*>(first - skipped);
  const Chunk low = chunks[0], high = chunks[skipped + count > kRunKeys];
  return (bits_of(low) | bits_of(high) << kRunKeys) >> skipped;
}

DEVICE u32 read_strided(const u8* first, int count, i64 stride) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < kRunKeys; ++i) bits |= u32(first[lesser(i, count - 1) * stride] != 0) << i;
  return bits;
}

// Calls visit(query, run, count, bits) for this thread's runs. Past the tile's end it repeats an earlier run,
// so that no branch separates the loads.
template <class Read, class Visit>
DEVICE void each_run(const u8* tile, const ScoreStrides& s, int queries, int keys, Read read, Visit visit) {
  const u32 runs = ceil_div(keys, kRunKeys), total = queries * runs;
  for (u32 first = threadIdx.x; first < total; first += kRunsAtOnce * THREADS) {
    int query[kRunsAtOnce], run[kRunsAtOnce], count[kRunsAtOnce];
    u32 bits[kRunsAtOnce];
#pragma unroll
    for (int i = 0; i < kRunsAtOnce; ++i) {
      const u32 index = first + i * THREADS < total ? first + i * THREADS : first;
      query[i] = index / runs;
      run[i] = index % runs;
      count[i] = lesser(keys - run[i] * kRunKeys, kRunKeys);
      bits[i] = read(tile + query[i] * s.query + run[i] * kRunKeys * s.key, count[i]);
    }
#pragma unroll
    for (int i = 0; i < kRunsAtOnce; ++i) visit(query[i], run[i], count[i], bits[i]);
  }
}

DEVICE u32 row_address(int query) { return shared_base() + query * sizeof(RowBits); }

// The bits of the keys that one lane of a quad holds: two adjacent ones of every eight.
DEVICE u32 keys_of_lane(int query, int lane) {
  constexpr u32 kPairs = 0x03030303u, kGatherPairs = 0x01041040u;
  const RowBits row = shared_at<RowBits>(row_address(query));
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) bits |= (row.at[i] >> 2 * lane & kPairs) * kGatherPairs >> 24 << 8 * i;
  return bits;
}

// Queries past the mask's end repeat its last. Keys past it get any bits, since the bounds hide them.
DEVICE void pack_bits(const ClassifyArguments& args, int queries) {
  const int lanes = 4 * args.tile_queries;
  for (int i = threadIdx.x; i < lanes; i += THREADS) {
    const u32 bits = keys_of_lane(lesser(i / 4, queries - 1), i % 4);
    const i64 index = i64(blockIdx.x) * lanes + i;
    if (args.lane_bytes == 1) static_cast<u8*>(args.bits)[index] = bits;
    if (args.lane_bytes == 2) static_cast<u16*>(args.bits)[index] = bits;
    if (args.lane_bytes == 4) static_cast<u32*>(args.bits)[index] = bits;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_classify(const ClassifyArguments args) {
  const u32 key_tiles = ceil_div(args.keys, args.tile_keys),
            query_tiles = ceil_div(args.queries, args.tile_queries);
  const int first_key = blockIdx.x % key_tiles * args.tile_keys;
  const int first_query = blockIdx.x / key_tiles % query_tiles * args.tile_queries;
  const u32 plane = blockIdx.x / key_tiles / query_tiles;
  const ScoreStrides& s = args.strides;
  const u8* tile = args.mask + plane / args.heads * s.batch + plane % args.heads * s.head +
                   first_query * s.query + first_key * s.key;
  const int queries = lesser(args.tile_queries, args.queries - first_query);
  const int keys = lesser(args.tile_keys, args.keys - first_key);
  const u8* tile_end = tile + (queries - 1) * s.query + keys;
  const Axes shape = {int(gridDim.x / key_tiles / query_tiles / args.heads), args.heads, args.queries,
                      args.keys};
  const bool by_chunks = s.key == 1 && tile_end <= end_of_chunks(args.mask, s, shape);
  pdl_wait();
  pdl_launch_dependents();

  u32 visible = 0, hidden = 0;
  const auto record = [&](int query, int run, int count, u32 bits) {
    const u32 real = (1u << count) - 1;
    visible |= bits & real;
    hidden |= ~bits & real;
    if (args.bits) shared_at<u16>(row_address(query) + run * sizeof(u16)) = bits;
  };
  const auto scan = [&](auto read) { each_run(tile, s, queries, keys, read, record); };
  if (by_chunks && args.aligned) {
    scan([](const u8* run, int) { return bits_of(*reinterpret_cast<const Chunk*>(run)); });
  } else if (by_chunks) {
    scan([](const u8* run, int count) { return read_adjacent(run, count); });
  } else {
    scan([&](const u8* run, int count) { return read_strided(run, count, s.key); });
  }

  const bool some_visible = __syncthreads_or(visible), some_hidden = __syncthreads_or(hidden);
  if (threadIdx.x == 0)
    args.kinds[blockIdx.x] = !some_visible ? kEmptyTile : some_hidden ? kMixedTile : kFullTile;
  if (args.bits && some_visible && some_hidden) pack_bits(args, queries);
}

}  // namespace ad
