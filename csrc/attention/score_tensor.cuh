// The extent of a mask or a bias in memory.
#pragma once

#include "attention/abi.cuh"

namespace ad {

// A tensor may end within a chunk, and no read may pass its end. This is where its whole chunks end. Its keys
// must be adjacent.
template <class T>
DEVICE const u8* end_of_chunks(const T* data, const ScoreStrides& s, Axes shape) {
  const T* end = data + (shape.batch - 1) * s.batch + (shape.head - 1) * s.head +
                 (shape.query - 1) * s.query + shape.key;
  return reinterpret_cast<const u8*>(end) - reinterpret_cast<u64>(end) % sizeof(Chunk);
}

}  // namespace ad
