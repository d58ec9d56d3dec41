// Loads a half-precision tile of keys or values from a dense, paged or 8-bit cache.
//
// Each thread looks up one row's page and scale, and shuffles them to the lanes that copy that row. 8-bit
// values land in the first half of their own row and are widened in place, with no barrier across warps.
#pragma once

#include "arch/tiles.cuh"
#include "attention/dequantize.cuh"
#include "attention/kv_source.cuh"

namespace ad {

// Whole warps must use it together. Once the copies have arrived, the same threads call finish().
template <class Tile, int kCopiers>
class KvGather {
 public:
  // Rows outside the source's valid keys become zeros.
  template <class Source>
  DEVICE void start(const Tile& tile, const Source& source, int first) {
    if constexpr (kIsPlain)
      return plain_.template start<Source::kWidth>(tile, source.rows, first, source.valid);
    const int own = first_row() + lane_chunk() * kRowsAtOnce;
    const bool valid = own < Tile::kRows && source.valid.contains(first + own);
    const KeyPlace place = source.place(first + own, valid);
    const u64 own_start = reinterpret_cast<u64>(source.row(place));
    if constexpr (kQuantized) scale_ = valid ? source.scale(place) : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (Tile::kRows % kRowsAtOnce != 0 && !has_row(pass)) break;
      const KvElement* start = reinterpret_cast<const KvElement*>(of_pass(own_start, pass));
      copy_row<Source::kWidth, Stored>(tile, first_row(), lane_chunk(), pass * kRowsAtOnce,
                                       opaque(start + lane_chunk() * kElements),
                                       source.valid.contains(first + first_row() + pass * kRowsAtOnce));
    }
  }

  DEVICE void finish(const Tile& tile) {
    if constexpr (kIsPlain) plain_.finish(tile);
    if constexpr (kQuantized) {
      // Unrolled, this is a sixth slower on Hopper, where it shares the instruction cache with the consumers.
#pragma unroll 1
      for (int pass = 0; pass < kPasses; pass += kPassesAtOnce) dequantize_rows(tile, pass);
    }
  }

 private:
  // kRun threads copy each row, and each pass copies kRowsAtOnce rows.
  using Stored = SharedTile<Tile::kRows, Tile::kWidth, KvElement>;
  static constexpr bool kIsPlain = !kPaged && !kQuantized && kSame<Tile, Stored>;
  static constexpr int kRun = Stored::kRun, kRowsAtOnce = kCopiers / kRun;
  static constexpr int kElements = kChunkBytes / sizeof(KvElement), kBankChunks = 8;
  static constexpr int kPasses = ceil_div(Tile::kRows, kRowsAtOnce), kRowPieces = Stored::kChunks / kRun;
  // Wide tiles leave fewer registers for loads in flight.
  static constexpr int kPiecesAtOnce = Tile::kWidth > 128 ? 2 : 4;
  static constexpr int kPassesAtOnce = kRowPieces < kPiecesAtOnce ? kPiecesAtOnce / kRowPieces : 1;
  static_assert(Tile::kRows <= kCopiers && Tile::kRows % 16 == 0 && kRowsAtOnce % 8 == 0);

  static DEVICE int first_row() { return threadIdx.x % kCopiers / kRun; }
  static DEVICE int lane_chunk() { return threadIdx.x % kRun; }

  static DEVICE u32 dequantized_at(const Tile& tile, int pass, int step, bool odd) {
    return tile.address(first_row(), 2 * lane_chunk() + odd, pass * kRowsAtOnce, 2 * step);
  }

  // Gets a value from the lane that looked up this pass's row.
  template <class T>
  static DEVICE T of_pass(T own, int pass) {
    if constexpr (kRun == 1) return own;
    return __shfl_sync(kAllLanes, own, lane_index() - lane_chunk() + pass);
  }

  // The answer is the same for all lanes that copy one row.
  static DEVICE bool has_row(int pass) { return first_row() + pass * kRowsAtOnce < Tile::kRows; }

  // All loads come first, since a row's lanes overwrite each other's stored values.
  DEVICE void dequantize_rows(const Tile& tile, int first_pass) const {
    Chunk stored[kPassesAtOnce][kRowPieces];
    float scales[kPassesAtOnce];
    const auto each_piece = [&](auto visit) {
#pragma unroll
      for (int n = 0; n < kPassesAtOnce; ++n) {
        if (Tile::kRows % (kPassesAtOnce * kRowsAtOnce) != 0 && !has_row(first_pass + n)) break;
#pragma unroll
        for (int piece = 0; piece < kRowPieces; ++piece) visit(n, piece);
      }
    };
    each_piece([&](int n, int piece) {
      if (piece == 0) scales[n] = of_pass(scale_, first_pass + n);
      stored[n][piece] = shared_at<Chunk>(
          tile.address(first_row(), lane_chunk(), (first_pass + n) * kRowsAtOnce, piece * kRun));
    });
    __syncwarp();
    each_piece([&](int n, int piece) {
      const Dequantizer dequantize(scales[n]);
      const u32 *word = stored[n][piece].word, a = word[0], b = word[1], c = word[2], d = word[3];
      // A row's even chunks cover only half of the banks, so some lanes begin with their odd one.
      const bool flips = lane_chunk() >= kBankChunks / 2;
      shared_at<Chunk>(dequantized_at(tile, first_pass + n, piece * kRun, flips)) =
          dequantize(flips ? c : a, flips ? d : b);
      shared_at<Chunk>(dequantized_at(tile, first_pass + n, piece * kRun, !flips)) =
          dequantize(flips ? a : c, flips ? b : d);
    });
  }

  TileCopy<Stored, kCopiers> plain_;
  float scale_ = 0;
};

}  // namespace ad
