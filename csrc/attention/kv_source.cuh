// Where one head's keys or values lie, in a dense, paged or 8-bit cache.
#pragma once

#include "attention/sequence.cuh"

namespace ad {

// Where a key lies in k, v and their scales: its page or batch row, and its row there.
struct KeyPlace {
  int batch, row;
};

DEVICE int page_index_of(const Problem& s, int key) { return key / s.page_keys; }

// Loads the page number without using it, so that the load's latency is hidden until checked() clamps it.
DEVICE KeyPlace unchecked_place(const Params& p, const Sequence& sequence, int key, bool valid) {
  if constexpr (!kPaged) return {sequence.batch, sequence.k_first + key};
  const TypedStrides& table = p.problem.block_table;
  const int slot = page_index_of(p.problem, key);
  const i64 entry = sequence.batch * table.outer + slot * table.inner;
  const u32* low_word =
      static_cast<const u32*>(p.in.block_table) + (table.dtype == kInt64 ? 2 * entry : entry);
  return {int(load_or_zero<sizeof(u32)>(low_word, valid)), key - slot * p.problem.page_size};
}

DEVICE KeyPlace checked(const Problem& s, KeyPlace place) {
  return {kPaged ? int(lesser<u32>(place.batch, s.pages - 1)) : place.batch, place.row};
}

template <bool kValues>
struct KvSource {
  static constexpr int kWidth = kValues ? kValueDim : kHeadDim;

  const Params& p;
  const Sequence& sequence;
  const int kv_head;
  const Span valid;  // Other keys are never read.
  // The sequence's rows or, if the cache is paged, those of page 0.
  const Rows<const KvElement> rows = {origin() + offset(kPaged ? KeyPlace{} : place(0)), strides().row};

  DEVICE KeyPlace place(int key, bool wanted = true) const {
    return checked(p.problem, unchecked_place(p, sequence, key, wanted));
  }

  DEVICE const Strides& strides() const { return kValues ? p.problem.v : p.problem.k; }
  DEVICE const KvElement* origin() const { return static_cast<const KvElement*>(kValues ? p.in.v : p.in.k); }
  DEVICE i64 offset(KeyPlace place) const { return offset_of(strides(), place.batch, kv_head, place.row); }
  DEVICE const KvElement* row(KeyPlace place) const {
    if constexpr (!kPaged) return rows[place.row - sequence.k_first];
    return rows.first + (place.batch * strides().batch + place.row * strides().row);
  }

  DEVICE const void* scales() const { return kValues ? p.in.v_scale : p.in.k_scale; }
  DEVICE int scale_dtype() const { return kValues ? p.problem.v_scale_dtype : p.problem.k_scale_dtype; }
  DEVICE i64 scale_index(KeyPlace place) const {
    return offset_of(kValues ? p.problem.v_scale : p.problem.k_scale, place.batch, kv_head, place.row);
  }
  DEVICE float scale(KeyPlace place) const {
    return kQuantized ? load_float(scales(), scale_dtype(), scale_index(place)) : 1;
  }
};

using KeySource = KvSource<false>;
using ValueSource = KvSource<true>;

}  // namespace ad
