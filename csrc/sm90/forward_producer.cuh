// The producer of the Hopper forward pass: it takes items, and sends their queries and tiles of keys.
#pragma once

#include "attention/tile_walk.cuh"
#include "sm90/forward_loaders.cuh"

namespace ad {

using Loader = Either<kGathers, GatherLoader, TmaLoader>;
// Warps that copy rows all take the same path, which keeps their loop in the instruction cache.
constexpr int kProducerWarps = kGathers ? kWarpgroupThreads / kWarpSize : 1;

// ALiBi's scores climb towards the latest keys, as those of most score_mods do. Taking those keys first
// leaves the softmax's references where they are.
constexpr bool kMayClimb = kHasAlibi || kHasScoreMod;

class Producer {
 public:
  DEVICE Producer(const Sm90ForwardArguments& args, const Shared& shared)
      : args_(args), shared_(shared), loader_(args, shared) {}

  DEVICE void run() {
    u32 items = args_.schedule.tiles * args_.schedule.batch_heads * key_parts(args_);
    if constexpr (kIsFallback) items *= any_head_needs_exact(args_.eight_bit, args_.params.problem);
    for (TileScheduler<> scheduler(args_.counter); scheduler.current() < items; advance(scheduler)) {
      const QueryWork work(args_, scheduler.current());
      if constexpr (kInt8Keys || kIsFallback) {
        if (skips_head(args_.eight_bit, args_.params, work.sequence, work.head)) continue;
      }
      if (!work.queries.empty()) send_item(work);
    }
    pdl_launch_dependents();
    loader_.send_end();
  }

 private:
  static DEVICE bool is_first_warp() { return kProducerWarps == 1 || warp_index() == 0; }
  static DEVICE void sync_warps() {
    if constexpr (kProducerWarps > 1) sync_named(kProducerGroup, kWarpgroupThreads);
  }

  DEVICE void advance(TileScheduler<>& scheduler) const {
    if (is_first_warp()) scheduler.advance();
    if constexpr (kProducerWarps > 1) {
      if (threadIdx.x == 0) shared_.ticket() = scheduler.current();
      sync_warps();
      scheduler.jump_to(shared_.ticket());
      sync_warps();
    }
  }

  DEVICE void send_queries(const QueryWork& work, Span usable) {
    const Sequence& sequence = work.sequence;
    shared_.q_ring.wait_empty();
    if (is_elected()) {
      shared_.item(slot_) = {sequence, work.head, work.queries.begin, usable, work.heads, work.part};
      if (kHasMask && usable.empty()) shared_.item(slot_).sequence.keys = usable;
      const u32 barrier = shared_.q_ring.fill(Shared::QueryTile::kBytes);
      for (int n = 0; n < 1 << head_shift(args_); ++n) {
        const Shared::QueryTile rows{shared_.q[shared_.q_ring.stage()].address(n * head_rows(args_), 0)};
        rows.load(&args_.q, sequence.q_first + work.queries.begin, work.head + lesser(n, work.heads - 1),
                  map_batch(args_.params, sequence), barrier);
      }
    }
    shared_.q_ring.advance();
  }

  DEVICE void send_item(const QueryWork& work) {
    const Params& p = args_.params;
    const Sequence& sequence = work.sequence;
    const int kv_head = u32(work.head) / p.problem.group;
    const Span seen = sequence.keys_of(work.queries);
    const auto walk = DirectedWalk<kMayClimb>::over_keys(args_.map, sequence.batch, work.head, work.slot,
                                                         seen.tiles<kBlockKeys>());
    int tile = walk.first();
    // Queries that see nothing get one tile all the same, wholly hidden, and so get their zeros as usual.
    const bool sees_nothing = !walk.has(tile);
    const Span usable = sees_nothing ? Span{0, 0} : kGathers ? seen : sequence.keys;
    if (is_first_warp()) send_queries(work, usable);
    sync_warps();

    for (u32 flags = TileNote::kFirst; !(flags & TileNote::kLast); flags &= ~TileNote::kFirst) {
      const int first = sees_nothing ? 0 : tile * kBlockKeys, end = first + kBlockKeys;
      // Past the tensor's end the TMA gives zeros by itself.
      const bool padded =
          first < usable.begin || (end > usable.end && sequence.k_first + usable.end < p.problem.k_rows);
      flags = (flags & TileNote::kFirst) |
              TileNote::when(!sees_nothing && walk.is_mixed(tile), TileNote::kMixed) |
              TileNote::when((kHasMask && sees_nothing) || !sequence.sees_all(work.queries, {first, end}),
                             TileNote::kAtEdge) |
              TileNote::when(padded, kHasPadding);
      tile = walk.after(tile);
      flags |= TileNote::when(!walk.has(tile), TileNote::kLast);
      loader_.send({first, flags | slot_ << TileNote::kFlagBits}, work, kv_head,
                   sees_nothing ? usable : seen);
    }
    slot_ = (slot_ + 1) % kItemSlots;
  }

  const Sm90ForwardArguments& args_;
  Shared shared_;
  Loader loader_;
  u32 slot_ = 0;
};

}  // namespace ad
