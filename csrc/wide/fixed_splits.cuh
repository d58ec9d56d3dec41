// How a query gets bitwise the same result in any batch, under `batch_invariant`.
//
// This is split-KV with splits of a fixed size, counted from the sequence's first valid key. Each split has
// its own online softmax, in which each row decides alone when to rescale. The splits are combined ("folded")
// from first to last, with the same arithmetic whether one block computes them all or fold.cu combines them.
#pragma once

#include "attention/split_kv.cuh"

namespace ad {

constexpr bool kInvariant = FIXED_SPLIT_KEYS > 0;
constexpr int kFixedSplitKeys = kInvariant ? FIXED_SPLIT_KEYS : 1;

// The range of keys that these queries see or, with kv_indices, of positions in a list with its runs
// expanded.
DEVICE Span walk_of(const TiledArguments& tiled, const Sequence& sequence, Span queries) {
  return LISTED ? Span{0, tiled.lists.length * kIndexBlock} : sequence.keys_of(queries);
}

// A sequence's splits, numbered from the first that any of its queries reaches.
class FixedSplits {
 public:
  const int origin;  // Splits begin at multiples of kFixedSplitKeys from this key.

  DEVICE FixedSplits(const TiledArguments& tiled, const Sequence& sequence)
      : origin(LISTED ? 0 : sequence.first_valid_key(tiled.common.params)),
        first_(walk_of(tiled, sequence, {0, 1}).begin),
        capacity_(tiled.common.split.num_splits) {
    first_ -= u32(first_ - origin) % kFixedSplitKeys;
  }

  DEVICE Span operator[](int n) const {
    return {first_ + n * kFixedSplitKeys, first_ + (n + 1) * kFixedSplitKeys};
  }

  // The splits fit unless the caller's max_seqlen_k or max_seqlen_q is too small.
  DEVICE bool fit_workspace(Span walk) const { return all_touching(walk).end <= capacity_; }
  DEVICE Span touching(Span walk) const { return all_touching(walk).within({0, capacity_}); }

 private:
  DEVICE Span all_touching(Span walk) const {
    return Span{walk.begin - first_, walk.end - first_}.tiles<kFixedSplitKeys>();
  }

  int first_;
  const int capacity_;
};

// Combines one split with the total so far. Both must have weights of exactly exp(score - row_max).
class Fold {
 public:
  // Updates the row maximum and the sum in `total`.
  DEVICE Fold(RowSoftmax& total, RowSoftmax partial, float scale) : is_empty_(partial.sum == 0) {
    const float top = fmaxf(fmaxf(total.row_max, partial.row_max), RowSoftmax::kLowest);
    kept_ = fast_exp2(__fmul_rn(total.row_max - top, scale));
    added_ = fast_exp2(__fmul_rn(partial.row_max - top, scale));
    if (!is_empty_) total = {top, (*this)(total.sum, partial.sum)};
  }

  // Combines one element of the output. An empty split must change no bit, as other calls may skip it.
  DEVICE float operator()(float total, float partial) const {
    return is_empty_ ? total : fmaf(partial, added_, fmaf(total, kept_, 0));
  }

 private:
  const bool is_empty_;
  float kept_, added_;
};

}  // namespace ad
