// The gradient of the bias, which is dS. It goes to contiguous planes of queries by keys.
#pragma once

#include "short/whole_rows.cuh"

namespace ad {

using WeightTile = SharedTile<kLength, kLength>;

class BiasGradient {
 public:
  // kByBatchHead writes a plane for each batch head, in the bias's dtype. With kByBlock, a block stays on one
  // head, sums its batch rows in registers, and writes one float32 plane. The host sums those in order.
  enum Planes { kNone, kByBatchHead, kByBlock };
  static constexpr int kPlanes = BIAS_GRADIENT;

  DEVICE BiasGradient(const ShortBackwardArguments& args, int first_query)
      : problem_(args.params.problem), data_(args.d_bias), first_query_(first_query) {
    sum_.clear();
  }

  // Takes the gradient with respect to the scores after softcap and bias.
  DEVICE void add(const Scores& d_scores, const BatchHead& work) {
    if constexpr (kPlanes == kByBlock)
      Scores::each([&](int r, int c) { sum_.at(r, c) += d_scores.at(r, c); });
    if constexpr (kPlanes == kByBatchHead && !kCopiesTile) store(d_scores, rows<BiasElement>(plane_of(work)));
  }

  // Takes the gradient with respect to q.k, once the warp has put its rows in the tile.
  DEVICE void copy(const WeightTile& tile, const BatchHead& work) const {
    if constexpr (kPlanes == kByBatchHead && kCopiesTile) copy_rows(tile, rows<Element>(plane_of(work)));
  }

  DEVICE void finish() const {
    if constexpr (kPlanes == kByBlock) store(sum_, rows<float>(blockIdx.x));
  }

 private:
  // In this case the two gradients are the same, and copying from the tile gives coalesced stores.
  static constexpr bool kCopiesTile = kSame<BiasElement, Element> && !kHasSoftcap;
  static constexpr int kRun = BIAS_GRADIENT_RUN;  // Every row is made of aligned runs of so many keys.

  DEVICE i64 plane_of(const BatchHead& work) const {
    return i64(work.sequence.batch) * problem_.heads + work.head;
  }

  template <class T>
  DEVICE Rows<T> rows(i64 plane) const {
    return {static_cast<T*>(data_) + (plane * problem_.q_rows + first_query_) * problem_.k_rows,
            problem_.k_rows};
  }

  template <class T>
  DEVICE void store(const Scores& values, const Rows<T>& target) const {
    Scores::each([&](int r, int c) {
      if (first_query_ + lane_row(r) < problem_.q_rows && lane_column(c) < problem_.k_rows) {
        target[lane_row(r)][lane_column(c)] = from_float<T>(values.at(r, c));
      }
    });
  }

  DEVICE void copy_rows(const WeightTile& tile, const Rows<Element>& target) const {
    using Run = Vector<Element, kRun>;
    constexpr int kRuns = kLength / kRun;
    constexpr int kRowLanes = kRuns > 16 ? 32 : kRuns > 8 ? 16 : kRuns > 4 ? 8 : kRuns > 2 ? 4 : 2;
    constexpr int kRowsAtOnce = kWarpSize / kRowLanes, kKeysAtOnce = kRowLanes * kRun;
    const int own_row = lane_index() / kRowLanes, own_key = lane_index() % kRowLanes * kRun;
    Element* row = target[own_row] + own_key;
    __syncwarp();
#pragma unroll 4
    for (int step = 0; step < kWarpRows; step += kRowsAtOnce) {
      const int query = first_query_ + own_row + step;
#pragma unroll
      for (int key_step = 0; key_step < kLength; key_step += kKeysAtOnce) {
        const u32 address = tile.address(query, own_key / kChunkElements, 0, key_step / kChunkElements) +
                            own_key % kChunkElements * sizeof(Element);
        if (query < problem_.q_rows && own_key + key_step < problem_.k_rows) {
          *reinterpret_cast<Run*>(row + key_step) = shared_at<Run>(address);
        }
      }
      row += kRowsAtOnce * target.stride;
    }
  }

  const Problem& problem_;
  void* const data_;
  const int first_query_;
  Scores sum_;
};

}  // namespace ad
