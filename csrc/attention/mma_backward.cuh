// What the backward kernels on tensor cores share: their steps, the sums of dQ, and the scores' gradient.
#pragma once

#include "arch/tiles.cuh"
#include "attention/backward.cuh"
#include "attention/pull_back.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_walk.cuh"

namespace ad {

constexpr int kDepth = round_up(kHeadDim, DEPTH_MULTIPLE), kValueDepth = round_up(kValueDim, DEPTH_MULTIPLE);

DEVICE void load_row_terms(u32 destination, const BackwardArguments& args, const Sequence& sequence, int head,
                           int tile) {
  const Gradients& g = args.gradients;
  static_assert(sizeof(RowTerms) <= kThreads * kChunkBytes);
  if (threadIdx.x < sizeof(RowTerms) / kChunkBytes) {
    const RowTerms* terms = row_terms(g) + first_query_tile(g, args.params, sequence, head) + tile;
    Copy::chunk(destination + threadIdx.x * kChunkBytes, reinterpret_cast<const Chunk*>(terms) + threadIdx.x);
  }
}

// The steps of a block that owns keys: every visible tile of queries, in every head of their GQA group.
// The schedule's "heads" are those of dK. Where the host splits a group of query heads to make more blocks,
// dK has a head for each part.
template <int kBlockKeys>
class QueryWalk {
 public:
  using KeyWork = Work<Along::kKeys, kBlockKeys>;
  struct Step {
    int head, tile;
  };

  DEVICE QueryWalk(const BackwardArguments& args, const KeyWork& work)
      : map_(args.map),
        work_(work),
        tiles_(work.sequence.queries_of(work.span()).template tiles<kBlockQueries>()) {
    const int heads = args.params.problem.heads / args.schedule.heads;
    heads_ = {work.head * heads, (work.head + 1) * heads};
  }

  DEVICE int kv_head(const Problem& s) const { return heads_.begin / s.group; }
  DEVICE Step first() const { return settle({heads_.begin, column(heads_.begin).first()}); }
  DEVICE Step after(Step step) const { return settle({step.head, column(step.head).after(step.tile)}); }
  DEVICE bool has(Step step) const { return step.head < heads_.end; }
  DEVICE bool is_mixed(Step step) const { return column(step.head).is_mixed(step.tile); }
  DEVICE u32 turn(Step) const { return 0; }

 protected:
  DEVICE TileWalk column(int head) const {
    return TileWalk::over_queries(map_, work_.sequence.batch, head, work_.slot, tiles_);
  }

  DEVICE Step settle(Step step) const {
    while (step.tile >= tiles_.end && ++step.head < heads_.end) step.tile = column(step.head).first();
    return step;
  }

  const TileMap& map_;
  const KeyWork& work_;
  const Span tiles_;
  Span heads_;
};

// The same steps for a pass that takes turns at dQ: from the last queries to the first, with the heads
// innermost. Under a causal bound all blocks then start alike, so each trails the one before it by a step. In
// QueryWalk's order, later keys would reach every tile first, and wait for the longest block.
template <int kBlockKeys>
class OrderedQueryWalk : public QueryWalk<kBlockKeys> {
 public:
  using Base = QueryWalk<kBlockKeys>;
  using typename Base::KeyWork;
  using typename Base::Step;

  DEVICE OrderedQueryWalk(const BackwardArguments& args, const KeyWork& work) : Base(args, work) {
    // Boundaries that decrease can rob a sequence of its first tiles of keys, whose turns would never come.
    if (const Boundaries<Along::kKeys> starts{args.params}; starts.data()) {
      const auto first_tile = [](int token, int index) {
        return first_varlen_tile<kBlockKeys>(token, index);
      };
      waits_ = starts.find(work.slot - work.first / kBlockKeys, first_tile) == work.sequence.index;
    }
  }

  DEVICE Step first() const { return settle({heads_.begin, tiles_.end - 1}); }
  DEVICE Step after(Step step) const {
    return settle(step.head + 1 < heads_.end ? Step{step.head + 1, step.tile}
                                             : Step{heads_.begin, step.tile - 1});
  }
  DEVICE bool has(Step step) const { return step.tile >= tiles_.begin; }

  // How many tiles of keys add to this step's dQ before it does.
  DEVICE u32 turn(Step step) const {
    const Sequence& sequence = work_.sequence;
    const Span seen = sequence.keys_of({step.tile * kBlockQueries, (step.tile + 1) * kBlockQueries});
    const Span earlier = {seen.tiles<kBlockKeys>().begin, waits_ ? work_.first / kBlockKeys : 0};
    return TileWalk::over_keys(map_, sequence.batch, step.head, step.tile, earlier).count();
  }

 private:
  using Base::heads_;
  using Base::map_;
  using Base::tiles_;
  using Base::work_;

  DEVICE Step ahead(Step step, u32 steps) const {
    const u32 heads = heads_.end - heads_.begin, place = step.head - heads_.begin + steps;
    return {int(heads_.begin + place % heads), int(step.tile - place / heads)};
  }

  DEVICE Step settle(Step step) const {
    if constexpr (kHasMask) {
      for (; has(step); step = ahead(step, kWarpSize)) {
        const Step mine = ahead(step, lane_index());
        const u32 wanted =
            __ballot_sync(kAllLanes, has(mine) && !this->column(mine.head).is_empty(mine.tile));
        if (wanted) return ahead(step, __ffs(wanted) - 1);
      }
    }
    return step;
  }

  bool waits_ = true;
};

// A tile of dQ is summed in float32 in the order in which lanes hold it, so that each warp's atomic adds are
// contiguous: by blocks of 16 rows and 8 columns, row-major. Padding of the head dim is left out.
struct QuerySums {
  static constexpr int kBlockFloats = 16 * 8;
  static constexpr bool kVectorAtomics = TARGET_ARCH >= 90;

  static_assert(kHeadDim % 8 == 0);

  float value[kBlockQueries * kHeadDim];

  static DEVICE int block_offset(int row, int column) {
    return (row / 16 * (kHeadDim / 8) + column / 8) * kBlockFloats;
  }
  static DEVICE int lane_offset(int element) {
    return kVectorAtomics ? lane_index() * 4 + element : element * kWarpSize + lane_index();
  }

  template <class Part>
  DEVICE void add(const Part& part, int first_row, int first_column) {
    float* start = value + block_offset(first_row, first_column);
#pragma unroll
    for (int m = 0; m < Part::kRows / 16; ++m) {
#pragma unroll
      for (int n = 0; n < Part::kColumns / 8; ++n) {
        if (kHeadDim < kDepth && first_column + n * 8 >= kHeadDim) continue;
        float* block = start + block_offset(m * 16, n * 8);
        if constexpr (kVectorAtomics) {
          reduce_add(block + lane_offset(0), part.block[m][n]);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) reduce_add(block + lane_offset(i), part.block[m][n][i]);
        }
      }
    }
  }
};

// What a warp with transposed scores can read of the terms well ahead. With kReadsSums, that takes a register
// for each of a lane's queries.
template <class Scores, bool kReadsSums>
struct TermsAhead {
  float log2_sum[Scores::kLaneColumns];
  float references[ceil_div(Scores::kColumns, kWarpSize)];

  DEVICE TermsAhead(const RowTerms& terms, int first) {
#pragma unroll
    for (int c = 0; c < Scores::kColumns; c += kWarpSize)
      references[c / kWarpSize] = terms.reference[first + c + lane_index()];
#pragma unroll
    for (int c = 0; kReadsSums && c < Scores::kLaneColumns; ++c)
      log2_sum[c] =
          reinterpret_cast<const Vector<float, 2>&>(terms.log2_sum[first + lane_column(c & ~1)]).at[c % 2];
  }

  DEVICE bool has_references() const {
    bool any = false;
#pragma unroll
    for (const float reference : references) any |= reference != 0;
    return __any_sync(kAllLanes, any);
  }
};

// Goes from the dot products q.k and d_out.v to the gradient of the scores, in two steps so that the
// first can overlap the second product.
template <class Scores, bool kTransposed>
struct ScoreGradient {
  ScoreTile<Scores, kTransposed> tile;
  const RowTerms& terms;
  const int first;    // The warp's first query among the terms.
  Scores derivative;  // Of the built-in options.
  Scores inputs;      // Of score_mod. Neither takes registers unless a derivative depends on it.

  // P = exp(S - LSE), in place of q.k.
  DEVICE void recompute(Scores& scores, bool mixed, bool at_edge = true) {
    apply(scores, mixed, at_edge);
    Scores::each([&](int r, int c) {
      scores.at(r, c) = probability(tile.mod.problem, scores.at(r, c), term(terms.reference, r, c),
                                    term(terms.log2_sum, r, c));
    });
  }

  template <bool kReadsSums>
  DEVICE void recompute(Scores& scores, bool mixed, bool at_edge,
                        const TermsAhead<Scores, kReadsSums>& ahead) {
    apply(scores, mixed, at_edge);
    if (ahead.has_references())
      Scores::each([&](int r, int c) { scores.at(r, c) -= term(terms.reference, r, c); });
    Scores::each([&](int r, int c) {
      scores.at(r, c) = probability(tile.mod.problem, scores.at(r, c), 0,
                                    kReadsSums ? ahead.log2_sum[c] : term(terms.log2_sum, r, c));
    });
  }

  // dS = P (dP - delta), in place of d_out.v: the gradient of the bias or, with kOfProducts, of scale * q.k.
  // Also zeros the dropped probabilities; the rest still lack dropout's scale. See pull_back() for
  // `d_captured`.
  template <bool kOfProducts = true>
  DEVICE void differentiate(Scores& probabilities, Scores& gradient, const Dropout& dropout,
                            float* d_captured = nullptr) const {
    tile.with_dropout(dropout, [&](int r, int c, bool kept) {
      float &p = probabilities.at(r, c), &g = gradient.at(r, c);
      if constexpr (kHasDropout) g = kept ? g * tile.mod.problem.dropout_scale : 0;
      g = p * (g - term(terms.delta, r, c));
      if constexpr (kOfProducts && !kHasScoreMod) g *= derivative.at(r, c);
      if (!kept) p = 0;
    });
    if constexpr (kHasScoreMod) {
      pull_back(tile, inputs, gradient, d_captured);
      if constexpr (kOfProducts)
        Scores::each([&](int r, int c) { gradient.at(r, c) *= derivative.at(r, c); });
    }
  }

  DEVICE void apply(Scores& scores, bool mixed, bool at_edge) {
    tile.apply(scores, mixed, at_edge, [&](int r, int c, auto x) {
      derivative.at(r, c) = x.derivative;
      if constexpr (kHasScoreMod) inputs.at(r, c) = x.score;
    });
  }

  // A transposed tile reads them by pairs of columns.
  DEVICE float term(const float (&plane)[kBlockQueries], int r, int c) const {
    if constexpr (!kTransposed) return plane[first + lane_row(r)];
    return reinterpret_cast<const Vector<float, 2>&>(plane[first + lane_column(c & ~1)]).at[c % 2];
  }
};

}  // namespace ad
