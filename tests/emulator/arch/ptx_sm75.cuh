// Stands in for csrc/arch/ptx_sm75.cuh, after the layouts in the PTX ISA.
#pragma once

#include "arch/convert.cuh"

namespace ad {

inline Chunk load_chunk_or_zero(const void* source, bool valid) {
  machine::require(!valid || uintptr_t(source) % sizeof(Chunk) == 0, "misaligned load");
  return valid ? *static_cast<const Chunk*>(source) : Chunk{};
}

inline void sync_named(int id, int threads) { machine::meet(machine::block_barriers[id], threads); }

template <bool kTranspose>
__attribute__((noinline)) void ldmatrix(u32 (&r)[4], u32 address) {
  const machine::Exchange& rows = machine::exchange(machine::shared_bytes(address, 16, 16), 16);
  const int g = lane_index() / 4, t = lane_index() % 4;
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int row, int column) {
      return u32(reinterpret_cast<const u16*>(rows[8 * i + row])[column]);
    };
    r[i] = kTranspose ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}

inline u32 movmatrix(u32 pair) {
  const machine::Exchange& lanes = machine::exchange(&pair, sizeof pair);
  const auto at = [&](int row, int column) {
    return u32(reinterpret_cast<const u16*>(lanes[row * 4 + column / 2])[column % 2]);
  };
  const int g = lane_index() / 4, t = lane_index() % 4;
  return at(2 * t, g) | at(2 * t + 1, g) << 16;
}

inline void store_once(Vector<u32, 2>* target, u32 first, u32 second) { *target = {{first, second}}; }

template <int kWords>
Vector<u32, kWords> load_once(const Vector<u32, kWords>* source, bool valid) {
  machine::require(uintptr_t(source) % sizeof *source == 0, "misaligned load");
  return valid ? *source : Vector<u32, kWords>{};
}

template <class T>
inline float half_of(u32 pair, int which) {
  return to_float(T{u16(pair >> 16 * which)});
}

__attribute__((noinline)) inline void multiply_add_m16n8k8(float (&d)[4], u32 upper_a, u32 lower_a, u32 b) {
  const u32 mine[3] = {upper_a, lower_a, b};
  const machine::Exchange& lanes = machine::exchange(mine, sizeof mine);
  const auto word = [&](int lane, int index) { return reinterpret_cast<const u32*>(lanes[lane])[index]; };
  const int g = lane_index() / 4, t = lane_index() % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 4; ++k) {
      const u32 x = word(g * 4 + k, i / 2), y = word((2 * t + i % 2) * 4 + k, 2);
      d[i] += half_of<Half>(x, 0) * half_of<Half>(y, 0) + half_of<Half>(x, 1) * half_of<Half>(y, 1);
    }
  }
}

}  // namespace ad
