// Before the backward pass: computes delta = sum(O * dO) and the other RowTerms, and zeros DQ_SUM_COLUMNS
// sums of dQ for each query, and any counters of turns. A block takes a tile of queries, eight lanes to a
// row. Warps never sync. It does not start early, or its blocks would crowd onto the few multiprocessors that
// a persistent kernel leaves first.
#include "arch/lanes.cuh"
#include "attention/backward.cuh"
#include "attention/score_mod.cuh"

namespace ad {

constexpr int kChunkElements = sizeof(Chunk) / sizeof(Element);
constexpr int kRowLanes = 8;  // Together they read 128 contiguous bytes of a row.

DEVICE float row_product(const Element* a, const Element* b, bool valid) {
  using Piece = Vector<Element, kChunkElements>;
  float sum = 0;
#pragma unroll
  for (int step = 0; step < kValueDim / kChunkElements; step += kRowLanes) {
    const int chunk = step + threadIdx.x % kRowLanes;
    const bool real = valid && chunk < kValueDim / kChunkElements;
    const Piece x = real ? reinterpret_cast<const Piece*>(a)[chunk] : Piece{};
    const Piece y = real ? reinterpret_cast<const Piece*>(b)[chunk] : Piece{};
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) sum = fmaf(to_float(x.at[i]), to_float(y.at[i]), sum);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) attention_prepare(const BackwardArguments args) {
  const Params& p = args.params;
  const Gradients& g = args.gradients;
  const Work<Along::kQueries, kBlockQueries> work(p, args.schedule, blockIdx.x);
  const Sequence& sequence = work.sequence;
  const i64 tile = work.stream * g.query_tiles + work.slot;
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
    const float sum = RowLanes<kRowLanes - 1>::row_sum(row_product(out[row], d_out[row], row < work.rows()));
    if (pass == pass_of_lane) delta = sum;
  }

  if (pass_of_lane < kPasses) {
    const int row = pass_of_lane * kRowsAtOnce + threadIdx.x / kRowLanes;
    float reference = 0, log2_sum = infinity(), d_sink = 0;
    if (row < work.rows()) {
      const i64 index = offset_of(p.problem.lse, sequence.batch, work.head, first_row + row);
      reference = g.statistics[index];
      log2_sum = g.statistics[index + p.problem.total_queries];
      if (g.d_lse) delta -= g.d_lse[index];
      const float sink = load_sink(p, work.head);
      if (sink != -infinity()) d_sink = -expf(sink - g.lse[index]) * delta;
    }
    RowTerms& terms = row_terms(g)[tile];
    terms.reference[row] = reference;
    terms.log2_sum[row] = log2_sum;
    terms.delta[row] = delta;
    terms.d_sink[row] = d_sink;
  }

  if (ORDERED_DQ && threadIdx.x == 0) {
    *semaphore(g, tile) = 0;
    if (blockIdx.x == 0) *ticket_counter(g) = 0;
  }
  if constexpr (kSame<Element, float> && DQ_SUM_COLUMNS > 0) {  // Then dQ holds its own sums.
    constexpr int kRowChunks = kHeadDim / kChunkElements;
    const auto d_q = sequence.q_rows<Element>(g.d_q, g.d_q_strides, work.head, work.first);
    for (int i = threadIdx.x; i < clamp(work.rows(), 0, kBlockQueries) * kRowChunks; i += kThreads)
      reinterpret_cast<Chunk*>(d_q[i / kRowChunks])[i % kRowChunks] = Chunk{};
  } else if (g.d_q_sums && work.rows() > 0) {
    constexpr int kChunks = kBlockQueries * DQ_SUM_COLUMNS * sizeof(float) / sizeof(Chunk);
    Chunk* sums = reinterpret_cast<Chunk*>(g.d_q_sums) + tile * kChunks;
    for (int i = threadIdx.x; i < kChunks; i += kThreads) sums[i] = Chunk{};
  }
}

}  // namespace ad
