// What the two backward kernels for runs share. They have the maths of sm80/backward.cu, on mma.sync or
// wgmma.
//
// A step takes kBlockKeys gathered keys and kBlockQueries gathered rows. The rows are some queries, each with
// all the heads of its GQA group. Scores are transposed, keys by rows.
#pragma once

#include "arch/mma.cuh"
#include "arch/wgmma.cuh"
#include "attention/backward.cuh"
#include "attention/kv_source.cuh"
#include "attention/softmax.cuh"
#include "runs/sums.cuh"

namespace ad {

constexpr bool kWgmma = WGMMA;
constexpr int kGroup = GROUP, kStages = STAGES;
constexpr int kDepth = round_up(kHeadDim, DEPTH_MULTIPLE), kValueDepth = round_up(kValueDim, DEPTH_MULTIPLE);
// Every 16 keys have kSplits warps. They split the rows for P and dS, and the head dim for dK and dV.
constexpr int kKeyWarps = BLOCK_KEYS / Mma::kRows, kSplits = kWarps / kKeyWarps;
// Every 16 rows have some warps that split the head dim for dQ.
constexpr int kRowWarps = kBlockQueries / Mma::kRows, kQueryColumns = kDepth / (kWarps / kRowWarps);
constexpr int kNoKey = -1;
static_assert(BLOCK_KEYS <= kThreads && kBlockQueries <= kThreads && !kPaged && !kQuantized);

template <int kRows, int kColumns>
using OperandTile = Either<kWgmma, PanelTile<kRows, kColumns>, SharedTile<kRows, kColumns>>;
using WeightTile = OperandTile<BLOCK_KEYS, kBlockQueries>;
using Scores = Accumulator<Mma::kRows, kBlockQueries / kSplits>;
using Weights = Fragments<Mma::kRows, Scores::kColumns>;
using KeyGradient = Accumulator<Mma::kRows, kDepth / kSplits>;
using ValueGradient = Accumulator<Mma::kRows, kValueDepth / kSplits>;

// A left operand from a warp's first row on, or a right one from a column on. With kDepthIsRows, the tile's
// rows run along the summed axis.
template <bool kLeft, bool kDepthIsRows, class Tile>
DEVICE auto operand(const Tile& tile, u32 first) {
  if constexpr (kWgmma) {
    return PanelOperand<kDepthIsRows, Tile>(tile, kLeft ? first / kWarpgroupRows * kWarpgroupRows : first);
  } else {
    return SharedOperand<kLeft, kDepthIsRows, Tile>(tile, first);
  }
}

// sum = a * b, or sum += a * b. With wgmma it runs until finish().
template <int kSummed, class Sum, class Left, class Right>
DEVICE void start(Sum& sum, Left&& a, const Right& b, bool add) {
  if constexpr (kWgmma) {
    start_product<kSummed>(sum, a, b, add);
  } else {
    if (!add) sum.clear();
    multiply_add<kSummed>(sum, a, b);
  }
}

template <int kPending, class... Sums>
DEVICE void finish(Sums&... sums) {
  if constexpr (kWgmma) finish_products<kPending>(sums...);
}

// A barrier after which the products may read what any thread has written.
DEVICE void sync_operands() {
  if constexpr (kWgmma) fence_proxy_async();
  __syncthreads();
}

DEVICE void wait_for_copies() {
  Copy::commit();
  Copy::wait();
  sync_operands();
}

struct RowSource {
  const Element* start;
  bool valid;
};

// Starts copying a tile. source(row) gives a RowSource, and rows that are not valid become zeros.
template <int kWidth, class Tile, class Source>
DEVICE void gather_rows(const Tile& tile, Source source) {
  using Stored = SharedTile<Tile::kRows, Tile::kWidth>;
  for_own_rows<Stored, kThreads>(fresh_thread_index(), [&](int row, int chunk, int step) {
    const RowSource own = source(row + step);
    copy_row<kWidth, Stored>(tile, row, chunk, step, opaque(own.start + chunk * kChunkElements), own.valid);
  });
}

// A key that none of the queries sees is kNoKey, and is not read.
struct alignas(8) StepKey {
  int key;
  u32 queries;  // In backward_by_queries.cu, a bit for each that sees it.
};

struct StepRows {
  RowTerms terms;
  int tag[kBlockQueries];  // What the kernel needs to tell which keys a row sees.
};

// The rows have kStages buffers. The list of keys has two.
struct Shared {
  using KeyTile = OperandTile<BLOCK_KEYS, kDepth>;
  using ValueTile = OperandTile<BLOCK_KEYS, kValueDepth>;
  using QueryTile = OperandTile<kBlockQueries, kDepth>;
  using OutputTile = OperandTile<kBlockQueries, kValueDepth>;
  using KeyList = StepKey[BLOCK_KEYS];
  static constexpr int kWeightTiles = kSplits > 1 ? 2 : 1;
  static_assert(SHARED_BYTES >= KeyTile::kBytes + ValueTile::kBytes + kWeightTiles * WeightTile::kBytes +
                                    kStages * (QueryTile::kBytes + OutputTile::kBytes + sizeof(StepRows)) +
                                    2 * sizeof(KeyList));

  KeyTile k{shared_base()};
  ValueTile v{k.end()};
  QueryTile q{v.end()};
  OutputTile d_out{q[kStages].base};
  WeightTile d_scores{d_out[kStages].base};
  WeightTile weights{d_scores.end()};  // Only if the head dim is split.

  DEVICE u32 rows_at(int stage) const { return d_scores[kWeightTiles].base + stage * sizeof(StepRows); }
  DEVICE StepRows& rows(int stage) const { return shared_at<StepRows>(rows_at(stage)); }
  DEVICE KeyList& keys(int buffer) const {
    return shared_at<KeyList>(rows_at(kStages) + buffer * sizeof(KeyList));
  }
};

// `Queries` has a `sequence`, a `kv_head`, and a `count` of queries, of which query(i) and tag(i) describe
// the i-th. Row r is head r % kGroup of query r / kGroup. Rows past the last have the tag kNoTag.
template <class Queries>
class Steps {
 public:
  const Shared shared;

  DEVICE Steps(const RunBackwardArguments& args, const Queries& queries)
      : args_(args), p_(args.backward.params), queries_(queries), warp_(warp_index()) {}

  DEVICE int rows() const { return queries_.count * kGroup; }
  DEVICE int head(u32 row) const { return queries_.kv_head * kGroup + row % kGroup; }
  DEVICE int query(u32 row) const { return queries_.query(lesser<u32>(row / kGroup, queries_.count - 1)); }
  DEVICE int batch() const { return p_.in.cu_seqlens_q ? 0 : queries_.sequence.batch; }

  // Where a warp's part of the scores, of dK and dV, and of dQ begins.
  DEVICE int warp_key() const { return warp_ % kKeyWarps * Mma::kRows; }
  DEVICE int split() const { return kSplits == 1 ? 0 : warp_ / kKeyWarps; }
  DEVICE int warp_row() const { return warp_ % kRowWarps * Mma::kRows; }
  DEVICE int warp_column() const { return kRowWarps == kWarps ? 0 : warp_ / kRowWarps * kQueryColumns; }

  template <bool kValues, class Tile>
  DEVICE void load_keys(const Tile& tile, const Shared::KeyList& keys) const {
    const KvSource<kValues> source{p_, queries_.sequence, queries_.kv_head};
    gather_rows<KvSource<kValues>::kWidth>(
        tile, [&](int row) { return RowSource{source.rows[keys[row].key], keys[row].key != kNoKey}; });
  }

  DEVICE void load_rows(int first, int stage) const {
    const Gradients& g = args_.backward.gradients;
    const Sequence& sequence = queries_.sequence;
    const auto rows_of = [&](const void* data, const Strides& strides) {
      return [&, data, strides](int row) {
        return RowSource{sequence.q_rows<const Element>(data, strides, head(first + row))[query(first + row)],
                         first + row < rows()};
      };
    };
    gather_rows<kHeadDim>(shared.q[stage], rows_of(p_.in.q, p_.problem.q));
    gather_rows<kValueDim>(shared.d_out[stage], rows_of(g.d_out, g.d_out_strides));

    const u32 own = fresh_thread_index(), row = first + own;
    if (own >= kBlockQueries) return;
    const u32 position = query(row), in_tile = position % kBlockQueries;
    const StoredTerms terms(g, p_, sequence, head(row), position - in_tile);
#pragma unroll
    for (int plane = 0; plane < RowTerms::kPlanes; ++plane) {
      Copy::word(shared.rows_at(stage) + (plane * kBlockQueries + own) * sizeof(float),
                 terms.data + (plane * terms.rows + in_tile), row < rows());
    }
    shared.rows(stage).tag[own] = row < rows() ? queries_.tag(row / kGroup) : Queries::kNoTag;
  }

  DEVICE void start_scores(Scores& scores, Scores& d_scores, int stage) const {
    const int first = split() * Scores::kColumns;
    start<round_up(kHeadDim, 16)>(scores, operand<true, false>(shared.k, warp_key()),
                                  operand<false, false>(shared.q[stage], first), false);
    start<round_up(kValueDim, 16)>(d_scores, operand<true, false>(shared.v, warp_key()),
                                   operand<false, false>(shared.d_out[stage], first), false);
  }

  // Turns q.k into P and dP into dS, and puts them in shared memory. sees(r, tag) tells whether a row sees
  // this lane's key r.
  template <class Sees>
  DEVICE void differentiate(Scores& scores, Scores& d_scores, int stage, Sees sees) {
    const StepRows& rows = shared.rows(stage);
    const int first = split() * Scores::kColumns;
    const auto at = [&](const auto& plane, int c) {
      using Two = Vector<decltype(by_value(plane[0])), 2>;
      return reinterpret_cast<const Two&>(plane[first + lane_column(c & ~1)]).at[c % 2];
    };
    // No option of these kernels depends on a score's head or position.
    const ScoreMod<> mod(p_, queries_.sequence, 0);
    Scores slopes;  // P times the derivative of softcap.
    finish<1>(scores);
    Scores::each([&](int r, int c) {
      const auto x = mod.score(scores.at(r, c), 0, {});
      const float p = probability(p_.problem, x.score, at(rows.terms.row_max, c), at(rows.terms.log2_sum, c));
      scores.at(r, c) = sees(r, at(rows.tag, c)) ? p : 0;
      slopes.at(r, c) = scores.at(r, c) * x.derivative;
    });
    weights_.assign(scores);
    finish<0>(d_scores);
    Scores::each([&](int r, int c) {
      d_scores.at(r, c) = slopes.at(r, c) * (d_scores.at(r, c) - at(rows.terms.delta, c));
    });
    d_weights_.assign(d_scores);
    store_fragments(shared.d_scores, d_weights_, warp_key(), first);
    if constexpr (kSplits > 1) store_fragments(shared.weights, weights_, warp_key(), first);
  }

  // Each starts one product, for the columns from `column` on of a warp's part.
  template <class Sum>
  DEVICE void start_query_gradient(Sum& d_q, int column, bool add) const {
    start<BLOCK_KEYS>(d_q, operand<true, true>(shared.d_scores, warp_row()),
                      operand<false, true>(shared.k, warp_column() + column), add);
  }
  template <class Sum>
  DEVICE void start_key_gradient(Sum& d_k, int stage, int column, bool add) {
    start_by_rows(d_k, d_weights_, shared.d_scores, shared.q[stage], split() * KeyGradient::kColumns + column,
                  add);
  }
  template <class Sum>
  DEVICE void start_value_gradient(Sum& d_v, int stage, int column, bool add) {
    start_by_rows(d_v, weights_, shared.weights, shared.d_out[stage],
                  split() * ValueGradient::kColumns + column, add);
  }

  // This lane's two rows in the sums of dK and dV.
  DEVICE SumRows key_sum_rows(const Shared::KeyList& keys) const {
    const Problem& s = p_.problem;
    const i64 first = (i64(batch()) * s.kv_heads + queries_.kv_head) * s.k_rows + queries_.sequence.k_first;
    const auto row = [&](int r) {
      const int key = keys[warp_key() + lane_row(r)].key;
      return key == kNoKey ? kNoRow : first + key;
    };
    return {{row(0), row(1)}};
  }

 private:
  template <class Sum, class Tile>
  DEVICE void start_by_rows(Sum& sum, Weights& own, const WeightTile& all, const Tile& rows, int column,
                            bool add) {
    const auto right = operand<false, true>(rows, column);
    if constexpr (kSplits == 1) start<kBlockQueries>(sum, own, right, add);
    if constexpr (kSplits > 1) start<kBlockQueries>(sum, operand<true, false>(all, warp_key()), right, add);
  }

  const RunBackwardArguments& args_;
  const Params& p_;
  const Queries& queries_;
  const u32 warp_;
  Weights weights_, d_weights_;
};

// A gradient that goes to atomic adds is computed in pieces of this many columns, which saves registers.
template <int kColumns>
using Piece = Accumulator<Mma::kRows, kColumns % kPanelColumns == 0 ? kPanelColumns : kColumns>;

}  // namespace ad
