// The gather, the masks and the epilogue of forward_runs.cu.
//
// A work tile's rows are kTileQueries queries, each with all the heads of its GQA group. A tile of keys comes
// with a bit for each query and key.
#pragma once

#include "arch/wgmma.cuh"
#include "attention/group_rows.cuh"
#include "attention/kv_source.cuh"
#include "attention/run_union.cuh"
#include "attention/softmax.cuh"

namespace ad {

constexpr int kGroup = GROUP, kTileKeys = TILE_KEYS, kStages = STAGES;
constexpr int kDepth = round_up(kHeadDim, Mma::kDepth), kValueDepth = round_up(kValueDim, Mma::kDepth);
constexpr int kCopierWarps = kWarpgroupThreads / kWarpSize, kWarpKeys = kTileKeys / kCopierWarps;
static_assert(!kQuantized);

using Scores = Accumulator<Mma::kRows, kTileKeys>;
using Weights = Fragments<Mma::kRows, kTileKeys>;
using Output = Accumulator<Mma::kRows, kValueDepth>;
using KeyBits = Vector<u32, kTileKeys / 32>;

// Which queries see which keys of a tile. Each warp that copies writes the part for its own keys.
struct alignas(16) Visibility {
  using WarpBits = Either<kWarpKeys == 32, u32, u16>;
  static_assert(sizeof(WarpBits) * 8 == kWarpKeys);

  u32 queries[kCopierWarps];  // A bit for each query that sees any of a warp's keys.
  KeyBits keys[kTileQueries];

  // Tells a whole warp whether any of these rows sees any key.
  DEVICE bool is_seen_by(Span rows) const {
    u32 seeing = 0;
#pragma unroll
    for (const u32 some : queries) seeing |= some;
    return __any_sync(kAllLanes, seeing & bits_of({rows.begin / kGroup, ceil_div(rows.end, kGroup)}));
  }
};

// A warp's part in copying a union's tiles. Each lane looks up one key, and eight lanes copy each row.
class UnionGather {
 public:
  DEVICE UnionGather(const Params& p, const QueryTileWork& work, const RunUnion& runs)
      : p_(p), work_(work), runs_(runs), run_(runs.load(own_row())) {}

  // Looks up the tile at this position of the union, which follows the last one. It writes nothing.
  DEVICE void locate(int first) {
    const SharedKey own = runs_.key(work_, run_, first + own_row());
    run_ = runs_.load(first + kTileKeys + own_row());
    place_ = KeySource{p_, work_.sequence, work_.head}.place(own.key, own.queries != 0);
    wanted_ = __ballot_sync(kAllLanes, own.queries != 0);
    own_keys_ = 0;
#pragma unroll
    for (int query = 0; query < kTileQueries; ++query) {
      const u32 bits = __ballot_sync(kAllLanes, own.queries & 1u << query);
      if (query == lane_index()) own_keys_ = bits;
    }
  }

  DEVICE void describe(Visibility& visibility) const {
    const u32 queries = __ballot_sync(kAllLanes, own_keys_ != 0);
    if (lane_index() == 0) visibility.queries[warp()] = queries;
    if (lane_index() < kTileQueries)
      reinterpret_cast<Visibility::WarpBits*>(&visibility.keys[lane_index()])[warp()] = own_keys_;
  }

  // Starts copying the keys or the values. Those that no query sees become zeros.
  template <bool kValues, class Tile>
  DEVICE void copy(const Tile& tile) const {
    using Source = KvSource<kValues>;
    using Stored = SharedTile<kTileKeys, round_up(Source::kWidth, kPanelColumns)>;
    const u64 own = reinterpret_cast<u64>(Source{p_, work_.sequence, work_.head}.row(place_));
    const int chunk = lane_index() % Stored::kRun, row = lane_index() / Stored::kRun;
#pragma unroll
    for (int step = 0; step < kWarpKeys; step += kWarpSize / Stored::kRun) {
      const auto* start = reinterpret_cast<const Element*>(__shfl_sync(kAllLanes, own, row + step));
      copy_row<Source::kWidth, Stored>(tile, warp() * kWarpKeys + row + step % 8, chunk, step / 8 * 8,
                                       opaque(start + chunk * kChunkElements), wanted_ >> row >> step & 1);
    }
  }

 private:
  static DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static DEVICE int own_row() { return warp() * kWarpKeys + lane_index() % kWarpKeys; }

  const Params& p_;
  const QueryTileWork& work_;
  const RunUnion& runs_;
  UnitedRun run_;  // This lane's, in the next tile.
  KeyPlace place_;
  u32 wanted_;    // A bit for each lane's key.
  u32 own_keys_;  // The warp's keys that the query with this lane's number sees.
};

// The keys of a tile that each of a lane's two rows sees.
struct SeenKeys {
  KeyBits bits[Scores::kLaneRows];

  DEVICE SeenKeys(const Visibility& visibility, int warp_row) {
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r)
      bits[r] = visibility.keys[lesser<u32>(u32(warp_row + lane_row(r)) / kGroup, kTileQueries - 1)];
  }

  // These two are about the whole warp.
  DEVICE bool any() const { return __any_sync(kAllLanes, has_word_other_than(0)); }
  DEVICE bool all() const { return !__any_sync(kAllLanes, has_word_other_than(~0u)); }

  // Turns q.k into the scores. No option of this kernel depends on a score's head or position.
  DEVICE void apply(const Params& p, Scores& scores) const {
    const Sequence anywhere = {};
    const ScoreMod<> mod(p, anywhere, 0);
    Scores::each([&](int r, int c) { scores.at(r, c) = mod.score(scores.at(r, c), 0, {}).score; });
    if (all()) return;
    Scores::each([&](int r, int c) {
      const int column = Scores::column_step(c);
      if (!(bits[r].at[column / 32] >> lane_column() & 1u << column % 32)) scores.at(r, c) = -infinity();
    });
  }

 private:
  DEVICE bool has_word_other_than(u32 word) const {
    u32 differing = 0;
#pragma unroll
    for (int i = 0; i < kTileKeys / 32; ++i) differing |= (bits[0].at[i] ^ word) | (bits[1].at[i] ^ word);
    return differing != 0;
  }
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

// Normalises and writes a warp's rows.
DEVICE void store_output(const RunForwardArguments& args, const TileRows& rows, int warp_row,
                         const OnlineSoftmax<Scores>& softmax, Output& output) {
  const Problem& s = args.params.problem;
  const Sequence& sequence = rows.work.sequence;
#pragma unroll
  for (int r = 0; r < Output::kLaneRows; ++r) {
    const auto row = rows.row(warp_row + lane_row(r));
    const bool exists = warp_row + lane_row(r) < rows.rows();
    const RowSoftmax whole = softmax.whole_row(r);
    const RowTotals totals =
        whole.finish(s, load_sink(args.params, row.head), whole.rounding(exponent_scale(s)));
    const int token = sequence.q_first + row.query;
    if (exists && lane_column() == 0) totals.save(args.outputs, s, sequence.batch, row.head, token);
#pragma unroll
    for (int c = 0; c < Output::kLaneColumns; ++c) output.at(r, c) *= totals.normalizer;
    SavedRows(args.outputs.saved, s, sequence.batch, row.head)
        .save_residuals(OutputRow{output, r}, token, exists);
  }
  struct {
    const TileRows& rows;
    const Outputs& outputs;
    int first;
    DEVICE Element* operator[](int r) const {
      return rows.address<Element>(outputs.out, outputs.strides, first + r);
    }
  } destination = {rows, args.outputs, warp_row};
  store_scaled_rows(output, {1, 1}, destination, rows.rows() - warp_row, kValueDim);
}

}  // namespace ad
