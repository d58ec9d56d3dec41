// The warps that take turns at dQ on the consumers' behalf, in a deterministic backward pass.
#pragma once

#include "sm90/backward_producer.cuh"

namespace ad {

// Polling a semaphore and raising it each take a trip to the L2 cache, which consumers can't afford. So each
// stage of the query ring has a spare warp of the producer's group, which serves the steps that go through
// it.
class Usher {
 public:
  DEVICE Usher(const Gradients& g, const Shared& shared, int stage) : g_(g), shared_(shared) {
    for (int i = 0; i < stage; ++i) advance();
  }

  DEVICE void run() {
    for (;;) {
      shared_.query_ring.wait_full();
      if (shared_.note().tile.is(TileNote::kEnd)) return;
      const Turn turn = shared_.turn();
      shared_.query_ring.release();

      await_turn(g_, turn.query_tile, turn.number);
      shared_.turn_ring.fill(0);
      shared_.turn_ring.advance();
      for (int i = 1; i < kStages; ++i) advance();
      shared_.turn_ring.wait_empty();
      pass_turn(g_, turn.query_tile);
    }
  }

 private:
  DEVICE void advance() {
    shared_.query_ring.advance();
    shared_.turn_ring.advance();
  }

  const Gradients& g_;
  Shared shared_;
};

}  // namespace ad
