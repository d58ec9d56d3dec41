// How a query gets the same bits in any call, under `batch_invariant`.
//
// Its keys are cut into stretches at fixed distances from its sequence's first. Each stretch has an online
// softmax of its own, in which no row affects another, and the results are folded together from first to
// last. One block may do all that, or many may save a stretch each for fold.cu: the arithmetic is the same.
#pragma once

#include "attention/split_kv.cuh"

namespace ad {

constexpr bool kInvariant = STRETCH_KEYS > 0;
constexpr int kStretchKeys = kInvariant ? STRETCH_KEYS : 1;

// The keys of these queries, or the places in their list.
DEVICE Span walk_of(const TiledArguments& tiled, const Sequence& sequence, Span queries) {
  return LISTED ? Span{0, tiled.lists.length} : sequence.keys_of(queries);
}

// A sequence's, numbered from the first that any of its queries reaches.
class Stretches {
 public:
  const int origin;

  DEVICE Stretches(const TiledArguments& tiled, const Sequence& sequence)
      : origin(LISTED ? 0 : sequence.first_valid_key(tiled.common.params)),
        first_(walk_of(tiled, sequence, {0, 1}).begin),
        slots_(tiled.common.split.num_splits) {
    first_ -= u32(first_ - origin) % kStretchKeys;
  }

  DEVICE Span operator[](int n) const { return {first_ + n * kStretchKeys, first_ + (n + 1) * kStretchKeys}; }

  // Only a wrong max_seqlen_k or max_seqlen_q leaves one without a slot.
  DEVICE bool has_slots(Span walk) const { return all_touching(walk).end <= slots_; }
  DEVICE Span touching(Span walk) const { return all_touching(walk).within({0, slots_}); }

 private:
  DEVICE Span all_touching(Span walk) const {
    return Span{walk.begin - first_, walk.end - first_}.tiles<kStretchKeys>();
  }

  int first_;
  const int slots_;
};

// One step of that folding. Both softmaxes have weights of exactly exp(score - reference).
class Fold {
 public:
  // Adds `part` to `total`.
  DEVICE Fold(RowSoftmax& total, RowSoftmax part, float scale) : is_empty_(part.sum == 0) {
    const float top = fmaxf(fmaxf(total.reference, part.reference), RowSoftmax::kLowest);
    kept_ = fast_exp2(__fmul_rn(total.reference - top, scale));
    added_ = fast_exp2(__fmul_rn(part.reference - top, scale));
    if (!is_empty_) total = {top, (*this)(total.sum, part.sum)};
  }

  // Likewise for a column of their outputs. Another call may not visit a stretch in which the row sees
  // nothing.
  DEVICE float operator()(float total, float part) const {
    return is_empty_ ? total : fmaf(part, added_, fmaf(total, kept_, 0));
  }

 private:
  const bool is_empty_;
  float kept_, added_;
};

}  // namespace ad
