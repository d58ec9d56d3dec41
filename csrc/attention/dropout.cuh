// Dropout as a pure function of the seed, the head and a score's coordinates, so that kernels with any
// tile shape and either orientation agree on the mask, in both passes.
#pragma once

#include "attention/score_mod.cuh"

namespace ad {

class Dropout {
 public:
  // One draw decides four scores: queries q and q + 8 against keys k and k + 8, where bit 3 of q and k is
  // clear. A tensor-core thread holds all four, whether its tile is transposed or not.
  struct Draw {
    u32 word[2], threshold;

    DEVICE bool keeps(int far_query, int far_key) const {
      return (far_key ? word[far_query] >> 16 : word[far_query] & 0xffff) >= threshold;
    }
  };

  DEVICE Dropout(const Params& p, const Sequence& sequence, int head)
      : threshold_(p.problem.dropout_threshold) {
    if constexpr (kHasDropout) {
      const u64 batch_head = u64(sequence.batch) * p.problem.heads + head;
      const u64 mixed = scramble(scramble(*static_cast<const u64*>(p.in.seed)) + batch_head);
      round_key_ = u32(mixed);
      salt_ = u32(mixed >> 32);
    }
  }

  // Philox-2x32 (Salmon et al., 2011) with the coordinates as its counter.
  DEVICE Draw draw(ScoreIndex at) const {
    constexpr u32 kMultiplier = 0xd256d193u, kKeyStep = 0x9e3779b9u;
    constexpr int kRounds = 7;
    u32 a = (at.query + at.query_step) ^ salt_, b = at.key + at.key_step;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u64 product = u64(a) * kMultiplier;
      a = u32(product >> 32) ^ (round_key_ + round * kKeyStep) ^ b;
      b = u32(product);
    }
    return {{a, b}, threshold_};
  }

  DEVICE bool keeps(ScoreIndex at) const {
    const int query = at.query + at.query_step, key = at.key + at.key_step;
    const Draw four = draw({query & ~8, key & ~8});
    return !kHasDropout || Draw{{query & 8 ? four.word[1] : four.word[0]}, threshold_}.keeps(0, key & 8);
  }

 private:
  // The finaliser of SplitMix64.
  static DEVICE u64 scramble(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
  }

  const u32& threshold_;
  u32 round_key_ = 0, salt_ = 0;
};

}  // namespace ad
