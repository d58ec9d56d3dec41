// The forward pass for runs on Hopper, in which neighbouring queries share the union of theirs.
//
// Tiling: a work tile has kTileQueries queries, 64 of their rows to a consumer warpgroup, and walks over
// their union (attention/run_union.cuh). A consumer skips a tile of which its rows see nothing, and so does a
// warp's softmax. So queries that agree on nothing cost about what they would if each gathered its own keys.
// Waits: the producer warpgroup copies rows with cp.async into the rings of K and V, and waits only for empty
// buffers. The consumers wait for full ones, and never for each other.
#include "sm90/forward_runs.cuh"
#include "sm90/pipeline.cuh"

namespace ad {

constexpr bool kHoldsQueries = HOLDS_QUERIES;  // Whether Q is in registers, which spares shared memory.
static_assert(kTileQueries * kGroup <= kConsumers * kWarpgroupRows);

struct Shared {
  using QueryTile = PanelTile<kWarpgroupRows, kDepth>;
  using KeyTile = PanelTile<kTileKeys, kDepth>;
  using ValueTile = PanelTile<kTileKeys, kValueDepth>;
  static constexpr int kQueryTiles = kHoldsQueries ? 0 : kConsumers;
  static_assert(SHARED_BYTES >= kQueryTiles * QueryTile::kBytes + 2 * Ring<kStages>::kBytes +
                                    kStages * (KeyTile::kBytes + ValueTile::kBytes + sizeof(Visibility)));

  QueryTile q{shared_base()};
  KeyTile k{q[kQueryTiles].base};
  ValueTile v{k[kStages].base};
  u32 barriers = v[kStages].base;
  Ring<kStages> k_ring{barriers};
  Ring<kStages> v_ring{barriers + Ring<kStages>::kBytes};

  // It shares K's barriers.
  DEVICE Visibility& visibility() const {
    return shared_at<Visibility>(barriers + 2 * Ring<kStages>::kBytes + k_ring.stage() * sizeof(Visibility));
  }

  DEVICE void init() const {
    k_ring.init(2 * kWarpgroupThreads);
    v_ring.init(kWarpgroupThreads);
  }
};

// Both roles take the same work tiles, round-robin.
DEVICE u32 work_tiles(const Unions& unions) { return unions.schedule.tiles * unions.schedule.batch_heads; }

DEVICE void produce(const RunForwardArguments& args, Shared shared) {
  for (u32 tile = blockIdx.x; tile < work_tiles(args.unions); tile += gridDim.x) {
    const RunUnion runs(args.unions, tile);
    const QueryTileWork work(args.params, args.unions.schedule, tile);
    UnionGather gather(args.params, work, runs);
    for (int first = 0; first < runs.size(); first += kTileKeys) {
      gather.locate(first);
      shared.k_ring.wait_empty();
      gather.describe(shared.visibility());
      shared.k_ring.fill(0);
      gather.copy<false>(shared.k[shared.k_ring.stage()]);
      shared.k_ring.fill_by_copies();
      shared.k_ring.advance();

      shared.v_ring.wait_empty();
      gather.copy<true>(shared.v[shared.v_ring.stage()]);
      shared.v_ring.fill_by_copies();
      shared.v_ring.advance();
    }
  }
  Copy::commit();
  Copy::wait();
}

class Consumer {
 public:
  DEVICE Consumer(const RunForwardArguments& args, const Shared& shared, int group)
      : args_(args), p_(args.params), shared_(shared), group_(group), softmax_(p_.problem) {}

  DEVICE void run() {
    const u32 tiles = work_tiles(args_.unions);
    int keys = start_work_tile(blockIdx.x);
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      output_.clear();
      softmax_.reset();
      if constexpr (!kHoldsQueries) {
        Copy::wait();
        fence_proxy_async();
        sync_named(kOwnGroup + group_, kWarpgroupThreads);
      }
      walk(keys);
      // The epilogue hides the loads of the next queries.
      if (tile + gridDim.x < tiles) keys = start_work_tile(tile + gridDim.x);
      store_output(args_, rows_of(tile), warp_row(), softmax_, output_);
    }
  }

 private:
  DEVICE TileRows rows_of(u32 tile) const { return {{p_, args_.unions.schedule, tile}}; }
  DEVICE int warp_row() const { return group_ * kWarpgroupRows + warp_in_group() * Mma::kRows; }

  // Starts loading its queries, and returns the size of its union.
  DEVICE int start_work_tile(u32 tile) {
    const TileRows rows = rows_of(tile);
    if constexpr (kHoldsQueries) {
      q_ = load_group_queries<Mma::kRows, kDepth>(p_, rows, warp_row());
    } else {
      using Stored = SharedTile<kWarpgroupRows, Shared::QueryTile::kPanels * kPanelColumns>;
      sync_named(kOwnGroup + group_, kWarpgroupThreads);
      for_own_rows<Stored, kWarpgroupThreads>(
          fresh_thread_index() % kWarpgroupThreads, [&](int row, int chunk, int step) {
            const int own = group_ * kWarpgroupRows + row + step;
            const Element* start = rows.address<const Element>(p_.in.q, p_.problem.q, own);
            copy_row<kHeadDim, Stored>(shared_.q[group_], row, chunk, step,
                                       opaque(start + chunk * kChunkElements), own < rows.rows());
          });
      Copy::commit();
    }
    return RunUnion(args_.unions, tile).size();
  }

  // Waits for the next tile of keys, and tells whether any of this consumer's queries sees any of them.
  DEVICE bool wants_next_tile() const {
    shared_.k_ring.wait_full();
    return shared_.visibility().is_seen_by({group_ * kWarpgroupRows, (group_ + 1) * kWarpgroupRows});
  }

  // While it wants one tile after another, each tile's softmax overlaps the P V of the tile before.
  DEVICE void walk(int keys) {
    const auto has_more = [&] { return __any_sync(kAllLanes, keys > 0); };
    while (has_more()) {
      keys -= kTileKeys;
      if (!wants_next_tile()) {
        shared_.k_ring.release();
        shared_.v_ring.wait_full();
        shared_.v_ring.release();
        continue;
      }
      Weights weights;
      attend<false>(weights);
      for (; has_more() && wants_next_tile(); keys -= kTileKeys) attend<true>(weights);
      shared_.v_ring.wait_full();
      fence_proxy_async();
      start_values(weights);
      finish_values();
    }
  }

  DEVICE void start_values(Weights& weights) {
    fence_operand(output_);
    start_product<kTileKeys>(output_, weights, by_depth(shared_.v[shared_.v_ring.stage()]), true);
  }
  DEVICE void finish_values() {
    finish_products<0>(output_);
    shared_.v_ring.release();
  }

  // Computes a tile's P. With kHasPrevious, `weights` holds the P of the tile before, whose P V runs
  // meanwhile.
  template <bool kHasPrevious>
  DEVICE void attend(Weights& weights) {
    if constexpr (kHasPrevious) shared_.v_ring.wait_full();
    fence_proxy_async();
    Scores scores;
    const auto keys = by_outer(shared_.k[shared_.k_ring.stage()]);
    if constexpr (kHoldsQueries) {
      start_product<kDepth>(scores, q_, keys);
    } else {
      start_product<kDepth>(scores, by_outer(shared_.q[group_]), keys);
    }
    if constexpr (kHasPrevious) start_values(weights);
    const SeenKeys seen(shared_.visibility(), warp_row());
    finish_products<kHasPrevious>(scores);
    shared_.k_ring.release();

    float factors[Scores::kLaneRows] = {};
    bool rescales = false;
    const bool sees_any = seen.any();
    if (sees_any) {
      seen.apply(p_, scores);
      softmax_.update(scores, [&](const auto& factor) {
        factors[0] = factor[0], factors[1] = factor[1], rescales = true;
      });
    }
    if constexpr (kHasPrevious) finish_values();
    if (rescales) output_.scale_rows(factors);
    weights = sees_any ? Weights(scores) : Weights{};
  }

  const RunForwardArguments& args_;
  const Params& p_;
  Shared shared_;
  const int group_;
  Fragments<Mma::kRows, kDepth> q_;
  OnlineSoftmax<Scores> softmax_;
  Output output_;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sm90_forward_runs(const __grid_constant__ RunForwardArguments args) {
  const Shared shared;
  run_roles<kCopierWarps>(
      shared, [&] { produce(args, shared); }, [&](int group) { Consumer(args, shared, group).run(); });
}

}  // namespace ad
