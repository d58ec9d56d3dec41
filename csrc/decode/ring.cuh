// The tiles of keys that a warp takes, and the ring buffer that they are loaded into.
#pragma once

#include "attention/quantized_mma.cuh"
#include "attention/split_kv.cuh"

namespace ad {

constexpr int kWarpBytes = SHARED_BYTES / kWarps;
constexpr int kRows = BLOCK_ROWS, kTileKeys = TILE_KEYS, kStages = STAGES;
// ldmatrix takes 32 bytes of a row at a time.
constexpr int kChunkValues = kChunkBytes / sizeof(KvElement), kDepthStep = 2 * kChunkValues;
constexpr int kDepth = round_up(kHeadDim, kDepthStep), kValueDepth = round_up(kValueDim, kDepthStep);
static_assert(kTileKeys <= kWarpSize, "each lane looks up one key's page and scales");

// Where a head's rows are short or end inside a cache line, a block takes its neighbours in memory too.
constexpr int kBlockHeads = BLOCK_HEADS, kHeadWarps = kWarps / kBlockHeads;

// The warps that take the same keys of those heads are a team. If their rows fill whole cache lines only
// together, each warp copies some keys for all. Under a mask they may skip different tiles, and can't.
constexpr int kLineBytes = 128, kRowBytes = kHeadDim * sizeof(KvElement);
constexpr bool kCopiesAsTeam = !kHasMask && kHeadDim == kDepth && kValueDim == kDepth &&
                               kRowBytes % kLineBytes != 0 && kBlockHeads * kRowBytes % kLineBytes == 0;

using DecodeWork = SplitWork<kRows, kTileKeys, kBlockHeads>;

// A head's warps take its tiles round-robin, and skip those that the mask hides from every row.
class WarpTiles {
 public:
  static constexpr int kNone = -1;

  DEVICE WarpTiles(const SplitArguments& args, const DecodeWork& work)
      : args_(args), work_(work), tiles_(work.keys.tiles<kTileKeys>()) {
    tiles_.begin += warp_index() / kBlockHeads;
  }

  // Returns the next tile's first key.
  DEVICE int next() {
    int tile = tiles_.begin;
    if constexpr (kHasMask) {
      for (; !wanted_ && !tiles_.empty(); tiles_.begin += kHeadWarps * kWarpSize) {
        examined_ = tiles_.begin;
        const int mine = examined_ + lane_index() * kHeadWarps;
        wanted_ = __ballot_sync(kAllLanes, mine < tiles_.end && is_visible(mine));
      }
      tile = wanted_ ? examined_ + (__ffs(wanted_) - 1) * kHeadWarps : tiles_.end;
      wanted_ &= wanted_ - 1;
    } else {
      tiles_.begin += kHeadWarps;
    }
    return tile < tiles_.end ? tile * kTileKeys : kNone;
  }

 private:
  DEVICE bool is_visible(int tile) const {
    const Params& p = args_.params;
    const Problem& s = p.problem;
    const bool rows_alike = !kHasMaskMod && kBlockFit == kNoBlocks && s.mask.head == 0 && s.mask.query == 0;
    const int distinct_rows = rows_alike ? 1 : work_.rows();
    u32 any = 0;
    for (int row = 0; row < distinct_rows && !any; ++row) {
      const ScoreMod<> mod(p, work_.sequence, work_.head(work_.kv_head, row));
#pragma unroll
      for (int key = 0; key < kTileKeys; ++key) any |= mod.mask({work_.query(row), tile * kTileKeys, 0, key});
    }
    return any;
  }

  const SplitArguments& args_;
  const DecodeWork& work_;
  Span tiles_;
  int examined_ = 0;  // The first of the 32 tiles that wanted_ has a bit for.
  u32 wanted_ = 0;
};

struct Stage {
  using KeyTile = SharedTile<kTileKeys, kDepth, KvElement>;
  using ValueTile = SharedTile<kTileKeys, kValueDepth, KvElement>;
  static constexpr int kScaleBytes = kQuantized ? kTileKeys * sizeof(float) : 0;
  static constexpr int kBytes = KeyTile::kBytes + ValueTile::kBytes + 2 * kScaleBytes;

  KeyTile k;
  ValueTile v{k.end()};
  u32 k_scales = v.end(), v_scales = k_scales + kScaleBytes;
};

// Each warp has its own ring, so the main loop has no barrier across the block.
class KeyRing {
 public:
  static constexpr int kBytes = kStages * Stage::kBytes;

  DEVICE KeyRing(const SplitArguments& args, const DecodeWork& work)
      : p_(args.params),
        work_(work),
        own_tiles_(args, work),
        keys_{p_, work.sequence, work.kv_head, work.keys},
        values_{p_, work.sequence, work.kv_head, work.keys},
        base_(shared_base() + warp_index() * kWarpBytes) {
    look_ahead();
  }

  // Loads return in order, so early() requests whatever else the first tile needs right after that tile.
  template <class Early>
  DEVICE void fill(Early early) {
    first_key_[0] = request(0);
    early();
#pragma unroll
    for (int i = 1; i < kStages; ++i) first_key_[i] = request(i);
  }

  DEVICE bool empty() const { return first_key_[0] == WarpTiles::kNone; }
  DEVICE int first_key() const { return first_key_[0]; }
  // The first key of the tile after the current one, or 0 if there is none.
  DEVICE int next_first_key() const { return greater(kStages > 1 ? first_key_[1 % kStages] : upcoming_, 0); }

  DEVICE Stage wait() const {
    Copy::wait<kStages - 1>();
    sync_copiers();
    return stage(oldest_);
  }

  DEVICE void refill() {
    sync_copiers();
#pragma unroll
    for (int i = 0; i + 1 < kStages; ++i) first_key_[i] = first_key_[i + 1];
    first_key_[kStages - 1] = request(oldest_);
    oldest_ = oldest_ + 1 == kStages ? 0 : oldest_ + 1;
  }

 private:
  DEVICE Stage stage(int index) const { return {{base_ + index * Stage::kBytes}}; }

  DEVICE void sync_copiers() const {
    if constexpr (kCopiesAsTeam) {
      sync_named(1 + threadIdx.x / (kBlockHeads * kWarpSize), kBlockHeads * kWarpSize);
    } else {
      __syncwarp();
    }
  }

  DEVICE void look_ahead() {
    upcoming_ = own_tiles_.next();
    const int key = upcoming_ + lane_index() % kTileKeys;
    upcoming_place_ =
        unchecked_place(p_, work_.sequence, key, upcoming_ != WarpTiles::kNone && work_.keys.contains(key));
  }

  DEVICE int request(int index) {
    const int first = upcoming_;
    if (first != WarpTiles::kNone) {
      const Stage buffers = stage(index);
      place_ = checked(p_.problem, upcoming_place_);
      // The next tile's page numbers are loaded before this tile's copies. Loaded after them, they would
      // return only with this tile, and no two tiles would be in flight together.
      if constexpr (kPaged) look_ahead();
      copy_rows(buffers.k, keys_, first);
      copy_rows(buffers.v, values_, first);
      if (kQuantized && lane_index() < kTileKeys) {
        copy_own_scale(buffers.k_scales, keys_, first);
        copy_own_scale(buffers.v_scales, values_, first);
      }
      if constexpr (!kPaged) look_ahead();
    }
    Copy::commit();
    return first;
  }

  template <class Source>
  DEVICE void copy_own_scale(u32 scales, const Source& source, int first) const {
    const bool valid = work_.keys.contains(first + lane_index());
    copy_scale(scales + lane_index() * sizeof(float), source, place_, valid);
  }

  // All lanes must call this together.
  template <class Source>
  DEVICE const KvElement* start_of_row(const Source& source, int first, int row) const {
    if constexpr (!kPaged) return source.rows[first + row];
    const u64 own = reinterpret_cast<u64>(source.row(place_));
    return reinterpret_cast<const KvElement*>(__shfl_sync(kAllLanes, own, row));
  }

  template <class Tile, class Source>
  DEVICE void copy_rows(const Tile& tile, const Source& source, int first) const {
    if constexpr (kCopiesAsTeam) {
      copy_for_team(tile, source, first);
    } else if constexpr (kPaged) {
      static_assert(kTileKeys * Tile::kRun % kWarpSize == 0, "every lane must reach the shuffle");
      for_own_rows<Tile, kWarpSize>(lane_index(), [&](int row, int chunk, int step) {
        const KvElement* start = opaque(start_of_row(source, first, row + step) + chunk * kChunkValues);
        copy_row<Source::kWidth, Tile>(tile, row, chunk, step, start,
                                       work_.keys.contains(first + row + step));
      });
    } else {
      load_tile<Source::kWidth, kWarpSize>(tile, source.rows, first, source.valid, lane_index());
    }
  }

  // A key's rows in adjacent heads are contiguous, and eight lanes copy each cache line of them.
  template <class Tile, class Source>
  DEVICE void copy_for_team(const Tile& tile, const Source& source, int first) const {
    constexpr int kLineChunks = kLineBytes / kChunkBytes, kOwnRows = kTileKeys / kBlockHeads;
    static_assert(kOwnRows * kLineChunks % kWarpSize == 0);
    const int own_head = threadIdx.x / kWarpSize % kBlockHeads;
#pragma unroll
    for (int step = 0; step < kOwnRows; step += kWarpSize / kLineChunks) {
      const int row = own_head * kOwnRows + step + lane_index() / kLineChunks;
      const KvElement* start = opaque(start_of_row(source, first, row));
#pragma unroll
      for (int line = 0; line < kBlockHeads * Tile::kChunks; line += kLineChunks) {
        const u32 place = line + lane_index() % kLineChunks;
        const int neighbour = int(place / Tile::kChunks) - own_head, chunk = place % Tile::kChunks;
        const i64 offset = neighbour * source.strides().head + chunk * kChunkValues;
        Copy::chunk(Tile{tile.base + neighbour * kWarpBytes}.address(row, chunk), start + offset,
                    work_.keys.contains(first + row));
      }
    }
  }

  const Params& p_;
  const DecodeWork& work_;
  WarpTiles own_tiles_;
  const KeySource keys_;
  const ValueSource values_;
  const u32 base_;
  int first_key_[kStages];  // For each tile in the ring, oldest first.
  int oldest_ = 0;
  int upcoming_;
  KeyPlace place_, upcoming_place_;  // This lane's key in the tile being requested, and in the next.
};

}  // namespace ad
