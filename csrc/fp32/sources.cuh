// The rows of one head in global memory, as products read them.
//
// A row outside the valid span reads as the nearest valid one. Its scores are hidden anyway, and so padding,
// which may hold NaN, is never touched and no load needs a predicate. The span must not be empty.
#pragma once

#include "attention/kv_source.cuh"

namespace ad {

template <class T, int kWidth_>
struct SourceRow {
  static constexpr int kWidth = kWidth_;

  const T* start;
  float scale;  // Used only with an 8-bit cache.

  // Four elements, converted only on use, so that nothing waits for the load before then.
  struct Piece {
    Vector<T, 4> stored;
    float scale;

    DEVICE float operator[](int i) const {
      return sizeof(T) == 1 ? to_float(stored.at[i]) * scale : to_float(stored.at[i]);
    }
  };

  // Columns past the row's end, which can only be if kSpan doesn't divide it, are zeros.
  template <int kSpan>
  DEVICE Piece load(int column) const {
    using Stored = Vector<T, 4>;
    return {
        kWidth % kSpan == 0 || column < kWidth ? *reinterpret_cast<const Stored*>(start + column) : Stored{},
        scale};
  }
};

template <class T, int kWidth>
struct DenseSource {
  using Row = SourceRow<T, kWidth>;

  Rows<const T> rows;
  int count;

  DEVICE DenseSource(const void* data, const Strides& strides, const Sequence& sequence, int head)
      : rows(sequence.q_rows<const T>(data, strides, head)), count(sequence.q_len) {}

  DEVICE Row operator[](int query) const { return {rows[lesser(query, count - 1)], 1}; }
};

using QueryRows = DenseSource<Element, kHeadDim>;
using OutputRows = DenseSource<Element, kValueDim>;

template <bool kValues>
struct CacheSource : KvSource<kValues> {
  using Row = SourceRow<KvElement, KvSource<kValues>::kWidth>;

  DEVICE KeyPlace nearest(int key) const {
    return this->place(clamp(key, this->valid.begin, this->valid.end - 1));
  }
  DEVICE const KvElement* start(KeyPlace place) const { return this->origin() + this->offset(place); }

  DEVICE Row operator[](int key) const {
    const KeyPlace place = nearest(key);
    return {start(place), this->scale(place)};
  }
};

using KeyRows = CacheSource<false>;
using ValueRows = CacheSource<true>;

}  // namespace ad
