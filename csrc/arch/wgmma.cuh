// Tiles in the layout that the TMA writes and wgmma reads, and a warpgroup's products on them.
#pragma once

#include "arch/ptx_sm90.cuh"
#include "arch/ptx_wgmma.cuh"
#include "arch/tiles.cuh"

namespace ad {

constexpr int kWarpgroupThreads = 128, kWarpgroupRows = 64;
constexpr int kPanelColumns = 64, kPanelPitch = kPanelColumns * sizeof(Element),
              kPanelChunks = kPanelPitch / kChunkBytes;

// Panels of 64 columns, one after another, each with the 128-byte swizzle. `base` is a multiple of 1024.
template <int kRowCount, int kColumns>
struct PanelTile {
  static constexpr int kRows = kRowCount, kWidth = kColumns, kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelPitch, kBytes = kPanels * kPanelBytes;

  u32 base;

  // As SharedTile's. chunk + chunk_step % 8 must stay in the panel of `chunk`.
  DEVICE u32 address(int row, int chunk, int row_step = 0, int chunk_step = 0) const {
    const u32 permuted = (u32(chunk) % kPanelChunks + chunk_step % kPanelChunks) ^ (row & 7);
    return base + (u32(chunk) / kPanelChunks * kPanelBytes + row * kPanelPitch + permuted * kChunkBytes) +
           (row_step * kPanelPitch + chunk_step / kPanelChunks * kPanelBytes);
  }

  DEVICE u32 end() const { return base + kBytes; }
  DEVICE PanelTile operator[](int n) const { return {base + n * kBytes}; }

  // One thread starts the copy, which brings kBytes to `barrier`.
  DEVICE void load(const void* map, int row, int head, int batch, u32 barrier, int column = 0) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_load(base + panel * kPanelBytes, map, column + panel * kPanelColumns, row, head, batch, barrier);
    }
  }

  // The TMA brings rows that the caller may not want, and a weight of zero does not cancel a NaN there.
  // kThreads threads share the work; they must then wait at a barrier.
  template <int kThreads>
  DEVICE void zero_rows_outside(Span valid) const {
#pragma unroll 1
    for (int row = threadIdx.x % kThreads / kPanelChunks; row < kRows; row += kThreads / kPanelChunks) {
      if (valid.contains(row)) continue;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        shared_at<Chunk>(base + panel * kPanelBytes + row * kPanelPitch +
                         threadIdx.x % kPanelChunks * kChunkBytes) = Chunk{};
      }
    }
    fence_proxy_async();
  }
};

// A shared-memory descriptor for wgmma. With kByDepth the operand is MN-major: its rows run along K.
template <bool kDepthIsRows, class Tile>
class PanelOperand {
 public:
  static constexpr bool kByDepth = kDepthIsRows;

  // `first` is the result's first row (left operand) or column (right operand).
  DEVICE PanelOperand(const Tile& tile, u32 first)
      : low_((tile.base + (kByDepth ? column_offset(first) : first * kPanelPitch)) / kUnit |
             (kByDepth ? Tile::kPanelBytes / kUnit : 1) << 16) {}

  // The descriptor of 16 steps along the summed axis.
  DEVICE u64 slice(int k) const {
    constexpr u32 kEightRows = 8 * kPanelPitch / kUnit, kSwizzle128 = 1u << 30;
    const u32 low = low_ + (kByDepth ? k * 16 * kPanelPitch : column_offset(k * 16)) / kUnit;
    return u64(kEightRows | kSwizzle128) << 32 | low;
  }

 private:
  static constexpr u32 kUnit = 16;  // Descriptors count bytes in these.

  static DEVICE u32 column_offset(u32 column) {
    return column / kPanelColumns * Tile::kPanelBytes + column % kPanelColumns * sizeof(Element);
  }

  const u32 low_;
};

// by_outer() makes a K-major operand, such as K in Q K^T, and by_depth() an MN-major one, such as V in P V.
template <class Tile>
DEVICE auto by_outer(const Tile& tile, int first = 0) {
  return PanelOperand<false, Tile>(tile, first);
}
template <class Tile>
DEVICE auto by_depth(const Tile& tile, int first = 0) {
  return PanelOperand<true, Tile>(tile, first);
}

// Each warp of the warpgroup holds 16 of a product's 64 rows.
template <int kColumns>
using GroupAccumulator = Accumulator<16, kColumns>;

template <int kColumns, class Sum>
DEVICE void fence_operand(Accumulator<16, kColumns, Sum>& sum) {
  sum.each([&](int r, int c) { fence_operand(sum.at(r, c)); });
}

template <int kColumns>
DEVICE void fence_operand(Fragments<16, kColumns>& a) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) fence_operand(a.block[0][i / 4][i % 4]);
}

template <bool kByDepth, class Tile>
DEVICE void fence_operand(const PanelOperand<kByDepth, Tile>&) {}

// Issues sum = a * b, or sum += a * b, as one wgmma group. `a` is a PanelOperand or Fragments. An 8-bit
// operand is given as a half-precision one of half the depth.
template <int kDepth, int kOperandBits = 16, class Sum, class Left, class Right>
DEVICE void start_product(Sum& sum, Left&& a, const Right& b, bool add = false) {
  fence_operand(a);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth * kOperandBits / 256; ++k) {
    if constexpr (kOperandBits == 8) {
      wgmma_bytes(sum.block[0], a.slice(k), b.slice(k), add || k > 0);
    } else {
      wgmma<decltype(by_value(a))::kByDepth, Right::kByDepth>(sum.block[0], a.slice(k), b.slice(k),
                                                              add || k > 0);
    }
  }
  wgmma_commit();
}

// Waits until only the kPending newest wgmma groups still run. Pass the accumulators of those that end.
template <int kPending, class... Sums>
DEVICE void finish_products(Sums&... sums) {
  wgmma_wait<kPending>();
  (fence_operand(sums), ...);
}

// Exchanges words within a quad: lane t gets word t of each lane.
DEVICE void transpose_quad(u32 (&word)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const u32 got = __shfl_xor_sync(kAllLanes, upper ? word[i] : word[i + distance], distance);
      word[i] = upper ? got : word[i];
      word[i + distance] = upper ? word[i + distance] : got;
    }
  }
}

// Writes the first `rows` rows and `columns` columns of a warp's accumulator, each row times its factor.
// Shuffles make the stores 16 bytes wide, which leaves all shared memory to the pipeline.
template <int kColumns, class Destination>
DEVICE void store_scaled_rows(const GroupAccumulator<kColumns>& sum, const float (&factor)[2],
                              const Destination& destination, int rows, int columns) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = lane_row(r), own_chunk = lane_index() % 4;
    Chunk* target = reinterpret_cast<Chunk*>(destination[row]) + own_chunk;
#pragma unroll
    for (int first = 0; first < kColumns / kChunkElements; first += 4) {
      Chunk data = {};
#pragma unroll
      for (int i = 0; i < 4 && first + i < kColumns / kChunkElements; ++i) {
        const int c = 2 * (first + i);
        data.word[i] = pack<Element>(sum.at(r, c) * factor[r], sum.at(r, c + 1) * factor[r]);
      }
      transpose_quad(data.word);
      if (row < rows && (first + own_chunk) * kChunkElements < lesser(columns, kColumns))
        target[first] = data;
    }
  }
}

}  // namespace ad
