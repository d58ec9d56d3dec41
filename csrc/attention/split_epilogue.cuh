// The epilogue of the split-KV kernels: it merges the partial results of a block's warps, and then those of a
// sequence's blocks. The last block to arrive does the latter, which saves a launch; clusters would too, but
// are no faster and need sm_90. Where the parts are large, the host leaves them to combine.cu.
#pragma once

#include "attention/partial_row.cuh"

namespace ad {

// What a warp leaves in its kWarpBytes of shared memory, or in as few as it takes.
template <int kRows, int kPitch, int kWarpBytes = 0>
struct WarpResult {
  alignas(16) float sum[kRows][kPitch];
  RowSoftmax softmax[kRows];

  static DEVICE WarpResult& of(int warp) {
    constexpr int kBytes = kWarpBytes ? kWarpBytes : sizeof(WarpResult);
    static_assert(sizeof(WarpResult) <= kBytes && kWarps * kBytes <= SHARED_BYTES);
    return shared_at<WarpResult>(shared_base() + warp * kBytes);
  }
};

// Blocks count their arrivals in a word of scratch space. Clearing it beforehand would take a launch, so it
// counts only while it carries kTag: any block that finds it otherwise installs the tag, and the last to
// arrive removes it. No state outlives a call, and stray memory would have to equal the tag to mislead them:
// 52 bits of NaNs that no arithmetic produces.
template <class Work>
class SplitEpilogue {
 public:
  DEVICE SplitEpilogue(const SplitArguments& args, const Work& work) : args_(args), work_(work) {}

  // tag_counter() waits for this load, so other loads belong between the two.
  DEVICE void read_counter() {
    if (keeps_count()) found_ = *static_cast<volatile u64*>(word());
  }

  // If the swap fails, another block has installed the tag, which stays until this one has arrived.
  DEVICE void tag_counter() const {
    if (keeps_count() && (found_ & ~kCountBits) != kTag) atomicCAS(word(), found_, kTag);
  }

  // The whole block calls this, once each warp has written result_of(warp). Where warps copy as a team, CUDA
  // 13.0's racecheck reports false hazards across the first barrier, as it does for any kernel that uses
  // named barriers, writes, syncs and reads. test_blocks_never_join_stale_parts checks the results.
  template <class ResultOf>
  DEVICE void merge(ResultOf result_of) const {
    const Split& split = args_.split;
    const Problem& s = args_.params.problem;
    __syncthreads();
    each_piece([&](int team, int row, int column) {
      PartialRow parts[kSharers], whole;
#pragma unroll
      for (int n = 0; n < kSharers; ++n) {
        const auto& result = result_of(n * Work::kHeads + team);
        const RowSoftmax softmax = result.softmax[row];
        parts[n] = {softmax, softmax.rounding(exponent_scale(s)),
                    reinterpret_cast<const PartialRow::Sums&>(result.sum[row][column])};
      }
      whole.absorb<kSharers>(parts, exponent_scale(s));
      if (work_.is_whole()) {
        finish(whole, team, row, column);
      } else {
        whole.save(split,
                   slot_of_part(split, s, work_.item(), work_.first_head + team, work_.first_row + row),
                   column);
      }
    });
    if (split.fused_combine && !work_.is_whole()) merge_blocks();
    if (!split.fused_combine && work_.is_balanced()) work_.tell_merge();
    __syncthreads();  // The next sequence reuses the warps' shared memory.
  }

 private:
  static constexpr int kSharers = kWarps / Work::kHeads;  // The warps of one key head.
  static constexpr int kLoadsInFlight = 16;
  static constexpr u64 kTag = 0x7fa5'ffc9'ffb3'7000, kCountBits = 0xfff;

  DEVICE bool keeps_count() const {
    return threadIdx.x == 0 && args_.split.fused_combine && !work_.is_whole();
  }
  DEVICE u64* word() const {
    return arrival_counters(args_.split) + (work_.sequence.index * args_.split.row_tiles + work_.stream);
  }

  // Shares the block's rows among its threads. `team` counts key heads from the block's first.
  template <class Visit>
  DEVICE void each_piece(Visit visit) const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < work_.rows() * Work::kHeads * PartialRow::kInRow; i += THREADS) {
      const u32 line = i / PartialRow::kInRow;
      visit(line % Work::kHeads, line / Work::kHeads, i % PartialRow::kInRow * PartialRow::kColumns);
    }
  }

  DEVICE void finish(const PartialRow& whole, int team, int row, int column) const {
    const Sequence& sequence = work_.sequence;
    whole.finish(args_, sequence.batch, work_.head(work_.first_head + team, row),
                 sequence.q_first + work_.query(row), column);
  }

  DEVICE void merge_blocks() const {
    __syncthreads();
    const u64 before = threadIdx.x == 0 ? count_arrival(word()) : 0;
    const Span items = work_.items();
    if (!__syncthreads_or(before == kTag + items.size() - 1)) return;
    if (threadIdx.x == 0) *word() = 0;
    each_piece([&](int team, int row, int column) {
      PartialRow whole;
      whole.gather<kLoadsInFlight>(args_, items, 1, work_.first_head + team, work_.first_row + row, column);
      finish(whole, team, row, column);
    });
  }

  const SplitArguments& args_;
  const Work& work_;
  u64 found_ = 0;
};

}  // namespace ad
