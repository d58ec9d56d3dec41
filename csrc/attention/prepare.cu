// The backward pass's preprocessing: computes delta = rowsum(O * dO) and the other RowTerms, and zeros dQ's
// accumulator and any semaphores. A block takes a tile of queries, eight lanes to a row, and never syncs. It
// does not use PDL, or its blocks would crowd onto the few SMs that a persistent kernel leaves first.
#include "arch/lanes.cuh"
#include "attention/backward.cuh"
#include "attention/saved.cuh"
#include "attention/score_mod.cuh"

namespace ad {

constexpr int kChunkElements = sizeof(Chunk) / sizeof(Element);
constexpr int kRowLanes = 8;  // Together they read 128 contiguous bytes of a row.

// This lane's share of a row's delta.
DEVICE float row_product(const Element* out, const Element* d_out, const SavedRows& saved, int row,
                         bool valid) {
  using Piece = Vector<Element, kChunkElements>;
  float sum = 0;
#pragma unroll
  for (int step = 0; step < kValueDim / kChunkElements; step += kRowLanes) {
    const int chunk = step + threadIdx.x % kRowLanes;
    const bool real = valid && chunk < kValueDim / kChunkElements;
    const Piece x = real ? reinterpret_cast<const Piece*>(out)[chunk] : Piece{};
    const Piece y = real ? reinterpret_cast<const Piece*>(d_out)[chunk] : Piece{};
    const Nibbles residuals = real ? saved.load_residuals(row, chunk) : Nibbles{};
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) {
      const float rounded = to_float(x.at[i]);
      sum = fmaf(sizeof(Element) == 2 ? residuals.unrounded(rounded, i) : rounded, to_float(y.at[i]), sum);
    }
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) attention_prepare(const BackwardArguments args) {
  const Params& p = args.params;
  const Gradients& g = args.gradients;
  const Work<Along::kQueries, kBlockQueries> work(p, args.schedule, blockIdx.x);
  const Sequence& sequence = work.sequence;
  if (ORDERED_DQ && threadIdx.x == 0) {
    *semaphore(g, work.batch_head * g.query_tiles + work.slot) = 0;
    if (blockIdx.x == 0) *ticket_counter(g) = 0;
  }
  if (blockIdx.x == 0 && threadIdx.x < RowTerms::kPlanes * kBlockQueries)
    g.row_terms[threadIdx.x] = threadIdx.x / kBlockQueries == RowTerms::kLog2Sum ? infinity() : 0;
  if (work.rows() <= 0) return;

  const SavedRows saved(g.saved, p.problem, sequence.batch, work.head);
  const i64 first_index = query_index(p, sequence, work.head, work.first);
  const int first_row = sequence.q_first + work.first;
  const auto out = sequence.q_rows<const Element>(g.out, g.out_strides, work.head, work.first);
  const auto d_out = sequence.q_rows<const Element>(g.d_out, g.d_out_strides, work.head, work.first);

  // All loads come before the first store, so that they are in flight together.
  constexpr int kRowsAtOnce = kThreads / kRowLanes, kPasses = kBlockQueries / kRowsAtOnce;
  static_assert(kBlockQueries % kRowsAtOnce == 0 && kPasses <= kRowLanes);
  const int pass_of_lane = threadIdx.x % kRowLanes;
  float delta = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = pass * kRowsAtOnce + threadIdx.x / kRowLanes;
    const float sum = RowLanes<kRowLanes - 1>::row_sum(
        row_product(out[row], d_out[row], saved, first_row + row, row < work.rows()));
    if (pass == pass_of_lane) delta = sum;
  }

  if (pass_of_lane < kPasses) {
    const int row = pass_of_lane * kRowsAtOnce + threadIdx.x / kRowLanes;
    float row_max = 0, log2_sum = infinity();
    if (row < work.rows()) {
      const i64 index = first_index + row;
      row_max = saved.row_max(first_row + row);
      log2_sum = saved.log2_sum(first_row + row);
      if (g.d_lse) delta -= g.d_lse[index];
      if (g.d_sinks) {
        const float sink = load_sink(p, work.head);
        g.d_sinks[index] = sink == -infinity() ? 0 : -expf(sink - g.lse[index]) * delta;
      }
    }
    if (const StoredTerms terms(g, p, sequence, work.head, work.first); row < terms.rows) {
      *terms.at(RowTerms::kRowMax, row) = row_max;
      *terms.at(RowTerms::kLog2Sum, row) = log2_sum;
      *terms.at(RowTerms::kDelta, row) = delta;
    }
  }

  const int rows = lesser(work.rows(), kBlockQueries);
  if constexpr (kSame<Element, float> && DQ_SUM_COLUMNS > 0) {  // dQ is its own accumulator.
    constexpr int kRowChunks = kHeadDim / kChunkElements;
    const auto d_q = sequence.q_rows<Element>(g.d_q, g.d_q_strides, work.head, work.first);
    for (int i = threadIdx.x; i < rows * kRowChunks; i += kThreads)
      reinterpret_cast<Chunk*>(d_q[i / kRowChunks])[i % kRowChunks] = Chunk{};
  } else if constexpr (DQ_SUM_COLUMNS > 0) {
    constexpr int kRowChunks = DQ_SUM_COLUMNS * sizeof(float) / sizeof(Chunk);
    Chunk* sums = reinterpret_cast<Chunk*>(g.d_q_sums) + first_index * kRowChunks;
    for (int i = threadIdx.x; i < rows * kRowChunks; i += kThreads) sums[i] = Chunk{};
  }
}

}  // namespace ad
