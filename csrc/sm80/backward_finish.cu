// The epilogue of both tensor-core backward passes: scales the float32 sums of dQ, and writes them in q's
// dtype and layout. A block takes a tile of queries, 16 to a warp. It waits only for the kernel before it.
#include "attention/mma_backward.cuh"

namespace ad {

// A warp's registers hold this many columns at a time.
constexpr int kMostColumns = 256, kColumns = lesser(round_up(kHeadDim, 16), kMostColumns);
using Staging = SharedTile<16, kColumns>;
static_assert(kHeadDim <= 2 * kColumns);
static_assert(kWarps * 16 == kBlockQueries && SHARED_BYTES >= kWarps * Staging::kBytes);

template <int kFirst>
DEVICE void write_columns(const BackwardArguments& args, const Work<Along::kQueries, kBlockQueries>& work,
                          const QuerySums& sums, int warp_first) {
  const Gradients& g = args.gradients;
  constexpr int kWidth = lesser(kHeadDim - kFirst, kColumns);
  Accumulator<16, kColumns> d_q;
  d_q.clear();
  sums.load(d_q, warp_first, kFirst);
  d_q.scale(args.params.problem.scale);
  store_rows(d_q, Staging{shared_base()}[warp_index()].base,
             work.sequence.q_rows<Element>(static_cast<Element*>(g.d_q) + kFirst, g.d_q_strides, work.head,
                                           work.first + warp_first),
             work.rows() - warp_first, kWidth);
}

extern "C" __global__ void __launch_bounds__(kThreads) sm80_backward_finish(const BackwardArguments args) {
  const Params& p = args.params;
  pdl_wait();
  const Work<Along::kQueries, kBlockQueries> work(p, args.schedule, blockIdx.x);
  const int warp_first = warp_index() * 16;
  if (warp_first >= work.rows()) return;

  const QuerySums sums(args, work.sequence, work.head, work.first);
  write_columns<0>(args, work, sums, warp_first);
  if constexpr (kHeadDim > kColumns) write_columns<kColumns>(args, work, sums, warp_first);
}

}  // namespace ad
