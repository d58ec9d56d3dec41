// What the two kernels of select_keys() share: how lists are numbered, and which keys each may hold.
//
// Each list has a row of scores. Without weights, a KV head's rows form a band, ordered by batch row, query
// and head of the GQA group. With weights there is one band, with a row for each query. The workspace holds
// some rows of some bands, as integers that are ordered like the scores. Each is the largest of kPool keys,
// which lie in one run of index_block keys.
#pragma once

#include "attention/sequence.cuh"

namespace ad {

constexpr int kPool = POOL;

// A NaN counts as infinity, and both zeros are equal. No result is 0.
DEVICE u32 ordered(float score) {
  const u32 bits = __float_as_uint(fminf(score, infinity()) + 0.0f);
  return bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}

struct Selector {
  const SelectArguments& args;
  const Sequence sequence;

  // The keys that any of the queries up to this one sees.
  DEVICE Span keys_of(int query) const {
    const SelectProblem& s = args.select;
    if (!s.causal) return sequence.keys;
    const int offset =
        s.has_offset ? sequence.offset : greater(sequence.keys.end * s.stride - sequence.q_len, 0);
    return {sequence.keys.begin, lesser(sequence.keys.end, greater(query + offset + 1, 0) / s.by_stride)};
  }

  DEVICE Span runs_of(Span keys) const {
    const Divisor by_run = args.select.by_index_block;
    return keys.empty() ? Span{0, 0} : Span{keys.begin / by_run, (keys.end - 1) / by_run + 1};
  }
};

}  // namespace ad
