// The union of the runs that a tile of neighbouring queries lists in kv_indices. runs/unite.cu writes it.
//
// Neighbours tend to list the same runs, so a block that takes them together reads each of those once.
#pragma once

#include "attention/schedule.cuh"

namespace ad {

// Each query of a tile has one bit of a word.
constexpr int kTileQueries = TILE_QUERIES;
static_assert(kTileQueries <= 32);

// Its head is a KV head.
using QueryTileWork = Work<Along::kQueries, kTileQueries>;

// The bits from `bits.begin` to before `bits.end`, as far as a word has them.
DEVICE u32 bits_of(Span bits) {
  const auto below = [](int bit) { return __funnelshift_lc(~0u, 0, greater(bit, 0)); };
  return below(bits.end) & ~below(bits.begin);
}

// A key, with a bit for each query that lists it and sees it. A key with no bit must not be read.
struct SharedKey {
  int key;
  u32 queries;
};

// A position counts the keys of the union, one run after another.
class RunUnion {
 public:
  DEVICE RunUnion(const Unions& unions, u32 tile)
      : runs_(unions.runs + u64(tile) * unions.capacity), size_(unions.counts[tile] * kIndexBlock) {}

  DEVICE int size() const { return size_; }

  // This is separate from key(), so that it can be done a tile ahead.
  DEVICE UnitedRun load(int position) const {
    return position < size_ ? runs_[u32(position) / kIndexBlock] : UnitedRun{};
  }

  static DEVICE SharedKey key(const QueryTileWork& work, UnitedRun run, int position) {
    const int key = run.index * kIndexBlock + u32(position) % kIndexBlock;
    const Span seeing = work.sequence.queries_of({key, key + 1});
    return {key, run.queries & bits_of({seeing.begin - work.first, seeing.end - work.first})};
  }

 private:
  const UnitedRun* const runs_;
  const int size_;
};

}  // namespace ad
