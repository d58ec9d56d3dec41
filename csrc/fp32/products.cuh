// Attention's two kinds of product: add_dots() as in Q K^T, and add_weighted() as in P V. A block keeps its
// "owned" rows, and loops over the "walked" rows of another tensor. The whole block calls each together.
#pragma once

#include "fp32/slabs.cuh"
#include "fp32/sources.cuh"

namespace ad {

// Loads a slab of kRows rows into registers, and stores it to shared memory. Four lanes take each row.
template <int kRows, class Source>
class DepthSlice {
 public:
  DEVICE DepthSlice(const Source& source, int first, u32 thread) : thread_(thread) {
    each([&](int i, int row) { rows_[i] = source[first + row]; });
  }

  DEVICE void fetch(int slab) {
    each([&](int i, int) { pieces_[i] = rows_[i].template load<kSlabDepth>(slab * kSlabDepth + depth()); });
  }

  DEVICE void store(LeftSlabs<kRows> slab) const {
    each([&](int i, int row) { store_piece(slab.address(row, depth()), pieces_[i]); });
  }

  DEVICE void store(RightSlab<kSlabDepth, kRows> slab) const {
    each([&](int i, int row) {
      const RightSlab<kSlabDepth, kRows> own{slab.address(depth(), row)};
#pragma unroll
      for (int j = 0; j < 4; ++j) shared_at<float>(own.address(j, 0)) = pieces_[i][j];
    });
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / 4, kCount = ceil_div(kRows, kRowsAtOnce);

  DEVICE int depth() const { return thread_ % 4 * 4; }

  template <class Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = i * kRowsAtOnce + thread_ / 4;
      if (kRows % kRowsAtOnce == 0 || row < kRows) visit(i, row);
    }
  }

  const u32 thread_;
  typename Source::Row rows_[kCount] = {};
  typename Source::Row::Piece pieces_[kCount] = {};
};

// Adds the dot product of each owned row with each walked row.
template <class Sums, class Owned, class Walked>
DEVICE void add_dots(Sums& sums, const Owned& owned, int first_owned, const Walked& walked,
                     int first_walked) {
  constexpr int kOwned = Sums::kRows * kWarps, kWalked = Sums::kColumns;
  using Left = LeftSlabs<kOwned>;
  using Right = RightSlab<kSlabDepth, kWalked>;
  constexpr int kBufferBytes = Left::kSlabBytes + Right::kBytes;
  static_assert(SHARED_BYTES >= 2 * kBufferBytes);

  const Lane lane;
  struct Loader {
    DepthSlice<kOwned, Owned> owned;
    DepthSlice<kWalked, Walked> walked;

    static DEVICE Left left(int buffer) { return {shared_base() + buffer * kBufferBytes}; }
    static DEVICE Right right(int buffer) { return {left(buffer).base + Left::kSlabBytes}; }
    DEVICE void fetch(int slab) {
      owned.fetch(slab);
      walked.fetch(slab);
    }
    DEVICE void store(int buffer) const {
      owned.store(left(buffer));
      walked.store(right(buffer));
    }
  } loader{{owned, first_owned, lane.thread}, {walked, first_walked, lane.thread}};

  loader.fetch(0);
  __syncthreads();
  for_each_slab<ceil_div(Owned::Row::kWidth, kSlabDepth)>(loader, [&](int, int buffer) {
    multiply_slab(sums, lane, Loader::left(buffer), 0, Loader::right(buffer));
  });
}

// Loads kColumns columns of consecutive rows, through registers, into two buffers that start kOffset bytes
// into shared memory. The constructor starts the first slab's loads.
template <int kColumns, int kOffset, class Source>
class RowLoader {
 public:
  static constexpr int kDepth = kColumns <= 128 ? 16 : kColumns <= 256 ? 8 : 4;
  using Slab = RightSlab<kDepth, kColumns, 0>;  // Rows are stored as they come, and need no skew.
  static_assert(SHARED_BYTES >= kOffset + 2 * Slab::kBytes);

  DEVICE RowLoader(const Source& source, int first_row, int first_column = 0)
      : source_(source), first_row_(first_row), first_column_(first_column) {
    fetch(0);
  }

  static DEVICE Slab slab(int buffer) { return {shared_base() + kOffset + buffer * Slab::kBytes}; }

  DEVICE void fetch(int step) {
    const auto row = source_[first_row_ + step * kDepth + thread_ / kRowLanes];
    each([&](int i, int column) { pieces_[i] = row.template load<kColumns>(first_column_ + column); });
  }

  DEVICE void store(int buffer) const {
    each([&](int i, int column) {
      store_piece(slab(buffer).address(thread_ / kRowLanes, column), pieces_[i]);
    });
  }

 private:
  static constexpr int kRowLanes = kThreads / kDepth, kAtOnce = 4 * kRowLanes,
                       kCount = ceil_div(kColumns, kAtOnce);

  template <class Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = i * kAtOnce + thread_ % kRowLanes * 4;
      if (kColumns % kAtOnce == 0 || column < kColumns) visit(i, column);
    }
  }

  const Source& source_;
  const int first_row_, first_column_;
  const u32 thread_ = Lane().thread;
  typename Source::Row::Piece pieces_[kCount] = {};
};

// A block's tile of weights, at the start of shared memory. It stays until the next product of either kind.
template <class Weights>
struct SharedWeights {
  using Slabs = LeftSlabs<Weights::kRows * kWarps>;
  static constexpr int kBytes = Weights::kColumns / kSlabDepth * Slabs::kSlabBytes;

  static DEVICE Slabs slabs() { return {shared_base()}; }

  static DEVICE void store(const Weights& weights, const Lane& lane) {
    const Slabs own{slabs().address(Weights::block_row(lane), lane.column)};
    Weights::each([&](int r, int c) {
      if (c % 4 == 0)
        shared_at<Quad>(own.address(Layout::row_step(r), Layout::column_step(c))) =
            weights.template four<float>(r, c);
    });
  }
};

// The loader for add_weighted(). Construct it early, so that other work hides its first loads.
template <class Sums, class Weights, class Source>
using WeightedRows = RowLoader<Sums::kColumns, SharedWeights<Weights>::kBytes, Source>;

// Adds to each owned row the walked rows, times its weights.
template <class Sums, class Weights, class Loader>
DEVICE void add_weighted(Sums& sums, const Weights& weights, Loader& rows) {
  using Shared = SharedWeights<Weights>;
  constexpr int kDepth = Loader::kDepth;
  const Lane lane;
  __syncthreads();
  Shared::store(weights, lane);
  for_each_slab<Weights::kColumns / kDepth>(rows, [&](int step, int buffer) {
    multiply_slab(sums, lane, Shared::slabs(), step * kDepth, rows.slab(buffer));
  });
}

}  // namespace ad
