// The gradient of the bias: dS, summed over the axes that broadcast.
//
// Tiling: a block owns a BiasTile, and a warp 16 of its queries. Each step recomputes dS
// for one tile of scores. All of them have the same bias, which stays in registers beside the sum.
// Waits: with two stages, a step's inputs load during the step before, and the block syncs once for each.
// With one, it syncs twice, and other resident blocks cover the wait.
#include "attention/bias_tile.cuh"
#include "sm80/backward.cuh"

namespace ad {

constexpr int kStages = STAGES;
constexpr bool kHoldsBias = sizeof(BiasElement) == 2;

using Scores = Accumulator<Mma::kRows, kBlockKeys>;
static_assert(kWarps * Scores::kRows == kBlockQueries);

struct Stage {
  static constexpr int kBytes =
      QueryTile::kBytes + OutputTile::kBytes + KeyTile::kBytes + ValueTile::kBytes + sizeof(RowTerms);
  static_assert(SHARED_BYTES >= kStages * kBytes);

  int number;
  QueryTile q{shared_base() + number * kBytes};
  OutputTile d_out{q.end()};
  KeyTile k{d_out.end()};
  ValueTile v{k.end()};
  u32 terms = v.end();
};

// A tile of scores.
struct Step {
  Sequence sequence;
  int head, query, key;
  bool mixed;
};

class BiasSum {
 public:
  DEVICE BiasSum(const BackwardArguments& args, Axes first) : args_(args), p_(args.params) {
    sum.clear();
    if constexpr (kHoldsBias) hold_bias(first);
  }

  DEVICE void load(const Step& step, const Stage& stage) const {
    load_queries(stage.q, stage.d_out, args_, step.sequence, step.head, step.query * kBlockQueries);
    load_keys(stage.k, stage.v, p_, step.sequence, step.head / p_.problem.group, step.key * kBlockKeys);
    load_row_terms(stage.terms, args_, step.sequence, step.head, step.query);
    Copy::commit();
  }

  DEVICE void add(const Step& step, const Stage& stage) {
    const ScoreMod<> mod(p_, step.sequence, step.head);
    ScoreGradient<Scores, false> gradient{{mod, step.query * kBlockQueries + row, step.key * kBlockKeys},
                                          shared_at<RowTerms>(stage.terms),
                                          row};
    if constexpr (kHoldsBias) gradient.tile.take_bias(bias_);
    Scores scores =
        multiply<Scores::kRows, kBlockKeys, kDepth>(left(stage.q, row), right_transposed(stage.k));
    gradient.recompute(scores, step.mixed);
    Scores d_scores =
        multiply<Scores::kRows, kBlockKeys, kValueDepth>(left(stage.d_out, row), right_transposed(stage.v));
    gradient.template differentiate<false>(scores, d_scores, Dropout(p_, step.sequence, step.head));
    Scores::each([&](int r, int c) { sum.at(r, c) += d_scores.at(r, c); });
  }

  const int row = warp_index() * Scores::kRows;
  Scores sum;

 private:
  DEVICE void hold_bias(Axes first) {
    const Sequence sequence(p_, first.batch);
    const ScoreMod<> mod(p_, sequence, first.head);
    const ScoreTile<Scores> tile(mod, first.query * kBlockQueries + row, first.key * kBlockKeys);
    Scores::each([&](int r, int c) {
      if (c % 2) return;
      bias_.block[0][c / 4][c / 2 % 2 * 2 + r] =
          kBiasLayout == kPairedKeys
              ? mod.load_bias<2>(tile.index(r, c))
              : mod.load_bias(tile.index(r, c)) | mod.load_bias(tile.index(r, c + 1)) << 16;
    });
  }

  const BackwardArguments& args_;
  const Params& p_;
  Fragments<Scores::kRows, kBlockKeys> bias_;
};

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
    sm80_backward_bias(const BiasArguments args) {
  const BiasTile<kBlockKeys> own(args);
  BiasSum total(args.backward, own.first_source());
  Step waiting;
  int stage = -1;  // The stage that `waiting` is loading into.
  const auto land = [] {
    Copy::wait();
    __syncthreads();
  };
  own.for_each_source([&](const Sequence& sequence, int head, int query, const TileWalk& walk) {
    for (int key = walk.first(); walk.has(key); key = walk.after(key)) {
      const Step step = {sequence, head, query, key, walk.is_mixed(key)};
      land();
      if constexpr (kStages == 1) {
        total.load(step, {0});
        land();
        total.add(step, {0});
      } else {
        total.load(step, {stage == 0});
        if (stage >= 0) total.add(waiting, {stage});
        stage = stage == 0;
        waiting = step;
      }
    }
  });
  if (kStages > 1 && stage >= 0) {
    land();
    total.add(waiting, {stage});
  }
  own.store(total.sum, warp_index());
}

}  // namespace ad
