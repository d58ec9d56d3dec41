// Split-KV attention for few queries: how the keys are divided among blocks, and the workspace's layout.
//
// A block serves one row tile: some rows of one KV head, or of a few adjacent ones. Row r of a KV head is
// query r / group of its query head r % group. The grid depends on no tensor's values, so a captured CUDA
// graph stays balanced while the lengths change.
#pragma once

#include "attention/softmax.cuh"

namespace ad {

// The indices of a sequence's splits in the workspace, unless the kernel uses Stream-K.
DEVICE Span splits_of(const Split& split, int index) {
  return {int(index * split.num_splits), int((index + 1) * split.num_splits)};
}

// The splits of a shared prefix come after all those of the sequences' own keys.
DEVICE Span prefix_splits(const PrefixArguments& prefix, int index) {
  return {prefix.first_split + index * prefix.num_splits,
          prefix.first_split + (index + 1) * prefix.num_splits};
}

// Partial results are laid out as [split][KV head][row], and are not yet normalised.
DEVICE i64 partial_index(const Split& split, const Problem& s, int split_index, int kv_head, int row) {
  return (i64(split_index) * s.kv_heads + kv_head) * split.rows + row;
}
// A token outside every varlen sequence, or past max_seqlen_q, has none. combine.cu writes its output.
DEVICE bool has_partial_row(const SplitArguments& args, const Sequence& sequence, int query) {
  return sequence.index == sequence.batch && query < args.split.rows / args.params.problem.group;
}
DEVICE float* partial_sums(const Split& split, i64 index) {
  return reinterpret_cast<float*>(split.workspace) + index * kValueDim;
}
DEVICE RowSoftmax* partial_softmax(const Split& split, i64 index) {
  return reinterpret_cast<RowSoftmax*>(split.workspace + split.softmaxes_at) + index;
}
// A fused combine keeps a counter here for each sequence and row tile, and Stream-K without one keeps Spans.
DEVICE u64* arrival_counters(const Split& split) {
  return reinterpret_cast<u64*>(split.workspace + split.counters_at);
}
DEVICE Span* splits_to_combine(const Split& split) {
  return reinterpret_cast<Span*>(arrival_counters(split));
}

DEVICE Span visible_keys(const Sequence& sequence) { return sequence.q_len > 0 ? sequence.keys : Span{0, 0}; }

// A row of a KV head, and the keys that it sees in one block.
struct GroupRow {
  int query, head;
  Span keys;
};

// One block's share of the keys. Plain split-KV cuts each sequence into num_splits equal splits.
//
// Stream-K (Osama et al., 2023) lays all sequences end to end, counted in iterations of kTileKeys keys, and
// gives each block an equal range of those. switch_iters() idle iterations before each sequence stand for the
// cost of starting it. It falls back to equal splits if that gives no block more to do.
//
// With kSkipsKeys, the keys before `first_key` are left out. The whole block must use this class together.
template <int kRowCount, int kTileKeys, int kHeadCount, bool kMayStreamK = true, bool kSkipsKeys = false>
class SplitWork {
 public:
  static constexpr int kRows = kRowCount, kHeads = kHeadCount;

  u32 row_tile;
  int first_head, first_row;
  int kv_head;  // This warp's.
  Sequence sequence;
  Span keys;

  DEVICE explicit SplitWork(const SplitArguments& args, int first_key = 0)
      : p_(args.params), split_(args.split), first_key_(first_key) {
    // Neighbouring blocks read the same keys of neighbouring heads, which usually share DRAM pages.
    const u32 row_tiles = (u32(split_.rows) + kRows - 1) / kRows;
    row_tile = blockIdx.x % split_.row_tiles;
    block_ = blockIdx.x / split_.row_tiles;
    first_head = row_tile / row_tiles * kHeads;
    first_row = row_tile % row_tiles * kRows;
    kv_head = first_head + (kHeads > 1 ? warp_index() % kHeads : 0);
    if (is_stream_k()) {
      locate();
    } else {
      sequence.index = int(block_ / split_.num_splits) - 1;
    }
  }

  // Moves to the next sequence in which this block has rows and keys, if there is one.
  DEVICE bool advance() {
    while (!is_last_) {
      sequence = Sequence(p_, sequence.index + 1);
      const Span all = keys_to_share(sequence), tiles = all.tiles<kTileKeys>();
      const bool streams_k = is_stream_k() && !even_splits_;
      const Span own = streams_k ? take_stream_k_share(tiles) : take_even_split(tiles);
      keys = all.within({(tiles.begin + own.begin) * kTileKeys, (tiles.begin + own.end) * kTileKeys});
      if (rows() > 0 && (!streams_k || !own.empty())) return true;
    }
    return false;
  }

  DEVICE bool is_stream_k() const { return kMayStreamK && split_.stream_k; }
  DEVICE bool is_last() const { return is_last_; }
  // Whether this block has all of the sequence's keys.
  DEVICE bool is_unsplit() const { return is_unsplit_; }
  DEVICE int split_index() const { return block_ + (is_stream_k() ? sequence.index : 0); }

  // The indices of all of the sequence's splits.
  DEVICE Span splits() const {
    const int index = sequence.index;
    if (!is_stream_k()) return splits_of(split_, index);
    if (even_splits_)
      return {int(index * (even_splits_ + 1)), int(index * (even_splits_ + 1) + even_splits_)};
    return {owner(sequence_iters_.begin) + index, owner(sequence_iters_.end - 1) + index + 1};
  }

  // With Stream-K, combine.cu can't work those out for itself.
  DEVICE void publish_splits() const {
    const Span all = splits();
    if (threadIdx.x == 0 && row_tile == 0 && split_index() == all.begin)
      splits_to_combine(split_)[sequence.index] = all;
  }

  DEVICE int query(int row) const { return u32(first_row + row) / p_.problem.group; }
  DEVICE int head(int of_kv_head, int row) const {
    return of_kv_head * p_.problem.group + u32(first_row + row) % p_.problem.group;
  }
  // How many rows of this block's tile exist.
  DEVICE int rows() const {
    const int all = lesser(split_.rows, lesser(sequence.q_len, split_.rows) * p_.problem.group);
    return lesser(all - first_row, kRows);
  }

  // One of this warp's rows. A row that does not exist repeats the first one.
  DEVICE GroupRow row(int index) const {
    index = index < rows() ? index : 0;
    return {query(index), head(kv_head, index),
            sequence.keys_of({query(index), query(index) + 1}).within(keys)};
  }
  DEVICE const Sequence& sequence_of(const GroupRow&) const { return sequence; }

 private:
  DEVICE Span keys_to_share(const Sequence& of) const {
    return kSkipsKeys ? visible_keys(of).within({first_key_, kFar}) : visible_keys(of);
  }

  // These two return which of the sequence's tiles this block takes, counted from the first.
  DEVICE Span take_even_split(Span tiles) {
    const u32 num_splits = is_stream_k() ? even_splits_ : split_.num_splits, split = block_ % num_splits;
    const u32 each = u32(tiles.size()) / num_splits, extra = u32(tiles.size()) % num_splits;
    is_last_ = true;
    is_unsplit_ = num_splits == 1;
    return {int(split * each + lesser(split, extra)), int((split + 1) * each + lesser(split + 1, extra))};
  }

  DEVICE Span take_stream_k_share(Span tiles) {
    sequence_iters_ = {sequence_iters_.end + switch_iters(), sequence_iters_.end + cost(tiles)};
    const Span own = block_iters_.within(sequence_iters_);
    is_last_ = sequence_iters_.end + switch_iters() >= block_iters_.end;
    is_unsplit_ = own.size() == sequence_iters_.size();
    return {own.begin - sequence_iters_.begin, own.end - sequence_iters_.begin};
  }

  DEVICE int switch_iters() const { return split_.switch_keys / kTileKeys; }
  // A sequence with no keys gets an iteration too, so that some block writes its zeros.
  DEVICE int cost(Span tiles) const { return switch_iters() + greater(tiles.size(), 1); }
  DEVICE u32 busy_blocks() const {
    return lesser(split_.num_splits, total_iters_ / (split_.min_keys / kTileKeys));
  }
  // The host ensures that these products don't overflow.
  DEVICE int first_iter(u32 block) const { return total_iters_ * block / busy_blocks(); }
  DEVICE int owner(int iter) const { return ((iter + 1) * busy_blocks() - 1) / total_iters_; }

  // Finds this block's iterations, and the sequence to start searching from, by a prefix sum over the batch.
  DEVICE void locate() {
    struct Scan {
      int warp_totals[kWarps];
      int index, position;
    };
    Scan& scan = shared_at<Scan>(shared_base());
    const int each = (u32(p_.problem.batch) + THREADS - 1) / THREADS, first = threadIdx.x * each;
    int own = 0;
#pragma unroll 1
    for (int index = first; index < lesser(first + each, p_.problem.batch); ++index)
      own += cost(keys_to_share(Sequence(p_, index)).template tiles<kTileKeys>());

    int end = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_index() >= distance) end += lower;
    }
    if (lane_index() == kWarpSize - 1) scan.warp_totals[threadIdx.x / kWarpSize] = end;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      total_iters_ += scan.warp_totals[warp];
      if (warp < threadIdx.x / kWarpSize) end += scan.warp_totals[warp];
    }

    const u32 num_splits = busy_blocks() / p_.problem.batch;
    const auto is_too_long = [&] {
      return own - switch_iters() > int(total_iters_ / busy_blocks() * num_splits);
    };
    // The vote lets the compiler see a uniform branch.
    if (num_splits && !__any_sync(kAllLanes, __syncthreads_or(is_too_long()))) {
      even_splits_ = num_splits;
      sequence.index = int(block_ / num_splits) - 1;
      is_last_ = block_ >= num_splits * p_.problem.batch;
      return;
    }

    is_last_ = block_ >= busy_blocks();
    if (is_last_) return;
    block_iters_ = {first_iter(block_), first_iter(block_ + 1)};
    if (Span{end - own, end}.contains(block_iters_.begin)) {
      scan.index = first;
      scan.position = end - own;
    }
    __syncthreads();
    sequence.index = scan.index - 1;
    sequence_iters_.end = scan.position;
    __syncthreads();  // The kernel's tiles overwrite the scan.
  }

  const Params& p_;
  const Split& split_;
  const int first_key_;
  u32 block_;  // Among the blocks of this row tile.
  bool is_last_ = false, is_unsplit_ = false;
  // The rest is for Stream-K.
  u32 total_iters_ = 0, even_splits_ = 0;
  Span block_iters_ = {}, sequence_iters_ = {};
};

}  // namespace ad
