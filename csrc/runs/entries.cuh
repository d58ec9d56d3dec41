// Reads kv_indices.
#pragma once

#include "attention/sequence.cuh"

namespace ad {

// The run at one position of a query's list, which may be any number.
DEVICE i64 listed_run(const KeyLists& lists, const Sequence& sequence, int kv_head, int query, int position) {
  const ScoreStrides& s = lists.strides;
  const i64 list = sequence.batch * s.batch + kv_head * s.head + (sequence.q_first + query) * s.query;
  return load_integer(lists.indices, lists.dtype, list + position * s.key);
}

}  // namespace ad
