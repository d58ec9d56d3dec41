// Joins the parts that a split-KV kernel left, where they are too many for one of its blocks. A block takes
// one row of one head of the output.
#include "split/partial_row.cuh"

namespace ad {

// Threads lie side by side over a row's columns. Several such crews share the parts.
constexpr int kCrewSize = PartialRow::kInRow, kCrews = THREADS / kCrewSize;
constexpr int kLoadsInFlight = 8;
static_assert(kCrews >= 1 && SHARED_BYTES >= THREADS * sizeof(PartialRow));

DEVICE int sequence_of_token(const Params& p, int token) {
  const Problem& s = p.problem;
  int low = -1, high = s.batch;
  while (low < high) {
    const int middle = low + (high - low + 1) / 2;
    if (boundary(p.in.cu_seqlens_q, s.cu_seqlens_q, middle, s.batch, s.q_rows) <= token) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(THREADS) split_merge(const SplitArguments args) {
  const Params& p = args.params;
  const Problem& s = p.problem;
  const Split& split = args.split;
  const int head = blockIdx.x % s.heads, token = blockIdx.x / s.heads % s.q_rows;
  int index = blockIdx.x / s.heads / s.q_rows, query = token;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (p.in.cu_seqlens_q) {
    index = sequence_of_token(p, token);
    query -= boundary(p.in.cu_seqlens_q, s.cu_seqlens_q, index, s.batch, s.q_rows);
  }
  // A token outside every sequence, or past max_seqlen_q, has no parts, and gets zeros.
  Span items = {0, 0};
  if (index >= 0 && index < s.batch && query >= 0 && query < split.rows / s.group) {
    items = split.balanced ? split.items()[index] : split.even_items(index);
  }
  if (items.size() == 1) return;

  const int crew = threadIdx.x / kCrewSize, column = threadIdx.x % kCrewSize * PartialRow::kColumns;
  PartialRow row;
  if (crew < kCrews) {
    row.gather<kLoadsInFlight>(args, {items.begin + crew, items.end}, kCrews, u32(head) / s.group,
                               query * s.group + u32(head) % s.group, column);
  }

  const auto shared_row = [](int thread) -> PartialRow& {
    return shared_at<PartialRow>(shared_base() + thread * sizeof(PartialRow));
  };
  shared_row(threadIdx.x) = row;
  __syncthreads();
  if (crew > 0) return;
#pragma unroll 4
  for (int other = 1; other < lesser(kCrews, items.size()); ++other) {
    row.absorb<1>(&shared_row(threadIdx.x + other * kCrewSize), exponent_scale(s));
  }
  row.finish(args, clamp(index, 0, s.batch - 1), head, token, column);
}

}  // namespace ad
