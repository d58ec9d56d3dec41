// How a warp shares out a step of keys when there are few queries, and how it reads them.
//
// A team of kTeamLanes lanes takes a key, each lane some of its columns, straight from global memory into
// registers. A team takes kTeamKeys keys in a step, against all kRows rows.
#pragma once

#include "fp32/register_tile.cuh"
#include "fp32/sources.cuh"

namespace ad {

constexpr int kRows = BLOCK_ROWS, kTeamLanes = TEAM_LANES, kTeamKeys = TEAM_KEYS;
constexpr int kTeams = kWarpSize / kTeamLanes, kStepKeys = kTeams * kTeamKeys;
constexpr int kPieceElements = PIECE_BYTES / sizeof(KvElement);
static_assert(kStepKeys <= kWarpSize && kRows <= kTeamLanes && kPieceElements % 4 == 0);

DEVICE int team_index() { return lane_index() / kTeamLanes; }
DEVICE int member_index() { return threadIdx.x % kTeamLanes; }

// A lane's columns of a row of kWidth, counted from 0 to kCount. They come in pieces of one load each.
template <int kWidth>
struct LaneColumns {
  static constexpr int kPieces = ceil_div(kWidth, kTeamLanes* kPieceElements),
                       kCount = kPieces * kPieceElements;

  static DEVICE int column(int i) {
    return (i / kPieceElements * kTeamLanes + member_index()) * kPieceElements + i % kPieceElements;
  }
  static DEVICE bool exists(int i) {
    return (i / kPieceElements + 1) * kTeamLanes * kPieceElements <= kWidth || column(i) < kWidth;
  }
};

// After gather(), each lane of a team holds kLaneScores of its scores, all from one row. Where there are more
// lanes than scores, kCopies adjacent lanes hold the same one.
struct TeamScores {
  static constexpr int kCount = kRows * kTeamKeys;
  static constexpr int kLaneScores = greater(kCount / kTeamLanes, 1),
                       kCopies = greater(kTeamLanes / kCount, 1);
  static constexpr int kRowLanes = kTeamLanes / kRows;

  static DEVICE int own_row() { return member_index() / kRowLanes; }
  // The key of this lane's score i, counted from the start of the step.
  static DEVICE int own_key(int i) {
    return (member_index() % kRowLanes / kCopies * kLaneScores + i) * kTeams + team_index();
  }

  // A reduce-scatter of the lanes' partial dot products. Each shuffle halves what a lane still holds.
  template <int kDistance = kTeamLanes / 2, int kHeld = kCount, class T>
  static DEVICE void gather(T (&partial)[kCount]) {
    if constexpr (kDistance > 0) {
      const bool upper = threadIdx.x & kDistance;
      if constexpr (kHeld == 1) partial[0] += __shfl_xor_sync(kAllLanes, partial[0], kDistance);
#pragma unroll
      for (int i = 0; i < kHeld / 2; ++i) {
        const T first = partial[i], second = partial[i + kHeld / 2];
        partial[i] = (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, kDistance);
      }
      gather<kDistance / 2, greater(kHeld / 2, 1)>(partial);
    }
  }

  // Broadcasts one score to the whole team.
  static DEVICE float share(const float (&own)[kLaneScores], int row, int key) {
    const int index = row * kTeamKeys + key;
    return __shfl_sync(kAllLanes, own[index % kLaneScores],
                       team_index() * kTeamLanes + index / kLaneScores * kCopies);
  }
};

// A lane's own scores. A row's reductions span all teams, and leave out the lanes that hold copies.
struct LaneScores
    : LaneMatrix<1, TeamScores::kLaneScores>,
      RowLanes<((TeamScores::kRowLanes - 1) & -TeamScores::kCopies) | (kWarpSize - kTeamLanes)> {};

// This lane's columns of its team's keys or values in one step, as they are stored.
template <bool kValues>
class StepRows {
 public:
  using Columns = LaneColumns<CacheSource<kValues>::Row::kWidth>;

  // Lane i passes the place of the step's key i, so each page is looked up once.
  DEVICE void load(const CacheSource<kValues>& source, KeyPlace place) {
    const i64 own = source.offset(place);
#pragma unroll
    for (int key = 0; key < kTeamKeys; ++key) {
      const KvElement* row = source.origin() + __shfl_sync(kAllLanes, own, key * kTeams + team_index());
#pragma unroll
      for (int piece = 0; piece < Columns::kPieces; ++piece) {
        const int i = piece * kPieceElements;
        pieces_[key][piece] =
            Columns::exists(i) ? *reinterpret_cast<const Piece*>(row + Columns::column(i)) : Piece{};
      }
    }
    scale_ = source.scale(place);
    __syncwarp();  // Keeps the compiler from moving the loads down to where they are used.
  }

  // The scale of the key of this lane's score i.
  DEVICE float scale(int i) const {
    return kQuantized ? __shfl_sync(kAllLanes, scale_, TeamScores::own_key(i)) : 1;
  }

  // The word that holds this lane's column i.
  DEVICE u32 word(int key, int i) const {
    return pieces_[key][i / kPieceElements].at[i % kPieceElements / kPerWord];
  }

  template <class T = KvElement>
  DEVICE float at(int key, int i) const {
    const u32 bits = word(key, i);
    if constexpr (kSame<T, i8>) {
      // Puts the byte into the mantissa of 2^23, since I2F has at most a quarter of an FMA's throughput.
      constexpr u32 kSigns = 0x80808080u, kTwoTo23 = 0x4b000000u, kOverLowByte = 0x7650;
      return __uint_as_float(__byte_perm(bits ^ kSigns, kTwoTo23, kOverLowByte + i % 4)) - (0x1p23f + 128);
    } else {
      return from_bits<T>(bits >> i % kPerWord * 8 * sizeof(T));
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(KvElement);
  using Piece = Vector<u32, PIECE_BYTES / 4>;

  Piece pieces_[kTeamKeys][Columns::kPieces];
  float scale_;
};

}  // namespace ad
