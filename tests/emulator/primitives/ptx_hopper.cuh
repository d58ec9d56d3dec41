// Stands in for csrc/primitives/ptx_hopper.cuh.
#pragma once

#include "primitives/ptx_ampere.cuh"

namespace ad {

// As tests/emulator/__init__.py packs it.
struct alignas(64) TensorMap {
  const u16* data;
  i64 shape[4], strides[4], box_rows, unused[6];
};

struct MBarrier {
  u32 arrivals : 15, pending : 15, phase : 1;
  int bytes;

  void settle() {
    machine::progressed = true;
    if (pending > 0 || bytes != 0) return;
    pending = arrivals;
    phase ^= 1;
  }
};

inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

inline void init_barrier(u32 barrier, int arrivals) {
  shared_at<MBarrier>(barrier) = {u32(arrivals), u32(arrivals), 0, 0};
}

inline void arrive_expecting(u32 barrier, u32 bytes) {
  MBarrier& state = shared_at<MBarrier>(barrier);
  machine::require(state.pending > 0, "too many arrivals at an mbarrier");
  state.bytes += bytes;
  --state.pending;
  state.settle();
}

inline void arrive(u32 barrier) { arrive_expecting(barrier, 0); }

__attribute__((noinline)) inline void wait_phase(u32 barrier, u32 parity) {
  while (shared_at<MBarrier>(barrier).phase == parity) machine::yield();
  machine::progressed = true;
}

inline void complete_bytes(u32 barrier, u32 bytes) {
  shared_at<MBarrier>(barrier).bytes -= bytes;
  shared_at<MBarrier>(barrier).settle();
}

__attribute__((noinline)) inline void copy_box(u32 destination, const TensorMap& map, int column, int row,
                                               int head, int batch, u32 barrier) {
  machine::require(destination % 1024 == 0, "a swizzled box must start on 1024 bytes");
  for (int r = 0; r < map.box_rows; ++r) {
    for (int c = 0; c < 64; ++c) {
      const i64 index[4] = {batch, head, row + r, column + c};
      i64 offset = 0;
      bool inside = true;
      for (int axis = 0; axis < 4; ++axis) {
        inside &= index[axis] >= 0 && index[axis] < map.shape[axis];
        offset += index[axis] * map.strides[axis];
      }
      shared_at<u16>(swizzled(destination + r * 128 + c * 2)) = inside ? map.data[offset] : 0;
    }
  }
  complete_bytes(barrier, map.box_rows * 128);
}

inline void copy_bytes(u32 destination, const void* source, u32 bytes, u32 barrier) {
  memcpy(machine::shared_bytes(destination, bytes, 16), source, bytes);
  complete_bytes(barrier, bytes);
}

inline void prefetch_map(const TensorMap&) {}
inline void publish_shared() {}
inline void arrive_named(int id, int threads) { machine::arrive(machine::block_barriers[id], threads); }
inline bool is_elected() { return __shfl_sync(kAllLanes, 0, 0) == lane_index(); }

template <int kCount>
void shrink_registers() {}
template <int kCount>
void grow_registers() {}

}  // namespace ad
