// Loads one head's keys or values into tiles, from a dense, paged or 8-bit cache.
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
        rows_(rows_of<const KvElement>(kValues ? p.in.v : p.in.k, strides(), kPaged ? 0 : sequence.batch,
                                       kv_head, kPaged ? 0 : sequence.k_first)) {}

  // Fills a half-precision tile with the keys from `first` on.
  template <int kThreads, class Tile>
  DEVICE void load(const Tile& tile, int first, int thread = threadIdx.x) const {
    if constexpr (kQuantized) {
      each_row<Tile, kThreads>(
          first, thread,
          [&](int row, int chunk, int step, const KvElement* source, KeyPlace place, bool valid) {
            dequantize_row(tile, row, chunk, step, source, valid ? scale(place) : 0, valid);
          });
    } else {
      copy<kThreads>(tile, first, thread);
    }
  }

  // Starts copying them as they are stored.
  template <int kThreads, class Tile>
  DEVICE void copy(const Tile& tile, int first, int thread) const {
    if constexpr (kPaged) {
      each_row<Tile, kThreads>(
          first, thread, [&](int row, int chunk, int step, const KvElement* source, KeyPlace, bool valid) {
            copy_row_async<kWidth>(tile, row, chunk, step, chunk_of(source, chunk), valid);
          });
    } else {
      load_tile<kWidth, kThreads>(tile, rows_, first, valid_, thread);
    }
  }

  // Puts a key's scale in shared memory as a float, or zero; asynchronously if it is stored as one.
  DEVICE void copy_scale(u32 destination, KeyPlace place, bool valid) const {
    if (scale_dtype() == kFloat32) {
      copy_word_async(destination, static_cast<const float*>(scales()) + scale_index(place), valid);
    } else {
      shared_at<float>(destination) = valid ? scale(place) : 0;
    }
  }

  DEVICE i64 head_stride() const { return strides().head; }
  DEVICE const KvElement* dense_row(int key) const { return rows_[key]; }
  DEVICE const KvElement* paged_row(KeyPlace place) const {
    return rows_.first + (place.batch * strides().batch + place.row * strides().row);
  }
  static DEVICE const KvElement* chunk_of(const KvElement* row, int chunk) {
    return opaque(row + chunk * (kChunkBytes / sizeof(KvElement)));
  }

 private:
  DEVICE const Strides& strides() const { return kValues ? p_.problem.v : p_.problem.k; }
  DEVICE const void* scales() const { return kValues ? p_.in.v_scale : p_.in.k_scale; }
  DEVICE int scale_dtype() const { return kValues ? p_.problem.v_scale_dtype : p_.problem.k_scale_dtype; }
  DEVICE i64 scale_index(KeyPlace place) const {
    return (kValues ? p_.problem.v_scale : p_.problem.k_scale).offset(place.batch, kv_head_, place.row);
  }
  DEVICE float scale(KeyPlace place) const { return load_float(scales(), scale_dtype(), scale_index(place)); }

  template <class Tile, int kThreads, class Visit>
  DEVICE void each_row(int first, int thread, Visit visit) const {
    for_own_rows<Tile, kThreads>(thread, [&](int row, int chunk, int step) {
      const int key = first + row + step;
      const bool valid = valid_.contains(key);
      const KeyPlace place = place_of_key(p_, sequence_, key, valid);
      visit(row, chunk, step, kPaged ? paged_row(place) : rows_[first + row] + step * rows_.stride, place,
            valid);
    });
  }

  template <class Tile>
  static DEVICE void dequantize_row(const Tile& tile, int row, int chunk, int row_step,
                                    const KvElement* source, float scale, bool valid) {
    using Stored = Vector<KvElement, kChunkElements>;
#pragma unroll
    for (int step = 0; step < Tile::kChunks; step += Tile::kRun) {
      const bool real = valid && (chunk + step) * kChunkElements < kWidth;
      const Stored stored = real ? reinterpret_cast<const Stored*>(source)[chunk + step] : Stored{};
      Chunk converted;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        converted.word[i] =
            pack<Element>(to_float(stored.at[2 * i]) * scale, to_float(stored.at[2 * i + 1]) * scale);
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
