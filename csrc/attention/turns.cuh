// How a deterministic backward pass fixes the order of its atomic adds to dQ.
//
// Each tile of queries has a semaphore, which counts the tiles of keys that have added to it. They add from
// the first key to the last, and each waits until the count reaches its turn. Blocks draw their work from a
// counter once they run, and earlier keys have lower tickets. So a block waits only for work that a running
// block holds, and the lowest ticket waits for none, however few blocks are resident.
#pragma once

#include "arch/ptx_sm80.cuh"
#include "attention/backward.cuh"

namespace ad {

// One thread waits for its block, and a barrier must come between this and the adds.
DEVICE void wait_for_dq_turn(const Gradients& g, i64 query_tile, u32 turn) {
  if (turn > 0) semaphore_wait(semaphore(g, query_tile), turn);
}

// Likewise, a barrier must come between the adds and this.
DEVICE void pass_dq_turn(const Gradients& g, i64 query_tile) { semaphore_release(semaphore(g, query_tile)); }

}  // namespace ad
