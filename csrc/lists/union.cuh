// Finds the union of an item's lists, so that a key that several queries list takes only one atomic add.
//
// Keys meet in a direct-mapped table in shared memory. Those that find their slot taken by another key stay
// apart, which costs only time.
#pragma once

#include "lists/item.cuh"

namespace ad {

class ListUnion {
 public:
  DEVICE explicit ListUnion(const Item& item) : item_(item), own_{item.args} {}

  // Fills the workspace's union_rows() and positions(), and returns their number.
  DEVICE int build() const {
    for (int i = threadIdx.x; i < kSlots; i += kThreads) slot(i).row = kNoRow;
    if (threadIdx.x == 0) size() = 0;
    __syncthreads();
    each_entry([&](int query, int entry, int row) {
      const int held = atomicCAS(&slot(row).row, kNoRow, row);
      if (held == row) return;
      const int index = atomicAdd(&size(), 1);
      if (held == kNoRow) slot(row).index = index;
      Positions positions;
#pragma unroll
      for (int n = 0; n < kItemQueries; ++n) positions.at[n] = n == query ? entry : kUnlisted;
      own_.positions()[index] = positions;
      own_.union_rows()[index] = row;
      own_.entry_rows(query)[entry] = kNoRow;
    });
    __syncthreads();
    each_entry([&](int query, int entry, int row) { own_.positions()[slot(row).index].at[query] = entry; });
    const int total = __shfl_sync(kAllLanes, size(), 0);
    __syncthreads();
    return total;
  }

 private:
  struct Slot {
    int row, index;
  };
  static constexpr int kSlots = SHARED_BYTES / sizeof(Slot) - 1, kLoadsInFlight = 8;

  static DEVICE Slot& slot(u32 row) { return shared_at<Slot>(shared_base() + row % kSlots * sizeof(Slot)); }
  static DEVICE int& size() { return shared_at<int>(shared_base() + kSlots * sizeof(Slot)); }

  // Visits this thread's entries that have a row.
  template <class Visit>
  DEVICE void each_entry(Visit visit) const {
    const int entries = item_.args.entries;
    for (int query = 0; query < item_.queries; ++query) {
      for (int first = threadIdx.x; first < entries; first += kLoadsInFlight * kThreads) {
        int rows[kLoadsInFlight];
#pragma unroll
        for (int n = 0; n < kLoadsInFlight; ++n)
          rows[n] = first + n * kThreads < entries ? own_.entry_rows(query)[first + n * kThreads] : kNoRow;
#pragma unroll
        for (int n = 0; n < kLoadsInFlight; ++n) {
          if (rows[n] != kNoRow) visit(query, first + n * kThreads, rows[n]);
        }
      }
    }
  }

  const Item& item_;
  const Workspace own_;
};

}  // namespace ad
