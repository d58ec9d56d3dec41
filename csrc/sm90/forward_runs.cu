// The forward pass for kv_indices, in which neighbouring queries share the union of their runs.
//
// Tiling: a work tile has kTileQueries queries with all the heads of their GQA group, 64 such rows to a
// consumer warpgroup. It walks over its union (attention/run_union.cuh) in tiles of kTileKeys keys, which
// come with a bit for each query and key. A consumer skips a tile of which its queries see nothing, and so
// does a warp's softmax. So queries that agree on nothing cost about what they would if each gathered its own
// keys. Waits: the producer warpgroup copies rows with cp.async into the rings of K and V, and waits only for
// empty buffers. A consumer waits for each of its products, while the others keep the tensor cores busy.
#include "attention/group_rows.cuh"
#include "attention/kv_source.cuh"
#include "attention/run_union.cuh"
#include "attention/softmax.cuh"
#include "sm90/pipeline.cuh"

namespace ad {

constexpr int kGroup = GROUP, kTileKeys = TILE_KEYS, kStages = STAGES;
constexpr bool kHoldsQueries = HOLDS_QUERIES;  // Whether Q is in registers, which spares shared memory.
constexpr int kDepth = round_up(kHeadDim, Mma::kDepth), kValueDepth = round_up(kValueDim, Mma::kDepth);
constexpr int kProducerWarps = kWarpgroupThreads / kWarpSize, kWarpKeys = kTileKeys / kProducerWarps;
static_assert(kTileQueries * kGroup <= kConsumers * kWarpgroupRows && !kQuantized);

using Scores = GroupAccumulator<kTileKeys>;
using Output = GroupAccumulator<kValueDepth>;

// Which queries see which keys of a tile. Each producer warp writes the part for its own keys.
struct Visibility {
  using WarpBits = Either<kWarpKeys == 32, u32, Either<kWarpKeys == 16, u16, u8>>;
  using KeyBits = Vector<u32, kTileKeys / 32>;
  static_assert(sizeof(WarpBits) * 8 == kWarpKeys);

  Vector<u32, kProducerWarps> queries;  // A bit for each query that sees any of a warp's keys.
  KeyBits keys[kTileQueries];
};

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
  DEVICE u32 visibility() const {
    return barriers + 2 * Ring<kStages>::kBytes + k_ring.stage() * sizeof(Visibility);
  }

  DEVICE void init() const {
    k_ring.init(2 * kWarpgroupThreads);
    v_ring.init(kWarpgroupThreads);
  }
};

// Both roles take the same work tiles, round-robin.
DEVICE u32 work_tiles(const Unions& unions) { return unions.schedule.tiles * unions.schedule.batch_heads; }

// Each lane looks up one key, and eight lanes copy each row.
class Producer {
 public:
  DEVICE Producer(const RunForwardArguments& args, const Shared& shared) : args_(args), shared_(shared) {}

  DEVICE void run() {
    for (u32 tile = blockIdx.x; tile < work_tiles(args_.unions); tile += gridDim.x) load_work_tile(tile);
    Copy::commit();
    Copy::wait();
  }

 private:
  static constexpr int kRowLanes = kPanelChunks, kRowsAtOnce = kWarpSize / kRowLanes;

  static DEVICE int first_row() { return threadIdx.x / kWarpSize * kWarpKeys; }

  DEVICE void load_work_tile(u32 tile) {
    const Params& p = args_.params;
    const RunUnion runs(args_.unions, tile);
    const QueryTileWork work(p, args_.unions.schedule, tile);
    const int own = first_row() + lane_index() % kWarpKeys;
    UnitedRun run = runs.load(own);
    for (int first = 0; first < runs.size(); first += kTileKeys) {
      const SharedKey key = runs.key(work, run, first + own);
      run = runs.load(first + kTileKeys + own);
      const KeySource keys{p, work.sequence, work.head};
      const KeyPlace place = keys.place(key.key, key.queries != 0);
      const u32 wanted = __ballot_sync(kAllLanes, key.queries != 0);

      u32 own_keys = 0;  // Those of the query with this lane's number.
#pragma unroll
      for (int query = 0; query < kTileQueries; ++query) {
        const u32 bits = __ballot_sync(kAllLanes, key.queries & 1u << query);
        if (query == lane_index()) own_keys = bits;
      }
      const u32 queries = __ballot_sync(kAllLanes, own_keys != 0);

      shared_.k_ring.wait_empty();
      Visibility& visibility = shared_at<Visibility>(shared_.visibility());
      if (lane_index() == 0) visibility.queries.at[threadIdx.x / kWarpSize] = queries;
      if (lane_index() < kTileQueries)
        reinterpret_cast<Visibility::WarpBits*>(&visibility.keys[lane_index()])[threadIdx.x / kWarpSize] =
            own_keys;
      shared_.k_ring.fill(0);
      copy_rows(shared_.k, shared_.k_ring, keys, place, wanted);

      shared_.v_ring.wait_empty();
      copy_rows(shared_.v, shared_.v_ring, ValueSource{p, work.sequence, work.head}, place, wanted);
    }
  }

  // Keys that no query sees become zeros.
  template <class Tile, class Source>
  static DEVICE void copy_rows(const Tile& tiles, Ring<kStages>& ring, const Source& source, KeyPlace place,
                               u32 wanted) {
    using Stored = SharedTile<kTileKeys, Tile::kPanels * kPanelColumns>;
    const Tile tile = tiles[ring.stage()];
    const u64 own = reinterpret_cast<u64>(source.row(place));
    const int chunk = lane_index() % kRowLanes, lane_row = lane_index() / kRowLanes;
#pragma unroll
    for (int step = 0; step < kWarpKeys; step += kRowsAtOnce) {
      const auto* start = reinterpret_cast<const Element*>(__shfl_sync(kAllLanes, own, lane_row + step));
      copy_row<Source::kWidth, Stored>(tile, first_row() + lane_row + step % 8, chunk, step / 8 * 8,
                                       opaque(start + chunk * kChunkElements),
                                       wanted >> lane_row >> step & 1);
    }
    ring.fill_by_copies();
    ring.advance();
  }

  const RunForwardArguments& args_;
  Shared shared_;
};

// A work tile's rows, as group_rows.cuh takes them. Row r is head r % kGroup of query r / kGroup.
struct TileRows {
  struct Row {
    int query, head;
  };
  const QueryTileWork work;

  DEVICE int rows() const { return clamp(work.rows(), 0, kTileQueries) * kGroup; }
  DEVICE Row row(u32 r) const { return {int(work.first + r / kGroup), int(work.head * kGroup + r % kGroup)}; }
  DEVICE const Sequence& sequence_of(Row) const { return work.sequence; }

  template <class T, class Void>
  DEVICE T* address(Void* data, const Strides& strides, int r) const {
    return work.sequence.q_rows<T>(data, strides, row(r).head)[row(r).query];
  }
};

// One of a lane's two rows of the output, as SavedRows takes it.
struct OutputRow {
  static constexpr int kLaneRows = 1, kColumns = Output::kColumns, kLaneColumns = Output::kLaneColumns;
  struct Lane {
    int row = 0, column = lane_column();
  };
  const Output& output;
  int r;

  static DEVICE constexpr int row_step(int) { return 0; }
  DEVICE float at(int, int c) const { return output.at(r, c); }
};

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
      for (; __any_sync(kAllLanes, keys > 0); keys -= kTileKeys) attend();
      // The epilogue hides the loads of the next queries.
      if (tile + gridDim.x < tiles) keys = start_work_tile(tile + gridDim.x);
      store_output(rows_of(tile));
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

  DEVICE void attend() {
    shared_.k_ring.wait_full();
    const Visibility& visibility = shared_at<Visibility>(shared_.visibility());
    const auto seeing = visibility.queries;
    const u32 own =
        bits_of({group_ * kWarpgroupRows / kGroup, ceil_div((group_ + 1) * kWarpgroupRows, kGroup)});
    if (!__any_sync(kAllLanes, (seeing.at[0] | seeing.at[1] | seeing.at[2] | seeing.at[3]) & own)) {
      shared_.k_ring.release();
      shared_.v_ring.wait_full();
      shared_.v_ring.release();
      return;
    }

    Scores scores;
    fence_proxy_async();
    const auto keys = by_outer(shared_.k[shared_.k_ring.stage()]);
    if constexpr (kHoldsQueries) {
      start_product<kDepth>(scores, q_, keys);
    } else {
      start_product<kDepth>(scores, by_outer(shared_.q[group_]), keys);
    }
    Visibility::KeyBits bits[Scores::kLaneRows];
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r)
      bits[r] = visibility.keys[lesser<u32>(u32(warp_row() + lane_row(r)) / kGroup, kTileQueries - 1)];
    finish_products<0>(scores);
    shared_.k_ring.release();

    Fragments<Mma::kRows, kTileKeys> weights = weigh(scores, bits);
    shared_.v_ring.wait_full();
    fence_proxy_async();
    fence_operand(output_);
    start_product<kTileKeys>(output_, weights, by_depth(shared_.v[shared_.v_ring.stage()]), true);
    finish_products<0>(output_);
    shared_.v_ring.release();
  }

  // The online softmax, from q.k to P.
  DEVICE Fragments<Mma::kRows, kTileKeys> weigh(Scores& scores,
                                                const Visibility::KeyBits (&bits)[Scores::kLaneRows]) {
    u32 any = 0, all = ~0u;
#pragma unroll
    for (int word = 0; word < kTileKeys / 32; ++word) {
      any |= bits[0].at[word] | bits[1].at[word];
      all &= bits[0].at[word] & bits[1].at[word];
    }
    if (!__any_sync(kAllLanes, any != 0)) return {};

    // No option of this kernel depends on a score's head or position.
    const Sequence anywhere = {};
    const ScoreMod<> mod(p_, anywhere, 0);
    Scores::each([&](int r, int c) { scores.at(r, c) = mod.score(scores.at(r, c), 0, {}).score; });
    if (!__all_sync(kAllLanes, all == ~0u)) {
      Scores::each([&](int r, int c) {
        const int column = Scores::column_step(c);
        if (!(bits[r].at[column / 32] >> lane_column() & 1u << column % 32)) scores.at(r, c) = -infinity();
      });
    }
    softmax_.update(scores, [&](const auto& factor) { output_.scale_rows(factor); });
    return Fragments(scores);
  }

  DEVICE void store_output(const TileRows& rows) {
    const Problem& s = p_.problem;
    const Outputs& outputs = args_.outputs;
    const Sequence& sequence = rows.work.sequence;
#pragma unroll
    for (int r = 0; r < Output::kLaneRows; ++r) {
      const int index = warp_row() + lane_row(r);
      const auto row = rows.row(index);
      const bool exists = index < rows.rows();
      const RowSoftmax softmax = softmax_.whole_row(r);
      const RowTotals totals =
          softmax.finish(s, load_sink(p_, row.head), softmax.rounding(exponent_scale(s)));
      const int token = sequence.q_first + row.query;
      if (exists && lane_column() == 0) totals.save(outputs, s, sequence.batch, row.head, token);
#pragma unroll
      for (int c = 0; c < Output::kLaneColumns; ++c) output_.at(r, c) *= totals.normalizer;
      SavedRows(outputs.saved, s, sequence.batch, row.head)
          .save_residuals(OutputRow{output_, r}, token, exists);
    }
    struct {
      const TileRows& rows;
      const Outputs& outputs;
      int first;
      DEVICE Element* operator[](int r) const {
        return rows.address<Element>(outputs.out, outputs.strides, first + r);
      }
    } destination = {rows, outputs, warp_row()};
    store_scaled_rows(output_, {1, 1}, destination, rows.rows() - warp_row(), kValueDim);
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
  run_roles<kProducerWarps>(
      shared, [&] { Producer(args, shared).run(); }, [&](int group) { Consumer(args, shared, group).run(); });
}

}  // namespace ad
