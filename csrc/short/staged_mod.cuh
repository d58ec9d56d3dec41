// A ScoreMod whose bias and mask are staged in shared memory. They load one batch head ahead, and stay for as
// long as they are the same. Each warp copies and reads only its own rows, so no barrier is needed.
#pragma once

#include "attention/score_tensor.cuh"
#include "attention/score_tile.cuh"
#include "short/whole_rows.cuh"

namespace ad {

// Rows of odd lengths, such as 49 or 77, start anywhere. So each is copied from the 16-byte boundary before
// it, and read at its offset from there.
template <class T, int kLayout>
class StagedRows {
 public:
  static constexpr bool kStaged = kLayout == kAdjacentKeys || kLayout == kPairedKeys;
  // An odd count spreads successive rows over the banks.
  static constexpr int kChunks = (kLength * sizeof(T) / kChunkBytes + 1) | 1;
  static constexpr int kPitch = kChunks * kChunkBytes, kBytes = kStaged ? kLength * kPitch : 0;

  DEVICE StagedRows(u32 base, int first_query) : base_(base), first_query_(first_query) {}

  // The warp must be done with the rows that were there.
  DEVICE void load(const void* data, const ScoreStrides& strides, const Problem& s, const BatchHead& work) {
    if constexpr (kStaged) {
      const T* plane =
          static_cast<const T*>(data) + work.sequence.batch * strides.batch + work.head * strides.head;
      if (plane == plane_) return;
      plane_ = plane;
      const u8* end =
          end_of_chunks(static_cast<const T*>(data), strides, {s.batch, s.heads, s.q_rows, s.k_rows});
      __syncwarp();
#pragma unroll
      for (int r = 0; r < Scores::kLaneRows; ++r) {
        const int query = first_query_ + lane_row(r);
        const bool exists = query < work.sequence.q_len;
        // A broadcast row is copied once for each warp. More reads of it would queue in the L2 cache.
        const int place = exists && strides.query == 0 ? first_query_ : query;
        const T* row = plane + query * strides.query;
        const u32 destination = base_ + place * kPitch;
        if (place == query) copy_row(destination, row, exists ? work.sequence.k_len * sizeof(T) : 0, end);
        lane_start_[r] = destination + lead_of(row) + lane_column() * sizeof(T);
      }
    }
  }

  template <int kCount>
  DEVICE u32 read(ScoreIndex at) const {
    constexpr int kSize = kCount * sizeof(T);
    using Bits = Either<kSize == 1, u8, Either<kSize == 2, u16, u32>>;
    return shared_at<Bits>(lane_start_[at.query_step / Scores::row_step(1)] + at.key_step * sizeof(T));
  }

 private:
  static DEVICE int lead_of(const T* row) { return reinterpret_cast<u64>(row) % kChunkBytes; }

  // A quad of lanes copies a row, with zeros after it. The tensor's whole chunks stop at `end`.
  static DEVICE void copy_row(u32 destination, const T* row, int bytes, const u8* end) {
    constexpr int kQuadBytes = 4 * kChunkBytes;
    const u8* source = reinterpret_cast<const u8*>(row) - lead_of(row);
    const int size = bytes ? lead_of(row) + bytes : 0, own = lane_index() % 4 * kChunkBytes;
    // memcheck counts a partial cp.async as a whole chunk, so the tensor's last chunk is copied by bytes.
    const bool overhangs = bytes && source + size > end;
    const int by_bytes = overhangs ? size - size % kChunkBytes : -1;
#pragma unroll
    for (int step = 0; step < kPitch; step += kQuadBytes) {
      const int at = own + step;
      if ((step + kQuadBytes <= kPitch || at < kPitch) && at != by_bytes)
        Copy::part(destination + at, source + at, clamp(size - at, 0, kChunkBytes));
    }
    if (overhangs) copy_bytes(destination + by_bytes, source + by_bytes, size - by_bytes);
  }

  // The quad fills one chunk, a word to each lane.
  static DEVICE void copy_bytes(u32 destination, const u8* source, int bytes) {
    const int first = lane_index() % 4 * sizeof(u32);
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < sizeof(u32); ++i)
      word |= load_or_zero<1>(source + first + i, first + i < bytes) << 8 * i;
    shared_at<u32>(destination + first) = word;
  }

  const u32 base_;
  const int first_query_;
  const T* plane_ = nullptr;
  u32 lane_start_[Scores::kLaneRows] = {};
};

struct StagedPlanes {
  using Bias = StagedRows<BiasElement, kBiasLayout>;
  using Mask = StagedRows<u8, kMaskLayout>;
  static constexpr int kBytes = Bias::kBytes + Mask::kBytes;

  Bias bias;
  Mask mask;

  DEVICE StagedPlanes(u32 base, int first_query)
      : bias(base, first_query), mask(base + Bias::kBytes, first_query) {}

  DEVICE void load(const Params& p, const BatchHead& work) {
    bias.load(p.in.bias, p.problem.bias, p.problem, work);
    mask.load(p.in.mask, p.problem.mask, p.problem, work);
  }
};

// Where keys are not adjacent in memory, it reads them as any ScoreMod does.
class StagedMod : public ScoreMod<> {
 public:
  DEVICE StagedMod(const Params& p, const BatchHead& work, const StagedPlanes& planes)
      : ScoreMod(p, work.sequence, work.head), planes_(planes) {}

  template <int kCount = 1>
  DEVICE u32 load_bias(ScoreIndex at) const {
    return StagedPlanes::Bias::kStaged ? planes_.bias.read<kCount>(at) : ScoreMod::load_bias<kCount>(at);
  }

  DEVICE bool mask(ScoreIndex at) const {
    return StagedPlanes::Mask::kStaged ? planes_.mask.read<1>(at) : ScoreMod::mask(at);
  }

 private:
  const StagedPlanes& planes_;
};

using StagedTile = ScoreTile<Scores, false, StagedMod>;

}  // namespace ad
