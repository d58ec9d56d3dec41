// Swizzled tiles in shared memory, and their way in from and out to global memory.
#pragma once

#include "arch/fragments.cuh"

namespace ad {

constexpr int kChunkBytes = sizeof(Chunk);
constexpr int kChunkElements = kChunkBytes / sizeof(Element);

// Row-major, with each row's 16-byte chunks swizzled so that one chunk of 8 successive rows covers all banks.
template <int kRowCount, int kColumns, class T = Element>
struct SharedTile {
  static constexpr int kRows = kRowCount, kWidth = kColumns;
  static constexpr int kPitch = kColumns * sizeof(T);
  static constexpr int kChunks = kPitch / kChunkBytes;
  static constexpr int kBytes = kRows * kPitch;
  // Chunks are permuted within runs of this many. Where it is under 8, the pitch does the rest.
  static constexpr int kRun = kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : kChunks % 2 == 0 ? 2 : 1;

  u32 base;

  // The steps should be constants, and `row_step` a multiple of 8, so that they become immediate offsets.
  DEVICE u32 address(int row, int chunk, int row_step = 0, int chunk_step = 0) const {
    const u32 permuted = (chunk + chunk_step % kRun) ^ (u32(row) % 8 / (8 / kRun));
    return base + (row * kPitch + permuted * kChunkBytes) +
           (row_step * kPitch + chunk_step / kRun * kRun * kChunkBytes);
  }

  DEVICE u32 end() const { return base + kBytes; }
  // The n-th of several such tiles that lie one after another.
  DEVICE SharedTile operator[](int n) const { return {base + n * kBytes}; }
};

// Shares a tile's chunks among kThreads threads. Calls visit(row, chunk, row_step) for each of this thread's
// rows; it owns chunks chunk + i * Tile::kRun of row + row_step.
template <class Tile, int kThreads, class Visit>
DEVICE void for_own_rows(int thread, Visit visit) {
  constexpr int kRowsAtOnce = kThreads / Tile::kRun;
  const int row = u32(thread) / Tile::kRun, chunk = u32(thread) % Tile::kRun;
#pragma unroll
  for (int step = 0; step < Tile::kRows; step += kRowsAtOnce) {
    if (step + kRowsAtOnce <= Tile::kRows || row + step < Tile::kRows) {
      visit(row + step % 8, chunk, step / 8 * 8);
    }
  }
}

// Starts copying this thread's chunks of a row, from `source` on. Invalid rows, and columns from kWidth on,
// become zeros. Threads divide the row as in a tile of type Stored, which may be narrower than `tile`.
template <int kWidth, class Stored, class Tile, class T>
DEVICE void copy_row(const Tile& tile, int row, int chunk, int row_step, const T* source, bool valid) {
  constexpr int kElements = kChunkBytes / sizeof(T), kRealChunks = kWidth / kElements;
#pragma unroll
  for (int step = 0; step < Stored::kChunks; step += Stored::kRun) {
    const bool real = step + Stored::kRun <= kRealChunks || chunk + step < kRealChunks;
    Copy::chunk(tile.address(row, chunk, row_step, step), source + step * kElements, valid && real);
  }
}

// Starts copying the rows from `first` on. Those outside `valid` become zeros, so that no NaN there is seen.
template <int kWidth, int kThreads, class Tile, class T>
DEVICE void load_tile(const Tile& tile, const Rows<const T>& rows, int first, Span valid,
                      int thread = threadIdx.x) {
  constexpr int kElements = kChunkBytes / sizeof(T);
  const T* source = opaque(rows[first + u32(thread) / Tile::kRun] + u32(thread) % Tile::kRun * kElements);
  for_own_rows<Tile, kThreads>(thread, [&](int row, int chunk, int step) {
    copy_row<kWidth, Tile>(tile, row, chunk, step, source, valid.contains(first + row + step));
    source = opaque(source + kThreads / Tile::kRun * rows.stride);
  });
}

// load_tile() in two steps, so that other work can hide the loads. Without cp.async, the rows wait in
// registers, and the tile in shared memory may still be read until finish().
template <class Tile, int kThreads>
class TileCopy {
 public:
  template <int kWidth>
  DEVICE void start(const Tile& tile, const Rows<const Element>& rows, int first, Span valid) {
    if constexpr (Copy::kIsAsynchronous) return load_tile<kWidth, kThreads>(tile, rows, first, valid);
    each([&](Chunk& held, int row, int chunk, int row_step, int chunk_step) {
      const int index = first + row + row_step, column = (chunk + chunk_step) * kChunkElements;
      held = load_chunk_or_zero(rows[index] + column,
                                valid.contains(index) && (kWidth == Tile::kWidth || column < kWidth));
    });
  }

  DEVICE void finish(const Tile& tile) {
    if constexpr (Copy::kIsAsynchronous) return;
    each([&](const Chunk& held, int row, int chunk, int row_step, int chunk_step) {
      shared_at<Chunk>(tile.address(row, chunk, row_step, chunk_step)) = held;
    });
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / Tile::kRun, kPieces = Tile::kChunks / Tile::kRun;

  template <class Visit>
  DEVICE void each(Visit visit) {
    for_own_rows<Tile, kThreads>(threadIdx.x, [&](int row, int chunk, int row_step) {
#pragma unroll
      for (int n = 0; n < kPieces; ++n)
        visit(held_[row_step / kRowsAtOnce][n], row, chunk, row_step, n * Tile::kRun);
    });
  }

  Chunk held_[ceil_div(Tile::kRows, kRowsAtOnce)][kPieces];
};

// Writes a warp's fragments into a tile, from (first_row, first_column) on.
template <class Tile, int kRows, int kColumns>
DEVICE void store_fragments(const Tile& tile, const Fragments<kRows, kColumns>& source, int first_row,
                            int first_column) {
  const int lane = lane_index(), chunk = first_column / kChunkElements;
#pragma unroll
  for (int m = 0; m < kRows / 16; ++m) {
#pragma unroll
    for (int n = 0; n < kColumns / 16; ++n) {
      if constexpr (TARGET_ARCH >= 90) {
        stmatrix(tile.address(first_row + lane % 16, chunk + lane / 16, m * 16, n * 2), source.block[m][n]);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 address = tile.address(first_row + lane_row(), chunk, m * 16 + i % 2 * 8, n * 2 + i / 2);
          shared_at<u32>(address + lane_column() * sizeof(Element)) = source.block[m][n][i];
        }
      }
    }
  }
}

// Writes the first `rows` rows and `columns` columns of a warp's accumulator to global memory. It goes
// through `staging`, which is the warp's own, so that each store is 16 bytes wide.
template <int kRows, int kColumns>
DEVICE void store_rows(const Accumulator<kRows, kColumns>& source, u32 staging,
                       const Rows<Element>& destination, int rows, int columns) {
  using Tile = SharedTile<kRows, kColumns>;
  const Tile tile{staging};
  store_fragments(tile, Fragments(source), 0, 0);
  __syncwarp();
  for_own_rows<Tile, kWarpSize>(lane_index(), [&](int row, int chunk, int row_step) {
    Chunk* target = reinterpret_cast<Chunk*>(destination[row] + row_step * destination.stride) + chunk;
#pragma unroll
    for (int step = 0; step < Tile::kChunks; step += Tile::kRun) {
      const Chunk data = shared_at<Chunk>(tile.address(row, chunk, row_step, step));
      if (row + row_step < rows && (chunk + step) * kChunkElements < columns) target[step] = data;
    }
  });
  __syncwarp();
}

}  // namespace ad
