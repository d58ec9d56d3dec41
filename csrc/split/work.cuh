// Split-KV attention for few queries: how the keys are shared out among blocks, and where their results meet.
//
// A block takes one part of one sequence's keys, for one stream: a tile of the rows that share a key head.
// Row r of a key head is query r / group of its query head r % group. The grid depends on no tensor's values,
// so a captured graph stays balanced while the lengths change.
#pragma once

#include "primitives/softmax.cuh"

namespace ad {

struct Split {
  float* outputs;         // [item][key head][row][kValueDim], not yet normalised.
  RowSoftmax* softmaxes;  // [item][key head][row]
  Span* items;            // Of each sequence. Null if all have `parts` parts.
  int parts;              // For each sequence or, with `items`, the number to share among all by length.
  int least_keys;         // With `items`, no part is made shorter.
  int rows;               // Of a key head.
  int streams;

  DEVICE i64 slot(const Problem& s, int item, int kv_head, int row) const {
    return (i64(item) * s.kv_heads + kv_head) * rows + row;
  }
};

struct SplitArguments {
  Params params;
  Outputs outputs;
  Split split;
};

DEVICE Span visible_keys(const Sequence& sequence) {
  return sequence.q_len > 0 ? sequence.keys_of({0, sequence.q_len}) : Span{0, 0};
}

// One block's share. Parts begin on multiples of kGrain keys. Whole warps must construct it together.
template <int kRows, int kGrain>
struct SplitWork {
  int item, kv_head, first_row;
  int parts = 0;  // Of this block's sequence; 0 if the block is spare.
  Sequence sequence;
  Span keys;

  DEVICE SplitWork(const Params& p, const Split& split) {
    // Neighbouring blocks read the same keys of neighbouring heads, which usually share DRAM pages.
    const int stream = blockIdx.x % split.streams, row_tiles = ceil_div(split.rows, kRows);
    item = blockIdx.x / split.streams;
    kv_head = stream / row_tiles;
    first_row = stream % row_tiles * kRows;

    int index = item / split.parts, part = item % split.parts;
    if (split.items) {
      locate(p, split, index, part);
      if (parts == 0) return;
      if (part == 0 && stream == 0 && threadIdx.x == 0) split.items[index] = {item, item + parts};
    } else {
      parts = split.parts;
    }
    sequence = Sequence(p, index);
    const Span all = visible_keys(sequence), grains = all.tiles<kGrain>();
    const u32 each = u32(grains.size()) / parts, extra = u32(grains.size()) % parts;
    const auto edge = [&](u32 n) { return int(grains.begin + n * each + lesser(n, extra)) * kGrain; };
    keys = {greater(all.begin, edge(part)), lesser(all.end, edge(part + 1))};
  }

  DEVICE int query(const Problem& s, int row) const { return u32(first_row + row) / s.group; }
  DEVICE int head(const Problem& s, int row) const {
    return kv_head * s.group + u32(first_row + row) % s.group;
  }
  DEVICE bool has_row(const Problem& s, const Split& split, int row) const {
    return first_row + row < lesser(split.rows, lesser(sequence.q_len, split.rows) * s.group);
  }

 private:
  static DEVICE u32 length_of(const Params& p, int index) {
    return index < p.problem.batch ? visible_keys(Sequence(p, index)).size() : 0;
  }

  // Gives each sequence one part, or its share of split.parts rounded down. So split.parts + batch items
  // suffice.
  DEVICE void locate(const Params& p, const Split& split, int& index, int& part) {
    const int lane = lane_index();
    const u32 first_length = length_of(p, lane);
    u64 total = first_length;
    for (int base = kWarpSize; base < p.problem.batch; base += kWarpSize) total += length_of(p, base + lane);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      total += __shfl_xor_sync(kAllLanes, total, distance);
    // The margin is far below one part in `parts`, and keeps exact shares from rounding down.
    constexpr float kMargin = 1.0001f;
    const float share = fminf(split.parts * kMargin / fmaxf(float(total), 1), 1.0f / split.least_keys);

    for (int base = 0, before = 0; base < p.problem.batch; base += kWarpSize) {
      const u32 length = base == 0 ? first_length : length_of(p, base + lane);
      const int own = base + lane < p.problem.batch ? greater(int(length * share), 1) : 0;
      int end = own;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int lower = __shfl_up_sync(kAllLanes, end, distance);
        if (lane >= distance) end += lower;
      }
      end += before;
      if (const u32 reached = __ballot_sync(kAllLanes, item < end)) {
        const int owner = __ffs(reached) - 1;
        index = base + owner;
        parts = __shfl_sync(kAllLanes, own, owner);
        part = item - (__shfl_sync(kAllLanes, end, owner) - parts);
        return;
      }
      before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
  }
};

// Four adjacent columns of one row of the output, summed over some of the keys.
struct PartialRow {
  RowSoftmax softmax;
  Vector<float, 4> sum = {};

  DEVICE void absorb(const PartialRow& other, float scale) {
    const float own = softmax.move_to(other.softmax.reference, scale);
    const float theirs = softmax.factor_from(other.softmax, scale);
    softmax.sum = fmaf(other.softmax.sum, theirs, softmax.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] = fmaf(other.sum.at[i], theirs, sum.at[i] * own);
  }

  // Writes the finished row. `row` counts along q's length axis.
  DEVICE void finish(const SplitArguments& args, int batch, int head, int row, int column) const {
    const Problem& s = args.params.problem;
    const RowTotals totals = softmax.finish(s, load_sink(args.params, head));
    Vector<Element, 4> out;
#pragma unroll
    for (int i = 0; i < 4; ++i) out.at[i] = from_float<Element>(sum.at[i] * totals.normalizer);
    Element* first = static_cast<Element*>(args.outputs.out) + args.outputs.strides.offset(batch, head, row);
    *reinterpret_cast<Vector<Element, 4>*>(first + column) = out;
    if (column == 0) totals.save(args.outputs, s, s.lse.offset(batch, head, row));
  }

  // Finishes the row if the block saw all of its keys, and otherwise leaves it for merge.cu.
  template <class Work>
  DEVICE void deliver(const SplitArguments& args, const Work& work, int row, int column) const {
    const Problem& s = args.params.problem;
    if (work.parts == 1) {
      finish(args, work.sequence.batch, work.head(s, row), work.sequence.q_first + work.query(s, row),
             column);
      return;
    }
    const i64 slot = args.split.slot(s, work.item, work.kv_head, work.first_row + row);
    *reinterpret_cast<Vector<float, 4>*>(args.split.outputs + slot * kValueDim + column) = sum;
    if (column == 0) args.split.softmaxes[slot] = softmax;
  }
};

}  // namespace ad
