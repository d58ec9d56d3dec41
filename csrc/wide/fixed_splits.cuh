// How a query gets bitwise the same result in any batch, under `batch_invariant`.
//
// Its keys are cut into splits of a fixed size, counted from its sequence's first key. Each split has an
// online softmax of its own, in which no row affects another, and the results are folded together from first
// to last. One block may do all that, or many may each save a split for fold.cu: the arithmetic is the same.
#pragma once

#include "attention/split_kv.cuh"

namespace ad {

constexpr bool kInvariant = FIXED_SPLIT_KEYS > 0;
constexpr int kFixedSplitKeys = kInvariant ? FIXED_SPLIT_KEYS : 1;

// The keys of these queries, or the positions in their list once its runs are expanded.
DEVICE Span walk_of(const TiledArguments& tiled, const Sequence& sequence, Span queries) {
  return LISTED ? Span{0, tiled.lists.length * kIndexBlock} : sequence.keys_of(queries);
}

// A sequence's splits, numbered from the first that any of its queries reaches.
class FixedSplits {
 public:
  const int origin;

  DEVICE FixedSplits(const TiledArguments& tiled, const Sequence& sequence)
      : origin(LISTED ? 0 : sequence.first_valid_key(tiled.common.params)),
        first_(walk_of(tiled, sequence, {0, 1}).begin),
        capacity_(tiled.common.split.num_splits) {
    first_ -= u32(first_ - origin) % kFixedSplitKeys;
  }

  DEVICE Span operator[](int n) const {
    return {first_ + n * kFixedSplitKeys, first_ + (n + 1) * kFixedSplitKeys};
  }

  // This is false only if max_seqlen_k or max_seqlen_q is too small.
  DEVICE bool fit_workspace(Span walk) const { return all_touching(walk).end <= capacity_; }
  DEVICE Span touching(Span walk) const { return all_touching(walk).within({0, capacity_}); }

 private:
  DEVICE Span all_touching(Span walk) const {
    return Span{walk.begin - first_, walk.end - first_}.tiles<kFixedSplitKeys>();
  }

  int first_;
  const int capacity_;
};

// One step of the fold. Both softmaxes have weights of exactly exp(score - row_max).
class Fold {
 public:
  // Adds `partial` to `total`.
  DEVICE Fold(RowSoftmax& total, RowSoftmax partial, float scale) : is_empty_(partial.sum == 0) {
    const float top = fmaxf(fmaxf(total.row_max, partial.row_max), RowSoftmax::kLowest);
    kept_ = fast_exp2(__fmul_rn(total.row_max - top, scale));
    added_ = fast_exp2(__fmul_rn(partial.row_max - top, scale));
    if (!is_empty_) total = {top, (*this)(total.sum, partial.sum)};
  }

  // Likewise for a column of their outputs. An empty split must change no bit, as other calls may skip it.
  DEVICE float operator()(float total, float partial) const {
    return is_empty_ ? total : fmaf(partial, added_, fmaf(total, kept_, 0));
  }

 private:
  const bool is_empty_;
  float kept_, added_;
};

}  // namespace ad
