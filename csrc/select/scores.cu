// An indexer's scores, on wgmma or mma.sync, for a chunk of rows. select/top.cu then chooses among them.
//
// Tiling: each warpgroup keeps kSlots query vectors in shared memory, and the block walks over its split of
// the keys, which cp.async brings into a ring. With weights, keys are the product's rows and query vectors
// its columns, so that a lane sums a query's heads in its own registers. Without weights it is the other way
// round. Both tiles are permuted as they are loaded, so that a lane holds adjacent keys. Waits: one barrier
// for each tile. With wgmma, odd warpgroups reach it half a step later than even ones, so that the epilogue
// of each runs during the other's product.
#include "arch/mma.cuh"
#include "arch/wgmma.cuh"
#include "attention/kv_source.cuh"
#include "select/rows.cuh"

namespace ad {

constexpr bool kWgmma = WGMMA, kWeighted = WEIGHTS_DTYPE != kAbsent;
constexpr int kGroups = kThreads / kWarpgroupThreads, kSlots = SLOTS, kTileKeys = TILE_KEYS, kStages = STAGES;
constexpr bool kStaggers = kWgmma && kGroups > 1;
constexpr int kAhead = kStages - 1 - kStaggers;  // The tiles that are requested before they are needed.
constexpr int kDepth = round_up(kHeadDim, Mma::kDepth), kTileLanded = 1;

using Weight = TypeOf<WEIGHTS_DTYPE>;
using QueryTile = PanelTile<kSlots, round_up(kHeadDim, kPanelColumns)>;
using KeyTile = PanelTile<kTileKeys, QueryTile::kWidth>;
using Product = Accumulator<(kWeighted ? kTileKeys : kSlots) / 4, kWeighted ? kSlots : kTileKeys>;
static_assert(kAhead >= 1 && SHARED_BYTES >= kGroups * QueryTile::kBytes + kStages * KeyTile::kBytes);

// With weights, kHeadLanes lanes of a quad share a query's heads.
constexpr int kHeads = WEIGHTED_HEADS, kHeadLanes = HEAD_LANES, kLaneHeads = ceil_div(kHeads, kHeadLanes);
constexpr int kLaneLists = kWeighted ? Product::kLaneColumns / kLaneHeads : Product::kLaneRows;
constexpr int kGroupRows = kWeighted ? kLaneLists * 4 / kHeadLanes : kSlots;
// A lane holds kAdjacent keys in a row, and the lane kKeyLane further on holds the next ones.
constexpr int kAdjacent = kWeighted ? Product::kLaneRows : lesser(4 * kPool, Product::kLaneColumns);
constexpr int kKeyLane = kWeighted ? 4 : 1;

DEVICE int group_thread() { return threadIdx.x % kWarpgroupThreads; }
DEVICE int warp_row() { return group_thread() / kWarpSize * Product::kRows; }

// A column of the product belongs to one lane of each quad, which numbers its own columns from 0.
DEVICE int lane_of_column(u32 column) { return column % 8 / 2; }
DEVICE int index_in_lane(u32 column) { return column / 8 * 2 + column % 2; }

// Which of a tile's keys lies in a row of the KeyTile.
DEVICE int key_in_slot(u32 slot) {
  if constexpr (kWeighted) {
    return slot / Product::kRows * Product::kRows + slot % 8 * kAdjacent + slot % Product::kRows / 8;
  }
  const u32 c = index_in_lane(slot);
  return (c / kAdjacent * 4 + lane_of_column(slot)) * kAdjacent + c % kAdjacent;
}

// With weights, the warpgroup's row and the head in a lane's column `c`.
struct Column {
  int row, head;

  DEVICE Column(u32 lane, u32 c)
      : row(c / kLaneHeads * (4 / kHeadLanes) + lane / kHeadLanes),
        head(c % kLaneHeads * kHeadLanes + lane % kHeadLanes) {}
};

// A block's rows, which belong to one sequence, and its tiles of keys.
struct Work {
  const SelectArguments& args;
  int band, sequence_index, sequence_row;  // The last is the row of the sequence's first query.
  Span rows;

  // Sequence n has the tiles from n + (its first row in the chunk) / kTileRows on. Late ones start first,
  // since causal queries there see the most keys.
  DEVICE explicit Work(const SelectArguments& given) : args(given) {
    constexpr int kTileRows = kGroups * kGroupRows;
    const SelectChunk& chunk = args.chunk;
    const u32 index = (gridDim.x - 1 - blockIdx.x) / args.num_splits;
    const int tile = index / chunk.bands;
    band = chunk.first_band + index % chunk.bands;
    const auto in_chunk = [&](int n) { return clamp(first_row_of(n) - chunk.first_row, 0, chunk.rows); };
    int low = 0, high = args.params.problem.batch - 1;
    while (low < high) {
      const int middle = low + (high - low + 1) / 2;
      if (in_chunk(middle) / kTileRows + middle <= tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    sequence_index = low;
    sequence_row = first_row_of(low);
    const int start = in_chunk(low), own_tile = tile - low - start / kTileRows;
    const int first = chunk.first_row + start + own_tile * kTileRows;
    rows = {first, own_tile < 0 ? first : lesser(first + kTileRows, chunk.first_row + in_chunk(low + 1))};
  }

  DEVICE int first_row_of(int n) const {
    const CuSeqlens<Along::kQueries> starts{args.params};
    return (starts.data() ? starts[n] : n * args.params.problem.q_rows) * args.select.group;
  }
  DEVICE int query_of(int row) const {
    return kWeighted ? row - sequence_row : (row - sequence_row) / args.select.by_group;
  }
};

// Fills the ring. It looks up a tile's pages one step before it copies them.
class KeyLoader {
 public:
  DEVICE KeyLoader(const KeySource& source, KeyTile ring, Span tiles)
      : source_(source), ring_(ring), tiles_(tiles) {
    locate();
  }

  DEVICE void request() {
    if (!tiles_.empty()) {
      each([&](KeyPlace place, int key, int row, int chunk, int step) {
        if constexpr (!kPaged) place = source_.place(key);
        const Element* start = source_.row(checked(source_.p.problem, place)) + chunk * kChunkElements;
        copy_row<kHeadDim, Stored>(ring_[stage_], row, chunk, step, opaque(start),
                                   source_.valid.contains(key));
      });
      stage_ = (stage_ + 1) % kStages;
      ++tiles_.begin;
      locate();
    }
    Copy::commit();
  }

 private:
  using Stored = SharedTile<kTileKeys, KeyTile::kWidth>;
  static constexpr int kRowsAtOnce = kThreads / Stored::kRun;

  template <class Visit>
  DEVICE void each(Visit visit) {
    for_own_rows<Stored, kThreads>(threadIdx.x, [&](int row, int chunk, int step) {
      visit(places_[step / kRowsAtOnce], tiles_.begin * kTileKeys + key_in_slot(row + step), row, chunk,
            step);
    });
  }

  DEVICE void locate() {
    if constexpr (!kPaged) return;
    each([&](KeyPlace& place, int key, int, int, int) {
      place = unchecked_place(source_.p, source_.sequence, key, source_.valid.contains(key));
    });
  }

  const KeySource& source_;
  const KeyTile ring_;
  Span tiles_;
  u32 stage_ = 0;
  KeyPlace places_[ceil_div(kTileKeys, kRowsAtOnce)] = {};
};

// A warpgroup's queries, and the epilogue that turns their products into scores.
class Scorer {
 public:
  DEVICE Scorer(const Work& work, const Selector& selector, int group)
      : work_(work),
        selector_(selector),
        rows_(work.rows.within(
            {work.rows.begin + group * kGroupRows, work.rows.begin + (group + 1) * kGroupRows})),
        queries_(QueryTile{shared_base()}[group]) {
    load_queries();
    if constexpr (kWeighted) load_weights();
  }

  DEVICE void start(Product& product, const KeyTile& keys) const {
    if constexpr (kWgmma && kWeighted) start_product<kDepth>(product, by_outer(keys), by_outer(queries_));
    if constexpr (kWgmma && !kWeighted) start_product<kDepth>(product, by_outer(queries_), by_outer(keys));
  }

  DEVICE void finish(Product& product, const KeyTile& keys) const {
    if constexpr (kWgmma) return finish_products<0>(product);
    product.clear();
    if constexpr (kWeighted) {
      multiply_add<kDepth>(product, left(keys, warp_row()), right_transposed(queries_));
    } else {
      multiply_add<kDepth>(product, left(queries_, warp_row()), right_transposed(keys));
    }
  }

  // kAtEdge says that some row does not see all of the tile.
  template <bool kAtEdge>
  DEVICE void write(const Product& product, int first_key) const {
    const int lane = lane_index();
#pragma unroll
    for (int n = 0; n < kLaneLists; ++n) {
      float scores[kAdjacent];
      if constexpr (kWeighted) {
#pragma unroll
        for (int r = 0; r < kAdjacent; ++r) scores[r] = weighted_sum(product, r, n);
        const int row = Column(lane % 4, n * kLaneHeads).row;
        store<kAtEdge>(scores, row, first_key + warp_row() + lane / 4 * kAdjacent);
      } else {
#pragma unroll
        for (int c = 0; c < Product::kLaneColumns; c += kAdjacent) {
#pragma unroll
          for (int i = 0; i < kAdjacent; ++i) scores[i] = product.at(n, c + i);
          store<kAtEdge>(scores, warp_row() + lane_row(n), first_key + 4 * c + lane % 4 * kAdjacent);
        }
      }
    }
  }

 private:
  // Slots without a query or a head are zeros.
  DEVICE void load_queries() const {
    using Stored = SharedTile<kSlots, QueryTile::kWidth>;
    const Params& p = work_.args.params;
    const int group = work_.args.select.group;
    for_own_rows<Stored, kWarpgroupThreads>(group_thread(), [&](int slot, int chunk, int step) {
      const Column column(lane_of_column(slot + step), index_in_lane(slot + step));
      const int row = rows_.begin + (kWeighted ? column.row : slot + step), query = work_.query_of(row);
      const int head = kWeighted ? column.head : (work_.band - query) * group + row - work_.sequence_row;
      const Element* start = selector_.sequence.q_rows<const Element>(p.in.q, p.problem.q, head)[query];
      copy_row<kHeadDim, Stored>(queries_, slot, chunk, step, opaque(start + chunk * kChunkElements),
                                 row < rows_.end && (!kWeighted || head < kHeads));
    });
  }

  DEVICE void load_weights() {
    const SelectArguments& args = work_.args;
#pragma unroll
    for (int c = 0; c < kLaneLists * kLaneHeads; ++c) {
      const Column column(lane_index() % 4, c);
      const int row = rows_.begin + column.row;
      const auto of_head =
          selector_.sequence.q_rows<const Weight>(args.weights, args.select.weights, column.head);
      const bool exists = row < rows_.end && column.head < kHeads;
      weights_[c] = from_bits<Weight>(load_or_zero<sizeof(Weight)>(of_head[work_.query_of(row)], exists));
    }
  }

  DEVICE float weighted_sum(const Product& product, int r, int n) const {
    float sum = 0;
#pragma unroll
    for (int c = n * kLaneHeads; c < (n + 1) * kLaneHeads; ++c) {
      if (Column(3, c).head < kHeads || Column(lane_index() % 4, c).head < kHeads) {
        sum = fmaf(weights_[c], max_or_nan(product.at(r, c), 0), sum);
      }
    }
    return RowLanes<kHeadLanes - 1>::row_sum(sum);
  }

  // Writes the largest of each kPool keys from `key` on, for one of the warpgroup's rows.
  template <bool kAtEdge>
  DEVICE void store(const float (&scores)[kAdjacent], int own_row, int key) const {
    constexpr int kInLane = lesser(kPool, kAdjacent);
    constexpr u32 kPoolLanes = (kPool / kInLane - 1) * kKeyLane;
    using Pooled = Vector<u32, kAdjacent / kInLane>;
    const SelectArguments& args = work_.args;
    const int row = rows_.begin + own_row;
    const Span visible = selector_.keys_of(work_.query_of(row));
    Pooled pooled;
#pragma unroll
    for (int first = 0; first < kAdjacent; first += kInLane) {
      float best;
#pragma unroll
      for (int i = first; i < first + kInLane; ++i) {
        const float score = !kAtEdge || visible.contains(key + i) ? scores[i] : -infinity();
        best = i == first ? score : max_or_nan(best, score);
      }
      pooled.at[first / kInLane] =
          ordered(reduce_lanes<kPoolLanes>(best, [](float a, float b) { return max_or_nan(a, b); }));
    }
    if (row < rows_.end && (lane_index() & (kPoolLanes | (kHeadLanes - 1))) == 0) {
      const SelectChunk& chunk = args.chunk;
      const i64 place = (work_.band - chunk.first_band) * chunk.rows + (row - chunk.first_row);
      *reinterpret_cast<Pooled*>(args.scores + place * args.select.pitch + u32(key) / kPool) = pooled;
    }
  }

  const Work& work_;
  const Selector& selector_;
  const Span rows_;
  const QueryTile queries_;
  float weights_[kLaneLists * kLaneHeads];
};

// Waits for this thread's part of the next tile. The whole has landed once all threads have met.
DEVICE void await_own_copies() {
  Copy::wait<kAhead - 1>();
  if constexpr (kWgmma) fence_proxy_async();
}
DEVICE void meet() { sync_named(kTileLanded, kThreads); }

extern "C" __global__ void __launch_bounds__(kThreads, 1) select_scores(const SelectArguments args) {
  pdl_wait();
  pdl_launch_dependents();
  const Work work(args);
  if (work.rows.empty()) return;
  const Selector selector{args, Sequence(args.params, work.sequence_index)};
  const Span keys = selector.keys_of(work.query_of(work.rows.end - 1));
  const Span seen_by_all = selector.keys_of(work.query_of(work.rows.begin));
  if (selector.runs_of(keys).size() <= args.select.count) return;  // Every visible run is chosen.
  const Span all_tiles = keys.tiles<kTileKeys>();
  const int share = ceil_div(all_tiles.size(), args.num_splits);
  const int first_tile = all_tiles.begin + blockIdx.x % args.num_splits * share;
  const Span tiles = all_tiles.within({first_tile, first_tile + share});
  if (tiles.empty()) return;

  const KeySource source{args.params, selector.sequence, work.band, keys};
  const KeyTile ring{shared_base() + kGroups * QueryTile::kBytes};
  KeyLoader loader(source, ring, tiles);
  const int group = warp_index() / 4;
  const Scorer scorer(work, selector, group);
#pragma unroll 1
  for (int ahead = 0; ahead < kAhead; ++ahead) loader.request();
  const bool is_late = kStaggers && group % 2;
  if (is_late) {
    await_own_copies();
    meet();
    loader.request();
  }

  u32 stage = 0;
#pragma unroll 1
  for (int tile = tiles.begin; tile < tiles.end; ++tile, stage = (stage + 1) % kStages) {
    Product product;
    await_own_copies();
    if (!is_late) meet();
    scorer.start(product, ring[stage]);
    if (is_late && tile + 1 < tiles.end) meet();
    loader.request();
    scorer.finish(product, ring[stage]);
    const int first_key = tile * kTileKeys;
    if (kPool > 1 && (first_key < seen_by_all.begin || first_key + kTileKeys > seen_by_all.end)) {
      scorer.write<true>(product, first_key);
    } else {
      scorer.write<false>(product, first_key);
    }
  }
}

}  // namespace ad
