// The whole backward pass for sequences that fit in shared memory, but whose rows of scores are too long for
// a warp's registers, such as a ViT's 197 tokens. There are no atomic adds and no workspace.
//
// Tiling: a block takes one batch head after another. A warp owns 16 keys, keeps their dK and dV in
// registers, and walks over the queries 16 at a time, on transposed scores. It leaves dS in shared memory, in
// a strip for each 16 queries. Then each warp takes one strip, for dQ = dS K.
// Waits: a warp copies its own 16 rows of every input. The block syncs when the inputs have landed, and when
// dS is complete. The next K and V load during the walk, and the next Q, dO and O during the product for dQ.
#include "attention/mma_backward.cuh"
#include "short/batch_head.cuh"

namespace ad {

using KeyTile = SharedTile<kLength, kDepth>;
using ValueTile = SharedTile<kLength, kValueDepth>;
using Strip = SharedTile<kLength, kWarpRows>;
using Scores = Accumulator<kWarpRows, kWarpRows>;
static_assert(kLength >= kDepth, "dQ leaves by way of its strip");

struct Shared {
  KeyTile q{shared_base()};
  KeyTile k{q.end()};  // It has two stages, since dQ reads K while the next one loads.
  ValueTile v{k[2].base};
  ValueTile d_out{v.end()};
  Strip d_scores{d_out.end()};
  u32 terms = d_scores[kWarps].base;
};
static_assert(SHARED_BYTES >=
              3 * KeyTile::kBytes + 2 * ValueTile::kBytes + kWarps * Strip::kBytes + sizeof(RowTerms));

template <class Tile>
DEVICE Fragments<kWarpRows, Tile::kWidth> read_rows(const Tile& tile, int first) {
  Fragments<kWarpRows, Tile::kWidth> rows;
#pragma unroll
  for (int k = 0; k < Tile::kWidth / Mma::kDepth; ++k) left(tile, first).load(rows.block[0][k], 0, k);
  return rows;
}

// The inputs of a warp's RowTerms. Shared memory has no room for O, so two lanes hold each row in registers.
class PendingTerms {
 public:
  DEVICE PendingTerms(const ShortBackwardArguments& args, const BatchHead& work, int first) {
    const Problem& s = args.params.problem;
    const Gradients& g = args.gradients;
    const int query = first + lane_index() / kRowLanes;
    if (query >= work.sequence.q_len) return;
    const Chunk* row = reinterpret_cast<const Chunk*>(work.q_rows(g.out, g.out_strides)[query]);
    const SavedRows saved(g.saved, s, work.sequence.batch, work.head);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (chunk(i) >= kValueDim / kChunkElements) continue;
      out_[i] = row[chunk(i)];
      residuals_[i] = saved.load_residuals(query, chunk(i));
    }
    row_max_ = saved.row_max(query);
    log2_sum_ = saved.log2_sum(query);
    if (g.d_lse) d_lse_ = g.d_lse[offset_of(s.lse, work.sequence.batch, work.head, query)];
  }

  // The warp's rows of dO must have landed.
  DEVICE void publish(const Shared& shared, int first) const {
    const int query = first + lane_index() / kRowLanes;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Chunk d_out = shared_at<Chunk>(shared.d_out.address(query, chunk(i)));
#pragma unroll
      for (int j = 0; j < kChunkElements; ++j) {
        sum = fmaf(residuals_[i].unrounded(element(out_[i], j), j), element(d_out, j), sum);
      }
    }
    sum = RowLanes<kRowLanes - 1>::row_sum(sum);
    if (lane_index() % kRowLanes == 0) {
      RowTerms& terms = shared_at<RowTerms>(shared.terms);
      terms.row_max[query] = row_max_;
      terms.log2_sum[query] = log2_sum_;
      terms.delta[query] = sum - d_lse_;
    }
  }

 private:
  static constexpr int kRowLanes = kWarpSize / kWarpRows, kPieces = ValueTile::kChunks / kRowLanes;

  static DEVICE int chunk(int piece) { return piece * kRowLanes + lane_index() % kRowLanes; }
  static DEVICE float element(const Chunk& x, int j) {
    return from_bits<Element>(x.word[j / 2] >> j % 2 * 16);
  }

  Chunk out_[kPieces] = {};
  Nibbles residuals_[kPieces];
  float row_max_ = 0, log2_sum_ = infinity(), d_lse_ = 0;
};

// A bit for each step of the walk: whether its queries see this warp's keys, and whether it needs masking.
struct Steps {
  u32 seen, at_edge;
  bool padding[Scores::kLaneRows];  // Padded keys are masked separately, which costs far less.

  DEVICE Steps(const Sequence& sequence, int first_key) {
    const Span keys = Span{first_key, first_key + kWarpRows}.within(sequence.keys);
    const Span queries = {lane_index() * kWarpRows, (lane_index() + 1) * kWarpRows};
    seen = __ballot_sync(kAllLanes, !queries.within(sequence.queries_of(keys)).empty());
    at_edge = __ballot_sync(kAllLanes, !sequence.sees_all(queries, keys));
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r) padding[r] = !keys.contains(first_key + lane_row(r));
  }
};

class Warp {
 public:
  DEVICE explicit Warp(const ShortBackwardArguments& args)
      : args_(args), p_(args.params), g_(args.gradients), first_(warp_index() * kWarpRows) {}

  DEVICE void run() const {
    BatchHead work(p_);
    load_keys(work, 0);
    PendingTerms terms = load_queries(work);
    for (int stage = 0;; stage = 1 - stage) {
      Copy::commit();
      Copy::wait();
      __syncwarp();
      terms.publish(shared_, first_);
      __syncthreads();
      const BatchHead next = work.next(p_);
      compute_dk_dv(work, next, stage);
      if (!next.exists(p_)) return compute_dq(work, stage);
      terms = load_queries(next);
      compute_dq(work, stage);
      work = next;
    }
  }

 private:
  template <int kWidth, class Tile>
  DEVICE void load(const Tile& tile, const Rows<const Element>& rows, Span valid) const {
    load_tile<kWidth, kWarpSize>(warp_rows(tile, first_), rows, first_, valid,
                                 fresh_thread_index() % kWarpSize);
  }

  DEVICE void load_keys(const BatchHead& work, int stage) const {
    const Problem& s = p_.problem;
    load<kHeadDim>(shared_.k[stage], work.k_rows(s, p_.in.k, s.k), work.sequence.keys);
    load<kValueDim>(shared_.v, work.k_rows(s, p_.in.v, s.v), work.sequence.keys);
  }

  DEVICE PendingTerms load_queries(const BatchHead& work) const {
    const Span valid = {0, work.sequence.q_len};
    load<kHeadDim>(shared_.q, work.q_rows(p_.in.q, p_.problem.q), valid);
    load<kValueDim>(shared_.d_out, work.q_rows(g_.d_out, g_.d_out_strides), valid);
    return PendingTerms(args_, work, first_);
  }

  // Stores dK and dV, with a head for each query head, and leaves dS in shared memory.
  DEVICE void compute_dk_dv(const BatchHead& work, const BatchHead& next, int stage) const {
    const Sequence& sequence = work.sequence;
    const auto keys = left(shared_.k[stage], first_);
    const auto values = read_rows(shared_.v, first_);
    __syncwarp();
    if (next.exists(p_)) load_keys(next, 1 - stage);

    const ScoreMod<> mod(p_, sequence, work.head);
    const Dropout dropout(p_, sequence, work.head);
    const Steps steps(sequence, first_);
    Accumulator<kWarpRows, kDepth> d_k;
    Accumulator<kWarpRows, kValueDepth> d_v;
    d_k.clear();
    d_v.clear();
#pragma unroll 1
    for (int step = 0; step < kWarps; ++step) {
      Fragments<kWarpRows, kWarpRows> d_weights = {};
      if (steps.seen >> step & 1) {
        const auto q = SharedTile<kWarpRows, kDepth>{shared_.q.base}[step];
        const auto d_out = SharedTile<kWarpRows, kValueDepth>{shared_.d_out.base}[step];
        const int query = step * kWarpRows;
        ScoreGradient<Scores, true> gradient{{mod, query, first_}, shared_at<RowTerms>(shared_.terms), query};
        Scores scores = multiply<kWarpRows, kWarpRows, kDepth>(keys, right_transposed(q));
        Scores d_scores = multiply<kWarpRows, kWarpRows, kValueDepth>(values, right_transposed(d_out));
        gradient.recompute(scores, true, steps.at_edge >> step & 1);
        Scores::each([&](int r, int c) { scores.at(r, c) = steps.padding[r] ? 0 : scores.at(r, c); });
        gradient.differentiate(scores, d_scores, dropout);
        d_weights.assign(d_scores);
        multiply_add<kWarpRows>(d_v, Fragments(scores), right(d_out));
        multiply_add<kWarpRows>(d_k, d_weights, right(q));
      }
      store_fragments(shared_.d_scores[step], d_weights, first_, 0);
    }

    d_k.scale(p_.problem.scale);
    if constexpr (kHasDropout) d_v.scale(p_.problem.dropout_scale);
    __syncthreads();
    const int rows = sequence.k_len - first_;
    store_rows(d_k, warp_rows(shared_.q, first_).base,
               sequence.k_rows<Element>(g_.d_k, g_.d_k_strides, work.head, first_), rows, kHeadDim);
    store_rows(d_v, warp_rows(shared_.d_out, first_).base,
               sequence.k_rows<Element>(g_.d_v, g_.d_v_strides, work.head, first_), rows, kValueDim);
  }

  DEVICE void compute_dq(const BatchHead& work, int stage) const {
    const Strip strip = shared_.d_scores[first_ / kWarpRows];
    auto d_q = multiply<kWarpRows, kDepth, kLength>(left_transposed(strip), right(shared_.k[stage]));
    d_q.scale(p_.problem.scale);
    // racecheck warns that this overwrites the strip with no __syncwarp. But what any lane stores comes from
    // mma.sync instructions that have consumed all of the warp's reads.
    store_rows(d_q, strip.base, work.sequence.q_rows<Element>(g_.d_q, g_.d_q_strides, work.head, first_),
               work.sequence.q_len - first_, kHeadDim);
  }

  const ShortBackwardArguments& args_;
  const Params& p_;
  const Gradients& g_;
  const Shared shared_;
  const int first_;  // The warp's first key, and also its first query.
};

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    short_backward_by_keys(const ShortBackwardArguments args) {
  pdl_wait();
  Warp(args).run();
}

}  // namespace ad
