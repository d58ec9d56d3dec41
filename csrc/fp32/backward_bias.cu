// The gradient of the bias. A block owns one tile of it and sums, in registers, over every tile of scores to
// which that one is broadcast. So there are no atomic adds, and nothing the size of the scores is stored.
#include "fp32/backward.cuh"

namespace ad {

using BiasGradient = TypeOf<BIAS_GRADIENT_DTYPE>;
using Step = ScoreGradient<false>;
using Scores = Step::Scores;

struct Axes {
  int batch, head, query, key;
};

struct Arguments {
  BackwardArguments backward;
  BiasGradient* d_bias;  // Contiguous.
  // An axis that is summed has size 1, or one tile for queries and keys; the host sums within that tile.
  Axes shape;
  Axes repeats;  // How many rows, heads or tiles each one stands for.
};

extern "C" __global__ void __launch_bounds__(kThreads) fp32_backward_bias(const Arguments args) {
  const Axes &shape = args.shape, &repeats = args.repeats;
  const u32 key_tiles = ceil_div(shape.key, kBlockKeys), query_tiles = ceil_div(shape.query, kBlockQueries);
  const u32 plane = blockIdx.x / key_tiles / query_tiles;
  const Axes own = {int(plane / shape.head), int(plane % shape.head), int(blockIdx.x / key_tiles % query_tiles),
                    int(blockIdx.x % key_tiles)};
  Scores sum;
  for (int batch = own.batch; batch < own.batch + repeats.batch; ++batch) {
    const Sequence sequence(args.backward.params, batch);
    for (int head = own.head; head < own.head + repeats.head; ++head) {
      for (int query = own.query; query < own.query + repeats.query; ++query) {
        const Span seen = sequence.keys_of({query * kBlockQueries, (query + 1) * kBlockQueries}).tiles<kBlockKeys>();
        const Span wanted = {greater(seen.begin, own.key), lesser(seen.end, own.key + repeats.key)};
        const TileWalk walk = TileWalk::over_keys(args.backward.map, batch, head, query, wanted);
        for (int key = walk.first(); walk.has(key); key = walk.after(key)) {
          const Step step(args.backward, sequence, head, query, key * kBlockKeys, walk.is_mixed(key), false);
          Scores::each([&](int r, int c) { sum.at[r][c] += step.gradient.at[r][c]; });
        }
      }
    }
  }

  const int query = own.query * kBlockQueries + threadIdx.x / kWarpSize * Scores::kRows + lane_row();
  const int key = own.key * kBlockKeys + lane_column();
  BiasGradient* first = args.d_bias + (i64(plane) * shape.query + query) * shape.key + key;
  Scores::each([&](int r, int c) {
    if (query + row_step(r) < shape.query && key + column_step(c) < shape.key) {
      first[i64(row_step(r)) * shape.key + column_step(c)] = from_float<BiasGradient>(sum.at[r][c]);
    }
  });
}

}  // namespace ad
