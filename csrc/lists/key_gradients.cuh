// An item's last step. It adds dS^T Q to dK and P^T dO to dV, each summed over the item's heads and queries.
//
// Shared memory holds a slice of the columns of Q or dO. Each warp takes 16 keys of the union at a time, and
// gathers their weights straight into registers, so the loop has no barrier.
#pragma once

#include "lists/item.cuh"

namespace ad {

constexpr int kItemRows = kItemQueries * kItemHeads;
// The columns of a gradient that a warp computes at a time.
using Piece = Accumulator<Mma::kRows, kPanelColumns>;

// One of the two products, for kColumns columns.
template <int kColumns>
class KeyProduct {
 public:
  static constexpr int kWidth = round_up(kColumns, Piece::kColumns);
  using Tile = Either<kWgmma, PanelTile<kItemRows, kWidth>, SharedTile<kItemRows, kWidth>>;

  DEVICE KeyProduct(int kind, int place) : kind_(kind), tile_{shared_base() + place * Tile::kBytes} {}

  DEVICE void load_tile(const Item& item, int first_column) const {
    load_rows<kColumns, kThreads>(tile_, item.p, [&](u32 row) {
      const int query = row / kItemHeads, head = head_at(row % kItemHeads);
      const Rows<const Element> rows = kind_ == kScoreGradients ? item.q(query) : item.d_out(query);
      return query < item.queries && head < item.heads ? rows[head] + first_column : nullptr;
    });
  }

  // A query that does not list a key has weights of zero for it.
  DEVICE void load_weights(const Workspace& own, const Positions (&positions)[Piece::kLaneRows]) {
#pragma unroll
    for (int n = 0; n < kItemQueries * Piece::kLaneRows; ++n) {
      const int query = n / Piece::kLaneRows, r = n % Piece::kLaneRows;
      const Entry entry = positions[r].at[query];
      const Run* runs =
          opaque(reinterpret_cast<const Run*>(own.weights(kind_, query) + entry) + lane_index() % 4);
#pragma unroll
      for (int k = 0; k < kItemHeads / kStep; k += kRunSteps) {
        const Run run = load_once(runs + k / kRunSteps * 4, entry != kUnlisted);
#pragma unroll
        for (int i = 0; i < 2 * kRunSteps; ++i)
          weights_.block[0][query * kItemHeads / kStep + k + i / 2][i % 2 * 2 + r] = run.at[i];
      }
    }
  }

  DEVICE void start(Piece& piece, int column, bool adds) {
    if constexpr (kWgmma) {
      start_product<kItemRows>(piece, weights_, by_depth(tile_, column), adds);
    } else {
      if (!adds) piece.clear();
      multiply_add<kItemRows>(piece, weights_, right(tile_, column));
    }
  }

 private:
  // Where it can, a lane loads 16 adjacent bytes of a WeightRow, and uses them in two steps of the product.
  static constexpr int kRunSteps = kItemHeads > kStep ? 2 : 1;
  using Run = Vector<u32, 2 * kRunSteps>;

  // That permutes the summed axis, so the tile's rows are permuted alike.
  static DEVICE int head_at(u32 row) {
    const u32 fragment = row % 8 / 2 * kRunSteps + row / kStep % kRunSteps;
    return row / (kRunSteps * kStep) * kRunSteps * kStep + fragment / 4 * kStep + (row & 9) +
           fragment % 4 * 2;
  }

  const int kind_;
  const Tile tile_;
  Fragments<Mma::kRows, kItemRows> weights_;
};

// Adds kColumns columns of dK or of dV, as `kind` says, or with kMerged of their sum.
template <bool kMerged, int kColumns>
class KeyGradientSlice {
  static constexpr int kStride = kWarps * kStep;
  using Writer = KeySumWriter<kOrdered>;

 public:
  DEVICE KeyGradientSlice(const Item& item, int keys, int kind, int first_column)
      : item_(item), own_{item.args}, keys_(keys), kind_(kind), first_column_(first_column) {}

  DEVICE void add() {
    int first = warp_index() * kStep;
    load_positions(first);
    product_.load_tile(item_, first_column_);
    if constexpr (kMerged) merged_.load_tile(item_, first_column_);
    Copy::commit();
    load_weights(first);
    Copy::wait();
    if constexpr (kWgmma) fence_proxy_async();
    __syncthreads();
    // A warpgroup's warps stay together.
    for (const int lead = kWgmma ? first % kWarpgroupRows : 0; first - lead < keys_; first += kStride) {
#pragma unroll
      for (int n = 0; n < Writer::kOwnRows; ++n) {
        const bool is_own_row = kOrdered && rows_[n] != kNoRow;
        writer_.aim(n, item_.args.sums, is_own_row ? own_.first + first + Writer::key(n) : rows_[n]);
      }
      Piece piece;
      start(piece, 0);
      load_positions(first + kStride);
      add_pieces<0>(piece, first);
    }
    __syncthreads();
  }

 private:
  // Keys past the union's end repeat its last, and are not added.
  DEVICE void load_positions(int first) {
#pragma unroll
    for (int r = 0; r < Piece::kLaneRows; ++r)
      positions_[r] = own_.positions()[lesser(first + lane_row(r), keys_ - 1)];
  }

  DEVICE void load_weights(int first) {
#pragma unroll
    for (int n = 0; n < Writer::kOwnRows; ++n)
      rows_[n] = first + Writer::key(n) < keys_ ? own_.union_rows()[first + Writer::key(n)] : kNoRow;
    product_.load_weights(own_, positions_);
    if constexpr (kMerged) merged_.load_weights(own_, positions_);
  }

  DEVICE void start(Piece& piece, int column) {
    product_.start(piece, column, false);
    if constexpr (kMerged) merged_.start(piece, column, true);
  }

  // The next piece's product, or the next keys' loads, run while this piece is added.
  template <int kColumn>
  DEVICE void add_pieces(Piece& piece, int first) {
    constexpr int kNext = kColumn + Piece::kColumns;
    if constexpr (kWgmma) finish_products<0>(piece);
    Piece next;
    if constexpr (kNext < kColumns) {
      start(next, kNext);
    } else {
      load_weights(first + kStride);
    }
    const bool of_keys = kind_ == kScoreGradients;
    writer_.template add<kColumns - kColumn>(piece, of_keys && !kMerged ? item_.p.problem.scale : 1,
                                             (of_keys ? 0 : kKeySums) + first_column_ + kColumn);
    if constexpr (kNext < kColumns) add_pieces<kNext>(next, first);
  }

  const Item& item_;
  const Workspace own_;
  const int keys_, kind_, first_column_;
  KeyProduct<kColumns> product_{kind_, 0}, merged_{kProbabilities, 1};
  // These describe the warp's next keys.
  Positions positions_[Piece::kLaneRows];
  int rows_[Writer::kOwnRows];
  Writer writer_;
};

// Adds all kWidth columns, in the fewest slices that fit.
template <bool kMerged, int kWidth>
DEVICE void add_key_gradient(const Item& item, int keys, int kind) {
  constexpr int kPieces = ceil_div(kWidth, Piece::kColumns);
  constexpr int kFitting = SHARED_BYTES / ((1 + kMerged) * kItemRows * kPanelPitch);
  constexpr int kColumns = lesser(ceil_div(kPieces, ceil_div(kPieces, kFitting)) * Piece::kColumns, kWidth);
#pragma unroll 1
  for (int first = 0; first + kColumns <= kWidth; first += kColumns)
    KeyGradientSlice<kMerged, kColumns>(item, keys, kind, first).add();
  if constexpr (constexpr int kRest = kWidth % kColumns; kRest > 0)
    KeyGradientSlice<kMerged, kRest>(item, keys, kind, kWidth - kRest).add();
}

// The union of the item's lists has `keys` keys.
DEVICE void add_key_gradients(const Item& item, int keys) {
  if (keys == 0) return;
  if constexpr (kHeadDim == kValueDim) {
    if (item.args.sums.merged) return add_key_gradient<true, kHeadDim>(item, keys, kScoreGradients);
#pragma unroll 1
    for (int kind = 0; kind < kWeightKinds; ++kind) add_key_gradient<false, kHeadDim>(item, keys, kind);
  } else {
    add_key_gradient<false, kValueDim>(item, keys, kProbabilities);
    add_key_gradient<false, kHeadDim>(item, keys, kScoreGradients);
  }
}

}  // namespace ad
