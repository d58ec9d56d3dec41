// A block's pipelined GEMM, whose operands pass through a ring of slabs, 64 deep, in shared memory. With
// WGMMA, two warpgroups each hold 64 rows of the result. Otherwise eight warps tile it in a grid.
#pragma once

#include "arch/mma.cuh"
#include "arch/wgmma.cuh"
#include "attention/variant.cuh"

namespace ad {

constexpr bool kWgmma = WGMMA;
constexpr int kProductRows = 2 * kWarpgroupRows, kSlabDepth = kPanelColumns;
// While a slab is requested, the other warpgroup may still be reading the one before the current one.
constexpr int kStages = STAGES, kSlabsAhead = kStages - 1 - kWgmma;
static_assert(kThreads == 2 * kWarpgroupThreads && kSlabsAhead > 0);

// A thread's share of a slab in global memory, with its addresses worked out once for all slabs of a tile.
// Rows outside `valid` become zeros, as do the columns from `width` on.
template <class Slab>
class SlabSource {
  using Stored = SharedTile<Slab::kRows, Slab::kWidth>;

 public:
  SlabSource() = default;
  DEVICE SlabSource(const Rows<const Element>& rows, int first, Span valid, int width)
      : stride_(rows.stride) {
    const int row = first + threadIdx.x / Stored::kRun, column = threadIdx.x % Stored::kRun * kChunkElements;
    own_ = rows[row] + column;
    valid_ = {valid.begin - row, valid.end - row};
    width_ = width - column;
  }

  DEVICE void load(const Slab& slab) const {
    for_own_rows<Stored, kThreads>(threadIdx.x, [&](int row, int chunk, int row_step) {
      const Element* source = own_ + row_step * stride_;
#pragma unroll
      for (int step = 0; step < Stored::kChunks; step += Stored::kRun) {
        Copy::chunk(slab.address(row, chunk, row_step, step), source + step * kChunkElements,
                    valid_.contains(row_step) && step * kChunkElements < width_);
      }
    });
  }

  DEVICE void move_across() {
    own_ += Slab::kWidth;
    width_ -= Slab::kWidth;
  }

  DEVICE void move_down() {
    own_ += Slab::kRows * stride_;
    valid_ = {valid_.begin - Slab::kRows, valid_.end - Slab::kRows};
  }

 private:
  const Element* own_;
  i64 stride_;
  Span valid_;
  int width_;
};

// An operand is "by depth" if its rows run along K. The methods take a load(left, right), which starts
// copying the next pair of slabs, and returns false if there is none.
template <int kColumns, bool kLeftByDepth, bool kRightByDepth>
class BlockProduct {
  template <int kRows, int kWidth>
  using Tile = Either<kWgmma, PanelTile<kRows, kWidth>, SharedTile<kRows, kWidth>>;
  // The squarest share reads the least shared memory.
  static constexpr int kWarpsAcross = kWgmma ? 1 : kColumns >= 2 * kProductRows ? 4 : 2;

 public:
  using Left = Either<kLeftByDepth, Tile<kSlabDepth, kProductRows>, Tile<kProductRows, kSlabDepth>>;
  using Right = Either<kRightByDepth, Tile<kSlabDepth, kColumns>, Tile<kColumns, kSlabDepth>>;
  using Sum = Accumulator<kProductRows * kWarpsAcross / kWarps, kColumns / kWarpsAcross>;
  static constexpr int kStageBytes = Left::kBytes + Right::kBytes, kRingBytes = kStages * kStageBytes;
  // For store_rows().
  using Staging = SharedTile<Sum::kRows, Sum::kColumns>;

  // Where this warp's Sum lies in the result.
  const int row = warp_index() / kWarpsAcross * Sum::kRows,
            column = warp_index() % kWarpsAcross * Sum::kColumns;

  template <class Load>
  DEVICE void start(Load& load) {
#pragma unroll 1
    for (int stage = 0; stage < kSlabsAhead; ++stage) request(load, stage);
  }

  // Sums over `slabs` slabs, or over all that are left. The ones after them keep loading.
  template <class Load>
  DEVICE Sum sum(Load& load, int slabs = kAll) {
    Sum sum;
    sum.clear();
    if constexpr (kWgmma) fence_operand(sum);
#pragma unroll 1
    for (; requested_ > 0 && slabs != 0; --requested_, --slabs) add_slab(sum, load);
    if constexpr (kWgmma) finish_products<0>(sum);
    return sum;
  }

 private:
  static constexpr int kAll = -1;

  static DEVICE Left left_slab(int stage) { return {shared_base() + stage * kStageBytes}; }
  static DEVICE Right right_slab(int stage) { return {left_slab(stage).end()}; }
  static DEVICE int wrapped(int stage) { return stage < kStages ? stage : stage - kStages; }

  template <class Load>
  DEVICE void request(Load& load, int stage) {
    requested_ += load(left_slab(stage), right_slab(stage));
    Copy::commit();
  }

  template <class Load>
  DEVICE void add_slab(Sum& sum, Load& load) {
    Copy::wait<kSlabsAhead - 1>();
    if constexpr (kWgmma) fence_proxy_async();
    __syncthreads();
    if constexpr (kWgmma) {
      const PanelOperand<kLeftByDepth, Left> a(left_slab(stage_), row / kWarpgroupRows * kWarpgroupRows);
      start_product<kSlabDepth>(sum, a, PanelOperand<kRightByDepth, Right>(right_slab(stage_), 0), true);
    }
    request(load, wrapped(stage_ + kSlabsAhead));
    if constexpr (kWgmma) {
      wgmma_wait<1>();
    } else {
      multiply_add<kSlabDepth>(sum, SharedOperand<true, kLeftByDepth, Left>(left_slab(stage_), row),
                               SharedOperand<false, kRightByDepth, Right>(right_slab(stage_), column));
    }
    stage_ = wrapped(stage_ + 1);
  }

  int stage_ = 0, requested_ = 0;
};

}  // namespace ad
