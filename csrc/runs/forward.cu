// The forward pass for runs on mma.sync, in which neighbouring queries share the union of theirs.
//
// Tiling: a block owns kTileQueries queries, 16 of their rows to a warp, and walks over their union
// (attention/union_forward.cuh). Q stays in registers. A warp skips a tile of which its rows see nothing.
// Waits: the block syncs once for each tile, which also frees the tile before.
#include "arch/mma.cuh"
#include "attention/union_forward.cuh"

namespace ad {

using KeyTile = SharedTile<kTileKeys, round_up(kHeadDim, kPanelColumns)>;
using ValueTile = SharedTile<kTileKeys, round_up(kValueDim, kPanelColumns)>;
static_assert(kTileQueries * kGroup <= kWarps * Mma::kRows);
static_assert(SHARED_BYTES >= kStages * (KeyTile::kBytes + ValueTile::kBytes + sizeof(Visibility)));

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    runs_forward(const __grid_constant__ RunForwardArguments args) {
  const Params& p = args.params;
  const TileRows rows = {{p, args.unions.schedule, blockIdx.x}};
  if (rows.rows() == 0) return;
  const int warp = warp_index(), warp_row = warp * Mma::kRows;
  const KeyTile k{shared_base()};
  const ValueTile v{k[kStages].base};
  const auto visibility = [&](int stage) -> Visibility& {
    return shared_at<Visibility>(v[kStages].base + stage * sizeof(Visibility));
  };

  const RunUnion runs(args.unions, blockIdx.x);
  UnionGather gather(p, rows.work, runs);
  const auto request = [&](int first, int stage) {
    if (warp < kCopierWarps && first < runs.size()) {
      gather.locate(first);
      gather.describe(visibility(stage));
      gather.copy<false>(k[stage]);
      gather.copy<true>(v[stage]);
    }
    Copy::commit();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) request(stage * kTileKeys, stage);
  const auto q = load_group_queries<Mma::kRows, kDepth>(p, rows, warp_row);
  OnlineSoftmax<Scores> softmax(p.problem);
  Output output;
  output.clear();

  for (int first = 0, stage = 0, free = kStages - 1; first < runs.size(); first += kTileKeys) {
    Copy::wait<kStages - 2>();
    __syncthreads();
    request(first + (kStages - 1) * kTileKeys, free);
    if (const SeenKeys seen(visibility(stage), warp_row); warp_row < rows.rows() && seen.any()) {
      Scores scores = multiply<Mma::kRows, kTileKeys, kDepth>(q, right_transposed(k[stage]));
      seen.apply(p, scores);
      softmax.update(scores, [&](const auto& factor) { output.scale_rows(factor); });
      multiply_add<kTileKeys>(output, Weights(scores), right(v[stage]));
    }
    free = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  store_output(args, rows, warp_row, softmax, output);
}

}  // namespace ad
