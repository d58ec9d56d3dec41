// Writes the union of the runs that each tile of queries lists (attention/run_union.cuh), in rising order.
//
// A block takes a tile. It sets each query's bit in a table of kWindow runs, and then packs the table's used
// words. A sequence with more runs than that takes several rounds.
#include "attention/run_union.cuh"
#include "runs/entries.cuh"

namespace ad {

constexpr int kWindow = WINDOW;

struct Table {
  u32 queries[kWindow];
  int used[kWarps];  // In each warp's part of the table.
};
static_assert(SHARED_BYTES >= sizeof(Table) && kWindow % kThreads == 0);

// Appends the used words of the table, which starts at run `first`. Returns how many there are.
DEVICE int pack_table(Table& table, int part_size, int first, UnitedRun* runs) {
  const int warp = warp_index(), own = warp * part_size + lane_index();
  int used = 0;
  for (int step = 0; step < part_size; step += kWarpSize)
    used += __popc(__ballot_sync(kAllLanes, table.queries[own + step] != 0));
  if (lane_index() == 0) table.used[warp] = used;
  __syncthreads();

  int total = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other < warp) runs += table.used[other];
    total += table.used[other];
  }
  for (int step = 0; step < part_size; step += kWarpSize) {
    const u32 queries = table.queries[own + step], lanes = __ballot_sync(kAllLanes, queries != 0);
    if (queries) runs[__popc(lanes & bits_of({0, lane_index()}))] = {first + own + step, queries};
    runs += __popc(lanes);
  }
  __syncthreads();
  return total;
}

extern "C" __global__ void __launch_bounds__(kThreads) runs_unite(const UniteArguments args) {
  const Unions& unions = args.unions;
  const QueryTileWork work(args.params, unions.schedule, blockIdx.x);
  const int queries = lesser(work.rows(), kTileQueries), length = args.lists.length;
  const Span seen = queries > 0 ? work.sequence.keys_of(work.span()).tiles<kIndexBlock>() : Span{0, 0};
  Table& table = shared_at<Table>(shared_base());

  int count = 0;
  for (int first = seen.begin; first < seen.end; first += kWindow) {
    const int size = lesser(seen.end - first, kWindow), padded = round_up(size, kThreads);
    for (int i = threadIdx.x; i < padded; i += kThreads) table.queries[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (u32 i = threadIdx.x; i < queries * length; i += kThreads) {
      const u32 query = i / length;
      const i64 run = listed_run(args.lists, work.sequence, work.head, work.first + query, i % length);
      if (run >= first && run < first + size) atomicOr(&table.queries[run - first], 1u << query);
    }
    __syncthreads();
    count +=
        pack_table(table, padded / kWarps, first, unions.runs + u64(blockIdx.x) * unions.capacity + count);
  }
  if (threadIdx.x == 0) unions.counts[blockIdx.x] = count;
}

}  // namespace ad
