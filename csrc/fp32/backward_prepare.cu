// Before the backward pass: gathers each query's terms.
#include "fp32/backward.cuh"

namespace ad {

constexpr int kRowLanes = kThreads / kBlockQueries;

extern "C" __global__ void __launch_bounds__(kThreads) fp32_backward_prepare(const BackwardArguments args) {
  const Params& p = args.params;
  const Gradients& g = args.gradients;
  const Work<Along::kQueries, kBlockQueries> work(p, args.schedule, blockIdx.x);
  const Sequence& sequence = work.sequence;
  const int row = threadIdx.x / kRowLanes, query = work.first + row;
  const bool real = row < work.rows();

  float delta = 0;
  if (real) {
    const auto out = OutputSource(g.out, g.out_strides, sequence, work.head)[query];
    const auto d_out = OutputSource(g.d_out, g.d_out_strides, sequence, work.head)[query];
#pragma unroll 4
    for (int column = threadIdx.x % kRowLanes * 4; column < kValueDim; column += kRowLanes * 4) {
      const auto a = out.load<4>(column), b = d_out.load<4>(column);
#pragma unroll
      for (int i = 0; i < 4; ++i) delta = fmaf(a[i], b[i], delta);
    }
  }
#pragma unroll
  for (int distance = 1; distance < kRowLanes; distance *= 2) delta += __shfl_xor_sync(kAllLanes, delta, distance);
  if (threadIdx.x % kRowLanes) return;

  float reference = 0, log2_sum = infinity(), d_sink = 0;
  if (real) {
    const i64 index = p.problem.lse.offset(sequence.batch, work.head, sequence.q_first + query);
    reference = g.statistics[index];
    log2_sum = g.statistics[index + p.problem.queries];
    if (g.d_lse) delta -= g.d_lse[index];
    const float sink = load_sink(p, work.head);
    if (sink != -infinity()) d_sink = -expf(sink - g.lse[index]) * delta;
  }
  RowTerms& terms = g.row_terms[work.stream * g.query_tiles + work.slot];
  terms.reference[row] = reference;
  terms.log2_sum[row] = log2_sum;
  terms.delta[row] = delta;
  terms.d_sink[row] = d_sink;
}

}  // namespace ad
