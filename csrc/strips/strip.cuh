// A backward pass for head dims so wide that a block could hold dK and dV for only a few keys. Each score
// takes so much arithmetic there that writing P and dS to global memory costs less than a fused kernel.
//
// The host cuts the keys into strips, which keeps the workspace linear in the length. For each strip,
// scores.cu stores P and dS for all queries that see it, and products.cu computes the three gradients.
#pragma once

#include "attention/mma_backward.cuh"
#include "strips/block_product.cuh"

namespace ad {

constexpr int kTile = kProductRows;
static_assert(kBlockQueries == kTile);

using Walk = QueryWalk<kTile>;

// A tile of scores, with a row for each key.
struct Weights {
  Element probabilities[kTile * kTile], d_scores[kTile * kTile];
};

struct Strip {
  const StripArguments& args;
  const Params& p = args.backward.params;
  const Gradients& g = args.backward.gradients;
  const int key_heads = args.backward.schedule.heads;
  const int walked_heads = p.problem.heads / key_heads;  // The query heads for each head of dK.

  DEVICE u32 key_tiles() const { return args.batch_heads * args.slots; }

  // Under a causal mask, the tiles of keys with the most queries come first.
  DEVICE Walk::KeyWork key_work(u32 index) const {
    return {p, key_heads, int(args.first_batch_head + index % args.batch_heads),
            int(args.first_slot + index / args.batch_heads)};
  }

  // Only a max_seqlen_q that is too small leaves a tile of keys without room for all of its queries.
  DEVICE bool has_room(const Walk::KeyWork& work) const {
    return work.sequence.queries_of(work.span()).tiles<kTile>().size() <= args.reach;
  }

  // `key` is the tile's first key. Tiles of queries that have no room share the last place.
  DEVICE Weights& weights(const Sequence& sequence, int key_batch_head, int key_slot, int key, int head,
                          int query_tile) const {
    const i64 keys = (key_batch_head - args.first_batch_head) * args.slots + (key_slot - args.first_slot);
    const u32 place = query_tile - sequence.queries_of({key, key + kTile}).tiles<kTile>().begin;
    const i64 walk = keys * walked_heads + u32(head) % walked_heads;
    return static_cast<Weights*>(args.weights)[walk * args.reach + lesser<u32>(place, args.reach - 1)];
  }
  DEVICE Weights& weights(const Walk::KeyWork& work, Walk::Step step) const {
    return weights(work.sequence, work.batch_head, work.slot, work.first, step.head, step.tile);
  }
};

}  // namespace ad
