// Split-KV attention for few queries: how the keys are shared out among blocks.
//
// A block serves one stream: a tile of the rows of one key head, or of a few neighbouring ones. Row r of a
// key head is query r / group of its query head r % group. The grid depends on no tensor's values, so a
// captured graph stays balanced while the lengths change.
#pragma once

#include "attention/softmax.cuh"

namespace ad {

// An item is one block's part of one sequence. These are a sequence's, unless the split is balanced.
DEVICE Span even_items(const Split& split, int index) {
  return {int(index * split.num_splits), int((index + 1) * split.num_splits)};
}

// The parts of a shared prefix lie behind all those of the sequences' own keys.
DEVICE Span prefix_items(const PrefixArguments& prefix, int index) {
  return {prefix.first_item + index * prefix.num_splits, prefix.first_item + (index + 1) * prefix.num_splits};
}

// Partial results are [item][key head][row], and not yet normalised.
DEVICE i64 slot_of_part(const Split& split, const Problem& s, int item, int kv_head, int row) {
  return (i64(item) * s.kv_heads + kv_head) * split.rows + row;
}
// A token outside every varlen sequence, or past max_seqlen_q, has none. The merge writes its output.
DEVICE bool has_slot(const SplitArguments& args, const Sequence& sequence, int query) {
  return sequence.index == sequence.batch && query < args.split.rows / args.params.problem.group;
}
DEVICE float* partial_sums(const Split& split, i64 slot) {
  return reinterpret_cast<float*>(split.workspace) + slot * kValueDim;
}
DEVICE RowSoftmax* partial_softmax(const Split& split, i64 slot) {
  return reinterpret_cast<RowSoftmax*>(split.workspace + split.softmaxes_at) + slot;
}
// With a fused merge, a word for each sequence and stream. Without, and if balanced, each sequence's items.
DEVICE u64* arrival_counters(const Split& split) {
  return reinterpret_cast<u64*>(split.workspace + split.counters_at);
}
DEVICE Span* items_to_merge(const Split& split) { return reinterpret_cast<Span*>(arrival_counters(split)); }

DEVICE Span visible_keys(const Sequence& sequence) { return sequence.q_len > 0 ? sequence.keys : Span{0, 0}; }

// A row of a key head, and the keys that it sees in one block.
struct GroupRow {
  int query, head;
  Span keys;
};

// One block's share. The sequences lie end to end on a line, measured in grains of kGrain keys, and the
// stream's blocks cut it into equal stretches. A gap before each sequence stands for the cost of starting it.
// Unless the split is balanced, each sequence is a line of its own, with no gap. A balanced split does the
// same where the lengths turn out so alike that no block then has more to do.
//
// With kSkipsKeys, those before `first_key` are left to others. The whole block must use it together.
template <int kRowCount, int kGrain, int kHeadCount, bool kMayBalance = true, bool kSkipsKeys = false>
class SplitWork {
 public:
  static constexpr int kRows = kRowCount, kHeads = kHeadCount;

  u32 stream;
  int first_head, first_row;
  int kv_head;  // This warp's.
  Sequence sequence;
  Span keys;

  DEVICE explicit SplitWork(const SplitArguments& args, int first_key = 0)
      : p_(args.params), split_(args.split), first_key_(first_key) {
    // Neighbouring blocks read the same keys of neighbouring heads, which usually share DRAM pages.
    const u32 row_tiles = (u32(split_.rows) + kRows - 1) / kRows;
    stream = blockIdx.x % split_.row_tiles;
    block_ = blockIdx.x / split_.row_tiles;
    first_head = stream / row_tiles * kHeads;
    first_row = stream % row_tiles * kRows;
    kv_head = first_head + (kHeads > 1 ? warp_index() % kHeads : 0);
    if (is_balanced()) {
      locate();
    } else {
      sequence.index = int(block_ / split_.num_splits) - 1;
    }
  }

  // Moves to the next sequence in which this block has rows and a part, if there is one.
  DEVICE bool advance() {
    while (!is_last_) {
      sequence = Sequence(p_, sequence.index + 1);
      const Span all = keys_to_share(sequence), grains = all.tiles<kGrain>();
      const bool on_line = is_balanced() && !even_parts_;
      const Span own = on_line ? take_from_line(grains) : take_even_part(grains);
      keys = all.within({(grains.begin + own.begin) * kGrain, (grains.begin + own.end) * kGrain});
      if (rows() > 0 && (!on_line || !own.empty())) return true;
    }
    return false;
  }

  DEVICE bool is_balanced() const { return kMayBalance && split_.stream_k; }
  DEVICE bool is_last() const { return is_last_; }
  // Whether this block has all of the sequence's keys.
  DEVICE bool is_whole() const { return is_whole_; }
  DEVICE int item() const { return block_ + (is_balanced() ? sequence.index : 0); }

  // All of the sequence's items.
  DEVICE Span items() const {
    const int index = sequence.index;
    if (!is_balanced()) return even_items(split_, index);
    if (even_parts_) return {int(index * (even_parts_ + 1)), int(index * (even_parts_ + 1) + even_parts_)};
    return {owner(line_.begin) + index, owner(line_.end - 1) + index + 1};
  }

  // Under a balanced split, combine.cu can't work those out for itself.
  DEVICE void tell_merge() const {
    const Span all = items();
    if (threadIdx.x == 0 && stream == 0 && item() == all.begin) items_to_merge(split_)[sequence.index] = all;
  }

  DEVICE int query(int row) const { return u32(first_row + row) / p_.problem.group; }
  DEVICE int head(int of_kv_head, int row) const {
    return of_kv_head * p_.problem.group + u32(first_row + row) % p_.problem.group;
  }
  // Those of this block's tile that exist.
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

  // These two return which of the sequence's grains this block takes, counted from the first.
  DEVICE Span take_even_part(Span grains) {
    const u32 parts = is_balanced() ? even_parts_ : split_.num_splits, part = block_ % parts;
    const u32 each = u32(grains.size()) / parts, extra = u32(grains.size()) % parts;
    is_last_ = true;
    is_whole_ = parts == 1;
    return {int(part * each + lesser(part, extra)), int((part + 1) * each + lesser(part + 1, extra))};
  }

  DEVICE Span take_from_line(Span grains) {
    line_ = {line_.end + gap(), line_.end + cost(grains)};
    const Span own = stretch_.within(line_);
    is_last_ = line_.end + gap() >= stretch_.end;
    is_whole_ = own.size() == line_.size();
    return {own.begin - line_.begin, own.end - line_.begin};
  }

  DEVICE int gap() const { return split_.switch_keys / kGrain; }
  // A sequence with no keys gets a grain too, so that some block writes its zeros.
  DEVICE int cost(Span grains) const { return gap() + greater(grains.size(), 1); }
  DEVICE u32 busy_blocks() const { return lesser(split_.num_splits, length_ / (split_.min_keys / kGrain)); }
  // The host sees to it that these products fit.
  DEVICE int edge(u32 block) const { return length_ * block / busy_blocks(); }
  DEVICE int owner(int grain) const { return ((grain + 1) * busy_blocks() - 1) / length_; }

  // Finds this block's stretch, and a sequence at or just before its start. Each thread measures a few.
  DEVICE void locate() {
    struct Notes {
      int warp_totals[kWarps];
      int index, position;
    };
    Notes& notes = shared_at<Notes>(shared_base());
    const int each = (u32(p_.problem.batch) + THREADS - 1) / THREADS, first = threadIdx.x * each;
    int own = 0;
#pragma unroll 1
    for (int index = first; index < lesser(first + each, p_.problem.batch); ++index)
      own += cost(keys_to_share(Sequence(p_, index)).template tiles<kGrain>());

    int end = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_index() >= distance) end += lower;
    }
    if (lane_index() == kWarpSize - 1) notes.warp_totals[threadIdx.x / kWarpSize] = end;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      length_ += notes.warp_totals[warp];
      if (warp < threadIdx.x / kWarpSize) end += notes.warp_totals[warp];
    }

    const u32 parts = busy_blocks() / p_.problem.batch;
    const auto is_too_long = [&] { return own - gap() > int(length_ / busy_blocks() * parts); };
    // The vote lets the compiler see a uniform branch.
    if (parts && !__any_sync(kAllLanes, __syncthreads_or(is_too_long()))) {
      even_parts_ = parts;
      sequence.index = int(block_ / parts) - 1;
      is_last_ = block_ >= parts * p_.problem.batch;
      return;
    }

    is_last_ = block_ >= busy_blocks();
    if (is_last_) return;
    stretch_ = {edge(block_), edge(block_ + 1)};
    if (Span{end - own, end}.contains(stretch_.begin)) {
      notes.index = first;
      notes.position = end - own;
    }
    __syncthreads();
    sequence.index = notes.index - 1;
    line_.end = notes.position;
    __syncthreads();  // The kernel's tiles take the notes' place.
  }

  const Params& p_;
  const Split& split_;
  const int first_key_;
  u32 block_;  // Within the stream.
  bool is_last_ = false, is_whole_ = false;
  // The rest is for a balanced split.
  u32 length_ = 0, even_parts_ = 0;
  Span stretch_ = {}, line_ = {};  // Where this block's share lies, and where the current sequence does.
};

}  // namespace ad
