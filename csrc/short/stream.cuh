// What the kernels whose warps hold whole rows of scores share: their tiles, and the loop over items.
#pragma once

#include "short/item.cuh"

namespace ad {

constexpr int kStages = STAGES;
constexpr int kDepth = round_up(kHeadDim, Mma::kDepth), kValueDepth = round_up(kValueDim, Mma::kDepth);

// Results leave in slices of so many columns, so that wide heads take no more registers than narrow ones.
constexpr int kSliceColumns = 64;

using QueryTile = SharedTile<kLength, kDepth>;
using KeyTile = SharedTile<kLength, kDepth>;
using ValueTile = SharedTile<kLength, kValueDepth>;
using Scores = Accumulator<kWarpRows, kLength>;

DEVICE void load_inputs(const Params& p, const Item& item, QueryTile q, KeyTile k, ValueTile v) {
  const Problem& s = p.problem;
  load_tile<kHeadDim, kThreads>(q, item.q_rows(p.in.q, s.q), 0, {0, item.sequence.q_len});
  load_tile<kHeadDim, kThreads>(k, item.k_rows(s, p.in.k, s.k), 0, item.sequence.keys);
  load_tile<kValueDim, kThreads>(v, item.k_rows(s, p.in.v, s.v), 0, item.sequence.keys);
}

// Calls load(item, stage) to start an item's copies, and solve(item, next item, stage) once they have landed.
// With two stages the next item loads meanwhile. With one, other blocks cover the wait.
template <class Load, class Solve>
DEVICE void stream_items(const Params& p, Item item, Load load, Solve solve) {
  load(item, 0);
  for (int stage = 0;; stage = (stage + 1) % kStages) {
    Copy::commit();
    const Item next = item.next(p);
    Copy::wait();
    __syncthreads();
    if (kStages == 2 && next.exists(p)) load(next, 1 - stage);
    solve(item, next, stage);
    if (!next.exists(p)) return;
    if constexpr (kStages == 1) {
      __syncthreads();
      load(next, 0);
    }
    item = next;
  }
}

struct Ignore {
  template <class Slice>
  DEVICE void operator()(const Slice&, int) const {}
};

// Writes the first `rows` of a warp's rows of a * b, each times its factor. They are kWidth wide, and leave
// by way of `staging`, which the warp must have to itself. also(slice, first column) sees each slice.
template <int kWidth, int kFirst = 0, class Left, class Tile, class Staging, class Also = Ignore>
DEVICE void store_product(const Left& a, const Tile& b, const float (&factor)[Scores::kLaneRows],
                          Staging staging, const Rows<Element>& destination, int rows, Also also = {}) {
  constexpr int kColumns = lesser(Tile::kWidth - kFirst, lesser(Staging::kWidth, kSliceColumns));
  auto slice = multiply<kWarpRows, kColumns, Tile::kRows>(a, right(b, kFirst));
  slice.scale_rows(factor);
  store_rows(slice, staging.base, {destination.first + kFirst, destination.stride}, rows, kWidth - kFirst);
  also(slice, kFirst);
  if constexpr (kFirst + kColumns < Tile::kWidth) {
    store_product<kWidth, kFirst + kColumns>(a, b, factor, staging, destination, rows, also);
  }
}

}  // namespace ad
