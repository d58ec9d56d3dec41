// Chooses the best runs of each row by an exact radix select, and lists them in rising order.
//
// Tiling: a block takes one row, kTile scores at a time. A row of one tile stays in registers, and a longer
// one is read again for each pass. Few long rows are divided into splits, each of which lists its own best as
// finalists, and a second launch chooses among those.
// Each pass counts the scores by their next kRadixBits bits, and narrows the threshold to one bin. Counts do
// not depend on the order of the atomics, so every run gives the same lists.
#include "select/rows.cuh"

namespace ad {

constexpr int kItems = ITEMS, kWarpItems = kItems * kWarpSize, kTile = kItems * kThreads;
constexpr int kRadixBits = RADIX_BITS, kOwnBins = (1 << kRadixBits) / kThreads;
constexpr u32 kBins = 1 << kRadixBits;
static_assert(kTile < 1 << 16, "two counts share a word");

// The scores above `score` are chosen, and the first `ties` of those that equal it.
struct Threshold {
  u32 score;
  int ties;
};
constexpr int kAllTies = 0x7fffffff;

using Bins = Vector<u32, kOwnBins>;
struct Shared {
  Bins histogram[kThreads];
  u32 outside;  // The bin of all other scores. Counting them is quicker than a branch.
  u32 warp_sums[kWarps];
  Threshold narrowed;
};
static_assert(SHARED_BYTES >= sizeof(Shared));
DEVICE Shared& shared() { return shared_at<Shared>(shared_base()); }

// Sums of a value over the threads before this one, and over the whole block.
struct Sums {
  u32 before, total;
};

DEVICE u32 sum_up_to_lane(u32 value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The caller puts a barrier between two calls.
DEVICE Sums sums_of(u32 value) {
  const int lane = lane_index(), warp = threadIdx.x / kWarpSize;
  const u32 in_warp = sum_up_to_lane(value);
  if (lane == kWarpSize - 1) shared().warp_sums[warp] = in_warp;
  __syncthreads();
  const u32 of_warp = lane < kWarps ? shared().warp_sums[lane] : 0, up_to_warp = sum_up_to_lane(of_warp);
  return {__shfl_sync(kAllLanes, up_to_warp - of_warp, warp) + in_warp - value,
          __shfl_sync(kAllLanes, up_to_warp, kWarpSize - 1)};
}

// The runs among which a block chooses. A run's score is the largest of its `fold` entries that are visible.
class Candidates {
 public:
  DEVICE Candidates(const u32* entries, Span visible, int fold, Span runs)
      : entries_(entries), visible_(visible), fold_(fold), runs_(runs) {}

  DEVICE Threshold threshold(int wanted) {
    if (runs_.size() <= wanted) return {1, kAllTies};
    Threshold found = {0, wanted};
    Bins& own_bins = shared().histogram[kThreads - 1 - threadIdx.x];  // The first thread has the highest.
    own_bins = {};
    __syncthreads();
    for (int shift = 32; shift > 0 && found.ties != kAllTies;) {
      shift = (shift - 1) / kRadixBits * kRadixBits;
      count(found.score, shift);
      __syncthreads();
      const Bins bins = own_bins;
      own_bins = {};
      u32 own = 0;
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) own += bins.at[i];
      int left = found.ties - sums_of(own).before;
      if (left > 0 && left <= int(own)) {
#pragma unroll
        for (int i = kOwnBins - 1; i >= 0; left -= bins.at[i--]) {
          if (left <= 0 || left > int(bins.at[i])) continue;
          const u32 bin = (kThreads - 1 - threadIdx.x) * kOwnBins + i;
          shared().narrowed = {found.score + (bin << shift), left == int(bins.at[i]) ? kAllTies : left};
        }
      }
      __syncthreads();
      found = shared().narrowed;
    }
    return found;
  }

  // Calls emit(whether it is chosen, its place in the list, run, score) for each run.
  template <class Emit>
  DEVICE void choose(Threshold threshold, Emit emit) {
    const u32 earlier_lanes = (1u << lane_index()) - 1;
    int above = 0, tied = 0;  // In the earlier tiles.
    for (int tile = runs_.begin; tile < runs_.end; tile += kTile) {
      const bool has_runs = hold(tile);
      u32 own = 0;
      if (has_runs) {
#pragma unroll
        for (int i = 0; i < kItems; ++i) {
          if (held_[i] > threshold.score) own += 1;
          if (held_[i] == threshold.score) own += 1 << 16;
        }
      }
      const Sums sums = sums_of(own);
      if (has_runs) {
        const u32 before = __shfl_sync(kAllLanes, sums.before, 0);
        const u32 in_warp = __shfl_sync(kAllLanes, sums.before + own, kWarpSize - 1) - before;
        const int earlier_ties = tied + (before >> 16);
        int ties_left = threshold.ties - earlier_ties;
        if (ties_left > 0 && ties_left < int(in_warp >> 16)) {
#pragma unroll
          for (int i = 0; i < kItems; ++i) {
            const u32 ties = __ballot_sync(kAllLanes, held_[i] == threshold.score);
            if (held_[i] == threshold.score && __popc(ties & earlier_lanes) >= ties_left) held_[i] = 0;
            ties_left -= __popc(ties);
          }
        }
        const u32 least = threshold.score + (earlier_ties >= threshold.ties);
        u32 place = above + (before & 0xffff) + lesser(earlier_ties, threshold.ties);
#pragma unroll
        for (int i = 0; i < kItems; ++i) {
          const u32 chosen = __ballot_sync(kAllLanes, held_[i] >= least);
          emit(held_[i] >= least, place + __popc(chosen & earlier_lanes), run_of(tile, i), held_[i]);
          place += __popc(chosen);
        }
      }
      above += sums.total & 0xffff;
      tied += sums.total >> 16;
      __syncthreads();
    }
  }

 private:
  static DEVICE int run_of(int tile, int item) {
    return tile + threadIdx.x / kWarpSize * kWarpItems + item * kWarpSize + lane_index();
  }

  // Loads a tile, with 0 past the last run. Returns whether the warp has any of its runs.
  DEVICE bool hold(int tile) {
    if (tile + warp_index() * kWarpItems >= runs_.end) return false;
    if (tile == held_tile_) return true;
    held_tile_ = tile;
    const int first = run_of(tile, 0), left = runs_.end - first;
    if (fold_ == 1) {
      const u32* source = opaque(entries_ + first);
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        held_[i] = load_or_zero<4>(source + i * kWarpSize, i * kWarpSize < left);
      return true;
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) held_[i] = 0;
#pragma unroll 1
    for (int step = 0; step < lesser(fold_, visible_.end); ++step) {
      u32 entry = u32(first) * fold_ + step;
#pragma unroll
      for (int i = 0; i < kItems; ++i, entry += u32(fold_) * kWarpSize) {
        if (i * kWarpSize < left && visible_.contains(entry)) held_[i] = greater(held_[i], entries_[entry]);
      }
    }
    return true;
  }

  DEVICE void count(u32 lowest, int shift) {
    for (int tile = runs_.begin; tile < runs_.end; tile += kTile) {
      if (!hold(tile)) break;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const u32 bin = lesser((held_[i] - lowest) >> shift, kBins);
        atomicAdd(&shared_at<u32>(shared_base() + bin * sizeof(u32)), 1u);
      }
    }
  }

  const u32* const entries_;
  const Span visible_;
  const int fold_;
  const Span runs_;
  int held_tile_ = -1;
  u32 held_[kItems];
};

extern "C" __global__ void __launch_bounds__(kThreads, lesser(1024 / kThreads, 16))
    select_top(const SelectArguments args) {
  pdl_wait();
  pdl_launch_dependents();
  const Params& p = args.params;
  const SelectProblem& s = args.select;
  const SelectChunk& chunk = args.chunk;
  const int splits = args.combines ? 1 : args.num_splits, split = blockIdx.x % splits;
  const u32 index = (gridDim.x - 1 - blockIdx.x) / splits;
  const int band = chunk.first_band + index / chunk.rows, row = chunk.first_row + index % chunk.rows;
  const int token = row / s.by_group, head = (band - token) * s.group + row;
  const CuSeqlens<Along::kQueries> starts{p};
  const int batch_row = token / p.problem.q_rows, q_row = token % p.problem.q_rows;
  const Selector selector{args, Sequence(p, starts.data() ? starts.sequence_of(token) : batch_row)};
  const Span keys = selector.keys_of(q_row - selector.sequence.q_first), runs = selector.runs_of(keys);
  const i64 batch_head = i64(batch_row) * p.problem.kv_heads * s.group + head;
  int* list = args.lists + (batch_head * p.problem.q_rows + q_row) * s.count;

  // The runs from `certain` on need no score.
  const bool takes_all = runs.size() <= s.count;
  const int wanted = takes_all ? 0 : s.count - s.local, certain = takes_all ? runs.begin : runs.end - s.local;
  if (splits == 1) {
    for (u32 i = wanted + threadIdx.x; i < s.count; i += kThreads) {
      list[i] = i - wanted < runs.end - certain ? certain + int(i - wanted) : -1;
    }
  }
  if (wanted == 0) return;

  const int finalist_count = args.num_splits * wanted;
  int* finalists = args.finalists + 2ll * index * finalist_count;
  u32* finalist_scores = reinterpret_cast<u32*>(finalists) + finalist_count;
  const int share = ceil_div(certain - runs.begin, splits), first = runs.begin + split * share;
  const Span own = args.combines ? Span{0, finalist_count} : Span{first, lesser(first + share, certain)};
  Candidates candidates(args.combines ? finalist_scores : args.scores + index * s.pitch, keys.tiles<kPool>(),
                        args.combines ? 1 : s.index_block / kPool, own);
  const Threshold threshold = candidates.threshold(wanted);
  if (splits > 1) {
    finalists = opaque(finalists + split * wanted);
    finalist_scores = opaque(finalist_scores + split * wanted);
    candidates.choose(threshold, [&](bool chosen, u32 place, int run, u32 score) {
      store_if(finalists + place, run, chosen);
      store_if(finalist_scores + place, score, chosen);
    });
    for (int i = own.size() + threadIdx.x; i < wanted; i += kThreads) finalist_scores[i] = 0;
    return;
  }
  list = opaque(list);
  candidates.choose(threshold,
                    [&](bool chosen, u32 place, int run, u32) { store_if(list + place, run, chosen); });
  if (args.combines) {
    for (int i = threadIdx.x; i < wanted; i += kThreads) list[i] = finalists[list[i]];
  }
}

}  // namespace ad
