// The backward pass for lists of keys (kv_indices).
//
// Each query has its own keys, so dK and dV go out through atomic adds, whose rate bounds the pass. It pays
// to sum over many heads and queries before each add, and more than a block can hold dQ for. So a block takes
// a few neighbouring queries in three steps. It computes their dQ, and leaves P and dS in its own workspace.
// It finds the union of their lists. Then it computes dK and dV for that union.
//
// With kOrdered, the last step stores its rows, and add_rows.cu adds them in a fixed order.
// Waits: the block syncs between the steps. Each step's header has the rest.
#include "lists/key_gradients.cuh"
#include "lists/union.cuh"
#if WGMMA_FOR_DQ
#include "lists/query_wgmma.cuh"
#else
#include "lists/query_mma.cuh"
#endif

namespace ad {

DEVICE void write_query_gradients(const Item& item) {
  constexpr u32 kTilesOfQuery = kItemHeads / kRows;
#pragma unroll 1
  for (u32 tile = kSquads == 1 ? 0 : warp_index() / kSquadWarps; tile < item.queries * kTilesOfQuery;
       tile += kSquads)
    write_query_gradient(item, tile / kTilesOfQuery, tile % kTilesOfQuery * kRows);
  __syncthreads();
}

// The first item is the block's own, and later ones come from a counter that starts at 0.
DEVICE u32 draw_item(const ListArguments& args) {
  u32& drawn = shared_at<u32>(shared_base());
  if (threadIdx.x == 0) drawn = gridDim.x + atomicAdd(args.counter, 1u);
  __syncthreads();
  const u32 item = __shfl_sync(kAllLanes, drawn, 0);
  __syncthreads();
  return item;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) lists_backward(const ListArguments args) {
  for (u32 index = blockIdx.x; index < args.items; index = draw_item(args)) {
    const Item item(args, args.first_item + index);
    if (item.queries <= 0) continue;
    write_query_gradients(item);
    add_key_gradients(item, ListUnion(item).build());
  }
}

}  // namespace ad
