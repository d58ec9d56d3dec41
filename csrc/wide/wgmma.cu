// The forward pass of mma.cu on Hopper's wgmma, for groups with enough rows to be bound by arithmetic.
//
// Tiling: a block takes 64 rows of a GQA group, and each of its two warpgroups holds half of their output's
// columns. The scorer computes S = Q K^T and the online softmax, and hands the weights to the copier, thread
// to thread. Meanwhile the copier requests the next keys. Then both add P V to their halves.
// Waits: the scorer waits until a tile has landed, and the copier for the weights, and then until both are
// done with the tile. So the scorer's next product follows the copier's with no gap.
#include "arch/wgmma.cuh"
#include "wide/rows.cuh"
#include "wide/work.cuh"

namespace ad {

static_assert(kRows == kWarpgroupRows && kThreads == 2 * kWarpgroupThreads && !kQuantized && !kInvariant);
constexpr int kDepth = round_up(kHeadDim, Mma::kDepth);
constexpr int kHalfColumns = round_up(kValueDim, 2 * kPanelColumns) / 2;

using QueryTile = PanelTile<kRows, round_up(kHeadDim, kPanelColumns)>;
using KeyTile = PanelTile<kTileKeys, greater(QueryTile::kWidth, kLatent ? 2 * kHalfColumns : 0)>;
using ValueTile = Either<kLatent, KeyTile, PanelTile<kTileKeys, 2 * kHalfColumns>>;
using Stage = RingStage<KeyTile, ValueTile>;
using Weights = Fragments<Mma::kRows, kTileKeys>;
using Factors = Vector<float, Scores::kLaneRows>;
using Output = GroupAccumulator<kHalfColumns>;

// The last has one for each stage, since the scorer may free the next before the copier has waited.
enum NamedBarrier { kLanded = 1, kHandedOver, kFreed };

// What each scorer thread passes to the matching copier thread: each tile's P, and the final statistics.
struct HandOver {
  static constexpr int kBlocks = kTileKeys / Mma::kDepth;
  union {
    Chunk weights[kBlocks][kWarpgroupThreads];
    LaneResults results[kWarpgroupThreads];
  };
  Factors factors[kWarpgroupThreads];
};
static_assert(SHARED_BYTES >= QueryTile::kBytes + Stage::kRingBytes + sizeof(HandOver));

DEVICE QueryTile query_tile() { return {shared_base()}; }
DEVICE Stage first_stage() { return {query_tile().end()}; }
DEVICE HandOver& hand_over() { return shared_at<HandOver>(query_tile().end() + Stage::kRingBytes); }
DEVICE int group_thread() { return threadIdx.x % kWarpgroupThreads; }
DEVICE int warp_row() { return group_thread() / kWarpSize * Mma::kRows; }

// Rows that do not exist are zeros.
DEVICE void load_queries(const WorkTile& work) {
  using Stored = SharedTile<kRows, QueryTile::kWidth>;
  const Params& p = work.args.params;
  for_own_rows<Stored, kWarpgroupThreads>(group_thread(), [&](int row, int chunk, int step) {
    const WorkRow own = work.row(row + step);
    const Element* start = own.sequence.q_rows<const Element>(p.in.q, p.problem.q, own.head)[own.query];
    copy_row<kHeadDim, Stored>(query_tile(), row, chunk, step, opaque(start + chunk * kChunkElements),
                               own.exists);
  });
  Copy::commit();
  Copy::wait();
  fence_proxy_async();
}

DEVICE void start_values(Output& output, Weights& weights, const Stage& stage, int first_column) {
  fence_operand(output);
  start_product<kTileKeys>(output, weights, by_depth(stage.v(), first_column), true);
}

// The output's rows for one warp, from one of their columns on.
struct OutputRows {
  const WorkTile& work;
  int first_column;

  DEVICE Element* operator[](int index) const {
    const WorkRow row = work.row(warp_row() + index);
    const Outputs& outputs = work.args.outputs;
    return row.sequence.q_rows<Element>(outputs.out, outputs.strides, row.head)[row.query] + first_column;
  }
};

// Stores a warpgroup's half of the output, as store_output() does but 16 bytes at a time. The stores' speed
// matters here: an SM holds one block, so no other work hides the epilogue.
DEVICE void store_half(const WorkTile& work, const LaneResults& results, Output& output, int first_column) {
  if (!work.is_unsplit) return store_output(work, results, output, warp_row(), first_column);
  if (work.is_last) pdl_launch_dependents();
  Factors factors;
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r)
    factors.at[r] = finish_row(work, work.row(warp_row() + lane_row(r)), results.at[r], first_column);
  output.scale_rows(factors.at);
  const int columns = lesser(kValueDim - first_column, kHalfColumns);
  store_scaled_rows(output, {1, 1}, OutputRows{work, first_column}, work.rows() - warp_row(), columns);
  if (!work.args.outputs.saved.nibble_planes) return;
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const WorkRow row = work.row(warp_row() + lane_row(r));
    const SavedRows saved(work.args.outputs.saved, work.args.params.problem, row.sequence.batch, row.head);
    saved.save_lane_row(output, r, row.sequence.q_first + row.query, first_column, row.exists ? columns : 0);
  }
}

// Brings Q and the start of the list to the L2 cache for the block that starts one wave after this one.
DEVICE void prefetch_next_query(const WorkTile& work) {
  const Params& p = work.args.params;
  constexpr int kWaveBlocks = 132;  // An H100's SMs. It is only a hint, so other counts do no harm.
  const WorkRow row = work.row(group_thread() / 2);
  const int query = row.query - kWaveBlocks / ceil_div(p.problem.group, kRows);
  if (query < 0) return;
  const Element* start = row.sequence.q_rows<const Element>(p.in.q, p.problem.q, row.head)[query];
  for (int column = group_thread() % 2 * kLineValues; column < kHeadDim; column += 2 * kLineValues)
    prefetch_to_l2(start + column);
  const KeyLists& lists = *work.lists;
  const i64 entry = work.list_start(query) + lesser(group_thread(), lists.length - 1) * lists.strides.key;
  prefetch_to_l2(static_cast<const u32*>(lists.indices) + (lists.dtype == kInt64 ? 2 * entry : entry));
}

DEVICE void run_scorer(const WorkTile& work) {
  load_queries(work);
  RowWeights softmax(work, warp_row());
  Output output;
  output.clear();

  Stage stage = first_stage();
  for (int first = work.start(); first < work.walk.end; first += kTileKeys, stage = stage.next()) {
    sync_named(kLanded, kThreads);
    Scores scores;
    start_product<kDepth>(scores, by_outer(query_tile()), by_outer(stage.k()));
    finish_products<0>(scores);

    Factors factors = {{1, 1}};
    bool rescales = false;
    softmax.update(scores, first, stage.keys(), [&](const auto& factor) {
      factors = {{factor[0], factor[1]}};
      rescales = true;
    });
    Weights weights(scores);
#pragma unroll
    for (int n = 0; n < HandOver::kBlocks; ++n) {
      const u32(&x)[4] = weights.block[0][n];
      hand_over().weights[n][group_thread()] = {{x[0], x[1], x[2], x[3]}};
    }
    hand_over().factors[group_thread()] = factors;
    arrive_named(kHandedOver, kThreads);

    if (rescales) output.scale_rows(factors.at);
    start_values(output, weights, stage, 0);
    finish_products<0>(output);
    arrive_named(kFreed + stage.index, kThreads);
  }

  const LaneResults results = softmax.finish();
  sync_named(kLanded, kThreads);
  hand_over().results[group_thread()] = results;
  arrive_named(kHandedOver, kThreads);
  store_half(work, results, output, 0);
}

// Tells the scorer that the next tile, if any, has landed, and that the hand-over has been read.
template <int kPending>
DEVICE void announce_tile() {
  Copy::wait<kPending>();
  fence_proxy_async();
  arrive_named(kLanded, kThreads);
}

DEVICE void run_copier(const WorkTile& work) {
  RingFiller<Stage, kWarpgroupThreads> filler(work);
  Stage stage = first_stage();
#pragma unroll 1
  for (int ahead = 0; ahead < kStages; ++ahead) filler.request({stage.ring, ahead});
  Output output;
  output.clear();
  announce_tile<kStages - 1>();

  for (int first = work.start(); first < work.walk.end; first += kTileKeys, stage = stage.next()) {
    if constexpr (kListed) filler.prefetch();
    filler.locate();
    if (kListed && u32(work.walk.end - first - 1) / kTileKeys == 1) prefetch_next_query(work);
    sync_named(kHandedOver, kThreads);
    const Factors factors = hand_over().factors[group_thread()];
    Weights weights;
#pragma unroll
    for (int n = 0; n < HandOver::kBlocks; ++n) {
      const Chunk x = hand_over().weights[n][group_thread()];
#pragma unroll
      for (int i = 0; i < 4; ++i) weights.block[0][n][i] = x.word[i];
    }
    if (__any_sync(kAllLanes, factors.at[0] != 1 || factors.at[1] != 1)) output.scale_rows(factors.at);
    start_values(output, weights, stage, kHalfColumns);
    announce_tile<kStages - 2>();
    finish_products<0>(output);
    sync_named(kFreed + stage.index, kThreads);
    filler.copy(stage);
  }

  sync_named(kHandedOver, kThreads);
  const LaneResults results = hand_over().results[group_thread()];
  store_half(work, results, output, kHalfColumns);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) wide_wgmma(const WideArguments args) {
  pdl_wait();
  const bool scores = warp_index() < kWarpgroupThreads / kWarpSize;
  for_each_work_tile(args, [&](const WorkTile& work) { scores ? run_scorer(work) : run_copier(work); });
}

}  // namespace ad
