// Before a forward pass over an int8 cache: splits each query into two planes. Each warp takes one alone.
#include "fp32/planes.cuh"
#include "fp32/sources.cuh"

namespace ad {

extern "C" __global__ void __launch_bounds__(THREADS) fp32_quantize_queries(const QuantizeArguments args) {
  const Problem& s = args.params.problem;
  const i64 index = i64(blockIdx.x) * kWarps + warp_index();
  if (index >= s.total_queries) return;
  const i64 batch_head = index / s.q_rows;
  const i64 offset = offset_of(s.q, batch_head / s.heads, batch_head % s.heads, index % s.q_rows);
  const QueryRows::Row row = {static_cast<const Element*>(args.params.in.q) + offset};

  constexpr int kAtOnce = 4 * kWarpSize, kPieces = ceil_div(kHeadDim, kAtOnce);
  float values[kPieces][4];
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const auto piece = row.load<kAtOnce>(i * kAtOnce + 4 * lane_index());
#pragma unroll
    for (int j = 0; j < 4; ++j) largest = greater(largest, magnitude_bits(values[i][j] = piece[j]));
  }

  const PlaneSplitter<kWarpSize> splitter(largest);
  QueryPlanes& planes = static_cast<QueryPlanes*>(args.planes)[index];
  if (lane_index() == 0) planes.unit = splitter.unit;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int word = i * kWarpSize + lane_index();
    if (word < kHeadDim / 4) {
      const PlaneWords words = splitter.split(values[i]);
      planes.high[word] = words.high;
      planes.low[word] = words.low;
    }
  }
}

}  // namespace ad
