// Which instructions a warp multiplies and copies with. Kernels name only these two, so another architecture
// or operand type adds traits here, and no kernel.
#pragma once

#include "arch/ptx_sm80.cuh"

namespace ad {

// Turing's instruction is half as deep, and takes only float16.
struct MmaM16N8K8Twice {
  using Sum = float;
  static constexpr int kRows = 16, kColumns = 8, kDepth = 16;

  static DEVICE void multiply_add(Sum (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    multiply_add_m16n8k8(d, a[0], a[1], b0);
    multiply_add_m16n8k8(d, a[2], a[3], b1);
  }
};

// Turing has no cp.async, so these copies block. The main loops avoid that wait by using TileCopy.
struct CopyThroughRegisters {
  static constexpr bool kIsAsynchronous = false;
  static constexpr int kWholeChunk = sizeof(Chunk);

  static DEVICE void chunk(u32 destination, const void* source, bool valid = true) {
    shared_at<Chunk>(destination) = load_chunk_or_zero(source, valid);
  }

  static DEVICE void part(u32 destination, const void* source, int bytes) {
    chunk(destination, source, bytes == kWholeChunk);
#pragma unroll 1
    for (int i = 0; i < bytes % kWholeChunk; ++i)
      shared_at<u8>(destination + i) = static_cast<const u8*>(source)[i];
  }

  static DEVICE void word(u32 destination, const void* source, bool valid) {
    shared_at<u32>(destination) = load_or_zero<sizeof(u32)>(source, valid);
  }

  static DEVICE void commit() {}

  template <int kPending = 0>
  static DEVICE void wait() {}
};

// multiply_add(d, a, b0, b1) adds a (kRows x kDepth) times b (kDepth x kColumns) to d, which holds Sums.
// kDepth is what ldmatrix loads at once, 32 bytes, so a shallower instruction is repeated.
using Mma = Either<(TARGET_ARCH >= 80), MmaM16N8K16<Element>, MmaM16N8K8Twice>;

// chunk() and word() start copying 16 or 4 bytes to shared memory or, if not valid, zero them and read
// nothing. commit() closes a group of this thread's copies, and wait<n>() leaves at most n groups in flight.
using Copy = Either<(TARGET_ARCH >= 80), CpAsync, CopyThroughRegisters>;

}  // namespace ad
