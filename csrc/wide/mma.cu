// The forward pass on mma.sync for heads too wide for one warp, such as a latent (MLA) cache's. It also
// serves lists of keys, shared prefixes and `batch_invariant`, at any head dim.
//
// Tiling: a block takes kRows rows of a GQA group through one ring of key tiles. Every 16 rows have a team of
// kSlices warps, which split the head dim. A warp keeps its slice of Q and of the output in registers, so
// shared memory holds little but keys. The team adds up its partial scores there, each warp in the same
// order, and so all take the same softmax.
// Waits: all threads copy. For each tile the block syncs once, which also frees the tile before, and each
// team once.
#include "wide/rows.cuh"
#include "wide/work.cuh"

namespace ad {

constexpr int kSlices = kWarps * Mma::kRows / kRows;
// ldmatrix takes 32 bytes of a row at a time.
constexpr int kDepthStep = kSlices * 2 * kChunkBytes / sizeof(KvElement);
constexpr int kDepth = round_up(kHeadDim, kDepthStep), kValueDepth = round_up(kValueDim, kDepthStep);
constexpr int kSliceDepth = kDepth / kSlices, kSliceColumns = kValueDepth / kSlices;

using KeyTile = SharedTile<kTileKeys, round_up(kDepth, kLineValues), KvElement>;
using ValueTile =
    Either<kLatent, KeyTile, SharedTile<kTileKeys, round_up(kValueDepth, kLineValues), KvElement>>;
using Stage = RingStage<KeyTile, ValueTile>;
using Output = Accumulator<Mma::kRows, kSliceColumns>;

// A warp's scores, in the order in which its lanes hold them.
struct PartialScores {
  static constexpr int kBlocks = kTileKeys / Mma::kColumns;
  using Block = Vector<float, 4>;
  Block block[kBlocks][kWarpSize];

  static DEVICE PartialScores& of(int warp) {
    return shared_at<PartialScores>(shared_base() + Stage::kRingBytes + warp * sizeof(PartialScores));
  }
};
static_assert(SHARED_BYTES >= Stage::kRingBytes + (kSlices > 1 ? kWarps * sizeof(PartialScores) : 0));

// A tile from one of its columns on.
template <class Tile>
struct TileSlice {
  Tile tile;
  int first_chunk;

  DEVICE TileSlice(const Tile& whole, int first_column)
      : tile(whole), first_chunk(first_column * sizeof(KvElement) / kChunkBytes) {}

  DEVICE u32 address(int row, int chunk, int row_step, int chunk_step) const {
    return tile.address(row, first_chunk + chunk, row_step, chunk_step);
  }
};

// With one team, its barrier's number is a constant, and the block holds no others.
DEVICE int team_of(int warp) { return kSlices == kWarps ? 0 : warp / kSlices; }

DEVICE void sum_over_team(Scores& scores, int warp) {
  if constexpr (kSlices == 1) return;
  const int team = team_of(warp), lane = lane_index();
#pragma unroll
  for (int n = 0; n < PartialScores::kBlocks; ++n) {
    const float (&x)[4] = scores.block[0][n];
    PartialScores::of(warp).block[n][lane] = {{x[0], x[1], x[2], x[3]}};
  }
  sync_named(1 + team, kSlices * kWarpSize);
  // Two parts have the same sum in either order, so a warp then keeps its own.
  constexpr bool kKeepsOwn = kSlices == 2;
#pragma unroll
  for (int i = kKeepsOwn; i < kSlices; ++i) {
#pragma unroll
    for (int n = 0; n < PartialScores::kBlocks; ++n) {
      const auto part = PartialScores::of(kKeepsOwn ? warp ^ 1 : team * kSlices + i).block[n][lane];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        scores.block[0][n][j] = i == 0 ? part.at[j] : scores.block[0][n][j] + part.at[j];
    }
  }
}

// The stretches so far, where one block has all of them.
struct FoldedOutput {
  LaneEnds ends = {};
  Output sums = {};

  DEVICE void add(const LaneEnds& of_part, const Output& part, const Problem& s) {
#pragma unroll
    for (int r = 0; r < Output::kLaneRows; ++r) {
      const RowEnd end = of_part.at[r].exact();
      const Fold fold(ends.at[r].softmax, end.softmax, exponent_scale(s));
#pragma unroll
      for (int c = 0; c < Output::kLaneColumns; ++c)
        sums.at(r, c) = fold(sums.at(r, c), part.at(r, c) * end.unit);
    }
  }
};
static_assert(!kInvariant || kStretchKeys % kTileKeys == 0);

DEVICE void attend(const Item& item) {
  const int warp = warp_index(), first_row = team_of(warp) * Mma::kRows, slice = warp % kSlices;
  RingFiller<Stage, kThreads> filler(item);
  Stage stage = {shared_base()};
  filler.request(stage);
  const auto q = load_group_queries<Mma::kRows, kSliceDepth, kDepth>(item.args.params, item, first_row,
                                                                     slice * kSliceDepth);
#pragma unroll 1
  for (int ahead = 1; ahead < kStages - 1; ++ahead) filler.request({stage.ring, ahead});

  RowWeights weights(item, first_row);
  Output output;
  output.clear();
  const bool folds = kInvariant && item.is_whole;
  FoldedOutput folded;

  for (int first = item.start(); first < item.walk.end; first += kTileKeys, stage = stage.next()) {
    Copy::wait<kStages - 2>();
    __syncthreads();
    filler.request(stage.previous());
    if (first_row >= item.rows()) continue;
    const TileSlice k(stage.k(), slice * kSliceDepth);
    const TileSlice v(stage.v(), slice * kSliceColumns);

    Scores scores;
    scores.clear();
    if constexpr (kQuantized) {
      multiply_add_keys(scores, q, k);
    } else {
      multiply_add<kSliceDepth>(scores, q, right_transposed(k));
    }
    sum_over_team(scores, warp);
    float scales[Scores::kLaneColumns];
    if constexpr (kQuantized) {
      load_by_column(scales, stage.k_scales());
      Scores::each([&](int r, int c) { scores.at(r, c) *= scales[c]; });
    }
    weights.update(scores, first, stage.keys(), [&](const auto& factor) { output.scale_rows(factor); });
    if constexpr (kQuantized) {
      load_by_column(scales, stage.v_scales());
      weights.scale(scores, scales, output);
      multiply_add_values(output, Fragments(scores), v);
    } else {
      multiply_add<kTileKeys>(output, Fragments(scores), right(v));
    }

    const int next = first + kTileKeys;
    if (folds && (next >= item.walk.end || u32(next - item.origin) % kStretchKeys == 0)) {
      folded.add(weights.finish(), output, item.args.params.problem);
      output.clear();
    }
  }
  LaneEnds ends = weights.finish();
  if (folds) {
    ends = folded.ends;
    output = folded.sums;
  }
  store_output(item, ends, output, first_row, slice * kSliceColumns);
  __syncthreads();  // The next item reuses the ring.
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM) wide_mma(const WideArguments args) {
  pdl_wait();
  for_each_item(args, [](const Item& item) { attend(item); });
}

}  // namespace ad
