// The epilogue of the split-KV kernels. It combines the partial results of a block's warps, and then a
// sequence's splits. The last block to arrive does the latter, which saves a launch; clusters would too, but
// are no faster and need sm_90. Where the partial results are large, the host leaves them to combine.cu.
#pragma once

#include "attention/partial_row.cuh"

namespace ad {

// A warp's partial result in shared memory. Warps' results lie kWarpBytes apart or, if that is 0, end to end.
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

// Combines four columns of a row over kCount warps, where result_of(n) gives the n-th one's WarpResult.
template <int kCount, class ResultOf>
DEVICE void combine_warps(PartialRow& whole, ResultOf result_of, int row, int column, const Problem& s) {
  PartialRow partials[kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const auto& result = result_of(n);
    const RowSoftmax softmax = result.softmax[row];
    partials[n] = {softmax, softmax.rounding(exponent_scale(s)),
                   reinterpret_cast<const PartialRow::Sums&>(result.sum[row][column])};
  }
  whole.absorb<kCount>(partials, exponent_scale(s));
}

// Blocks count their arrivals in a word of the workspace. Zeroing it would take a launch, so the count is
// valid only while the word carries kTag: a block that finds no tag installs it, and the last to arrive
// removes it. Uninitialised memory would have to match the tag's 52 bits, NaNs that no arithmetic produces.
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
  DEVICE void combine(ResultOf result_of) const {
    const Split& split = args_.split;
    const Problem& s = args_.params.problem;
    __syncthreads();
    each_piece([&](int head_offset, int row, int column) {
      PartialRow whole;
      const auto of_head = [&](int n) -> auto& { return result_of(n * Work::kHeads + head_offset); };
      combine_warps<kWarps / Work::kHeads>(whole, of_head, row, column, s);
      if (work_.is_unsplit()) {
        finish(whole, head_offset, row, column);
      } else {
        whole.save(split,
                   partial_index(split, s, work_.split_index(), work_.first_head + head_offset,
                                 work_.first_row + row),
                   column);
      }
    });
    if (split.fused_combine && !work_.is_unsplit()) combine_splits();
    if (!split.fused_combine && work_.is_stream_k()) work_.publish_splits();
    __syncthreads();  // The next sequence reuses the warps' shared memory.
  }

 private:
  static constexpr int kLoadsInFlight = 16;
  static constexpr u64 kTag = 0x7fa5'ffc9'ffb3'7000, kCountBits = 0xfff;

  DEVICE bool keeps_count() const {
    return threadIdx.x == 0 && args_.split.fused_combine && !work_.is_unsplit();
  }
  DEVICE u64* word() const {
    return arrival_counters(args_.split) + (work_.sequence.index * args_.split.row_tiles + work_.row_tile);
  }

  // Divides the block's rows among its threads. Calls visit(KV head within the block, row, column).
  template <class Visit>
  DEVICE void each_piece(Visit visit) const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < work_.rows() * Work::kHeads * PartialRow::kInRow; i += THREADS) {
      const u32 head_row = i / PartialRow::kInRow;
      visit(head_row % Work::kHeads, head_row / Work::kHeads, i % PartialRow::kInRow * PartialRow::kColumns);
    }
  }

  DEVICE void finish(const PartialRow& whole, int head_offset, int row, int column) const {
    const Sequence& sequence = work_.sequence;
    whole.finish(args_, sequence.batch, work_.head(work_.first_head + head_offset, row),
                 sequence.q_first + work_.query(row), column);
  }

  DEVICE void combine_splits() const {
    __syncthreads();
    const u64 before = threadIdx.x == 0 ? count_arrival(word()) : 0;
    const Span splits = work_.splits();
    if (!__syncthreads_or(before == kTag + splits.size() - 1)) return;
    if (threadIdx.x == 0) *word() = 0;
    each_piece([&](int head_offset, int row, int column) {
      PartialRow whole;
      whole.gather<kLoadsInFlight>(args_, splits, 1, work_.first_head + head_offset, work_.first_row + row,
                                   column);
      finish(whole, head_offset, row, column);
    });
  }

  const SplitArguments& args_;
  const Work& work_;
  u64 found_ = 0;
};

}  // namespace ad
