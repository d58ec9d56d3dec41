// Loads one head's keys or values into half-precision tiles, from a dense, paged or 8-bit cache.
#pragma once

#include "primitives/tiles.cuh"

namespace ad {

template <bool kValues>
class KvSource {
 public:
  static constexpr int kWidth = kValues ? kValueDim : kHeadDim;

  // Keys outside `valid` are never read.
  DEVICE KvSource(const Params& p, const Sequence& sequence, int kv_head, Span valid)
      : p_(p),
        sequence_(sequence),
        kv_head_(kv_head),
        valid_(valid),
        rows_(rows_of<const KvElement>(kValues ? p.in.v : p.in.k, strides(), kPaged ? 0 : sequence.batch, kv_head,
                                       kPaged ? 0 : sequence.k_first)) {}

  template <int kThreads, class Tile>
  DEVICE void load(const Tile& tile, int first) const {
    for_own_rows<Tile, kThreads>(threadIdx.x, [&](int row, int chunk, int step) {
      const int key = first + row + step;
      const bool valid = valid_.contains(key);
      const KeyPlace place = valid ? place_of_key(p_, sequence_, key) : KeyPlace{};
      const KvElement* source =
          kPaged ? rows_[place.row] + place.batch * strides().batch : rows_[first + row] + step * rows_.stride;
      if constexpr (kQuantized) {
        dequantize_row(tile, row, chunk, step, source, valid ? scale(place) : 0, valid);
      } else {
        copy_row_async<kWidth>(tile, row, chunk, step, source, valid);
      }
    });
  }

  DEVICE const KvElement* row(KeyPlace place) const {
    return kPaged ? rows_[place.row] + place.batch * strides().batch : rows_[place.row - sequence_.k_first];
  }

  DEVICE float scale(KeyPlace place) const {
    const Problem& s = p_.problem;
    const i64 index = (kValues ? s.v_scale : s.k_scale).offset(place.batch, kv_head_, place.row);
    return load_float(kValues ? p_.in.v_scale : p_.in.k_scale, kValues ? s.v_scale_dtype : s.k_scale_dtype, index);
  }

 private:
  DEVICE const Strides& strides() const { return kValues ? p_.problem.v : p_.problem.k; }

  template <class Tile>
  static DEVICE void dequantize_row(const Tile& tile, int row, int chunk, int row_step, const KvElement* source,
                                    float scale, bool valid) {
    using Stored = Vector<KvElement, kChunkElements>;
#pragma unroll
    for (int step = 0; step < Tile::kChunks; step += Tile::kRun) {
      const bool real = valid && (chunk + step) * kChunkElements < kWidth;
      const Stored stored = real ? reinterpret_cast<const Stored*>(source)[chunk + step] : Stored{};
      Chunk converted;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        converted.word[i] = pack<Element>(to_float(stored.at[2 * i]) * scale, to_float(stored.at[2 * i + 1]) * scale);
      }
      shared_at<Chunk>(tile.address(row, chunk, row_step, step)) = converted;
    }
  }

  const Params& p_;
  const Sequence& sequence_;
  const int kv_head_;
  const Span valid_;
  const Rows<const KvElement> rows_;
};

using KeySource = KvSource<false>;
using ValueSource = KvSource<true>;

}  // namespace ad
