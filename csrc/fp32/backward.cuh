// What the backward kernels share: the gradient of the scores.
#pragma once

#include "attention/backward.cuh"
#include "attention/pull_back.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_walk.cuh"
#include "fp32/products.cuh"

namespace ad {

constexpr int kBlockKeys = BLOCK_KEYS;
constexpr int kDepth = round_up(kHeadDim, 32), kValueDepth = round_up(kValueDim, 32);

// One tile of queries against one tile of keys. With kTransposed the block owns the keys, else the queries.
template <bool kTransposed>
struct ScoreGradient {
  using Scores = RegisterTile<(kTransposed ? kBlockKeys : kBlockQueries) / kWarps,
                              kTransposed ? kBlockQueries : kBlockKeys>;

  const QueryRows queries;
  const OutputRows d_out;
  const KeyRows keys;
  Scores weights;   // The probabilities, after dropout.
  Scores gradient;  // dS: the gradient of the bias or, with `of_dots`, of q.k.

  DEVICE ScoreGradient(const BackwardArguments& args, const Sequence& sequence, int head, int query_tile,
                       int first_key, bool mixed, bool of_dots)
      : queries(args.params.in.q, args.params.problem.q, sequence, head),
        d_out(args.gradients.d_out, args.gradients.d_out_strides, sequence, head),
        keys{args.params, sequence, head / args.params.problem.group, sequence.keys} {
    const Params& p = args.params;
    const Problem& s = p.problem;
    const ValueRows values{p, sequence, keys.kv_head, keys.valid};
    const int first_query = query_tile * kBlockQueries;
    if constexpr (kTransposed) {
      add_dots(weights, keys, first_key, queries, first_query);
      add_dots(gradient, values, first_key, d_out, first_query);
    } else {
      add_dots(weights, queries, first_query, keys, first_key);
      add_dots(gradient, d_out, first_query, values, first_key);
    }

    const Lane lane;
    const StoredTerms terms(args.gradients, p, sequence, head, first_query);
    const auto term = [&](RowTerms::Plane plane, int r, int c) {
      if constexpr (!kTransposed) return *terms.at(plane, Scores::block_row(lane) + Layout::row_step(r));
      const Quad four =
          *reinterpret_cast<const Quad*>(terms.at(plane, lane.column + Layout::column_step(c & ~3)));
      return four.at[c % 4];
    };
    const PreciseScoreMod mod(p, sequence, head);
    const Dropout dropout(p, sequence, head);
    const int own = lane.warp * Scores::kRows;
    const ScoreTile<Scores, kTransposed, PreciseScoreMod> tile(mod, first_query + (kTransposed ? 0 : own),
                                                               first_key + (kTransposed ? own : 0), lane);
    u64 kept = 0;
    static_assert(Scores::kLaneRows * Scores::kLaneColumns <= 64);
    Scores inputs, derivative;  // score_mod's inputs, and the derivative of softcap.
    tile.apply(weights, mixed, true, [&](int r, int c, auto x) {
      float& g = gradient.at(r, c);
      const bool keeps = dropout.keeps(tile.index(r, c));
      kept |= u64(keeps) << (r * Scores::kLaneColumns + c);
      if constexpr (kHasDropout) g = keeps ? g * s.dropout_scale : 0;
      g -= term(RowTerms::kDelta, r, c);
      if constexpr (kHasScoreMod) {
        inputs.at(r, c) = x.score;
        derivative.at(r, c) = x.derivative;
      } else if (of_dots) {
        g *= s.scale * x.derivative;
      }
    });
    Scores::each([&](int r, int c) {
      float& w = weights.at(r, c);
      w = probability(s, w, term(RowTerms::kRowMax, r, c), term(RowTerms::kLog2Sum, r, c));
      gradient.at(r, c) *= w;
      if constexpr (kHasDropout) w = kept >> (r * Scores::kLaneColumns + c) & 1 ? w * s.dropout_scale : 0;
    });
    if constexpr (kHasScoreMod) {
      pull_back(tile, inputs, gradient, kTransposed ? args.gradients.d_captured : nullptr);
      if (of_dots) Scores::each([&](int r, int c) { gradient.at(r, c) *= s.scale * derivative.at(r, c); });
    }
  }
};

}  // namespace ad
