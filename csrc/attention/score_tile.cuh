// Applies a ScoreMod, and dropout, to a warp's tile of scores in any LaneLayout.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score_mod.cuh"

namespace ad {

// With kTransposed, the tile's rows are keys and its columns are queries.
template <class Scores, bool kTransposed = false, class Mod = ScoreMod<>>
class ScoreTile {
 public:
  const Mod& mod;

  // `first_query` and `first_key` are the warp's. On tensor cores they are multiples of 16.
  DEVICE ScoreTile(const Mod& score_mod, int first_query, int first_key, typename Scores::Lane lane = {})
      : mod(score_mod),
        queries_{first_query, first_query + (kTransposed ? Scores::kColumns : Scores::kRows)},
        keys_{first_key, first_key + (kTransposed ? Scores::kRows : Scores::kColumns)},
        query_(first_query + (kTransposed ? lane.column : lane.row)),
        key_(first_key + (kTransposed ? lane.row : lane.column)) {}

  DEVICE ScoreIndex index(int r, int c) const {
    const int down = Scores::row_step(r), across = Scores::column_step(c);
    return {query_, key_, kTransposed ? across : down, kTransposed ? down : across};
  }

  // Loads a half-precision bias now, so that a product can hide the wait. It takes a register for each pair.
  DEVICE void prefetch_bias() {
    if constexpr (kLoadsPairs) {
      Scores::each([&](int r, int c) {
        if (c % 2 == 0) bias_[r][c / 2] = load_bias_pair(r, c);
      });
      prefetched_ = true;
    }
  }

  // Takes a half-precision bias from an operand in shared memory that is laid out like the scores.
  template <class Operand>
  DEVICE void take_bias(const Operand& source) {
    static_assert(kInMmaLayout && Scores::kRows == 16);
#pragma unroll
    for (int n = 0; n < Scores::kColumns / 16; ++n) {
      u32 block[4];
      source.load(block, 0, n);
#pragma unroll
      for (int i = 0; i < 4; ++i) bias_[i % 2][2 * n + i / 2] = block[i];
    }
    prefetched_ = true;
  }

  // Issues score_mod's loads now, so that a product can hide them. The lanes of a column divide the work.
  DEVICE void hoist_loads() {
    static_assert(kInMmaLayout);
    if constexpr (kHasScoreMod) {
#pragma unroll
      for (int r = 0; r < Scores::kLaneRows; ++r) of_row_[r] = mod.hoist(index(r, 0));
#pragma unroll
      for (int i = 0; i < kOwnColumns; ++i) {
        const int across = (i / 2 * kWarpSize + lane_index()) * 2 + i % 2;
        of_column_[i] = kTransposed ? mod.hoist({queries_.begin + across, key_}).by_query
                                    : mod.hoist({query_, keys_.begin + across}).by_key;
      }
      hoisted_ = true;
    }
  }

  DEVICE bool is_at_edge() const { return !mod.sequence.sees_all(queries_, keys_); }

  // A kernel with kHasMaskBits must hand them over before apply().
  template <class Bits>
  DEVICE void take_mask(const Bits& bits) {
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r) mask_[r] = kHasMaskBits ? bits.word[r] : 0;
  }

  // A kernel with kCommonKeys must call this before apply(). A transposed tile needs one byte for each row.
  DEVICE void prefetch_mask(bool mixed) {
    if constexpr (kMaskLayout == kCommonKeys) {
      static_assert(kMaskLayout != kCommonKeys || kTransposed);
#pragma unroll
      for (int r = 0; r < Scores::kLaneRows; ++r) mask_[r] = mod.load_common_mask(index(r, 0), mixed);
    }
  }

  // Turns q.k into scores, and hidden ones into -inf. `mixed` says that the mask must be read. A caller that
  // knows the tile to lie inside every row's window can say so with `at_edge`.
  DEVICE void apply(Scores& scores, bool mixed, bool at_edge = true) const {
    transform(scores, [](int, int, auto) {});
    hide(scores, mixed, at_edge);
  }

  // For backward passes. It also calls keep(r, c, result) with ScoreMod::score()'s result for each score.
  template <class Keep>
  DEVICE void apply(Scores& scores, bool mixed, bool at_edge, Keep keep) const {
    transform(scores, keep);
    hide(scores, mixed, at_edge);
    // Queries that don't exist get weights of zero from their row terms, unless score_mod makes a NaN.
    if (kHasScoreMod && queries_.end > mod.sequence.q_len) {
      Scores::each([&](int r, int c) {
        if (index(r, c).own_query() >= mod.sequence.q_len) scores.at(r, c) = -infinity();
      });
    }
  }

  // Calls visit(r, c, kept) for each of this lane's scores.
  template <class Visit>
  DEVICE void with_dropout(const Dropout& dropout, Visit visit) const {
    Scores::each([&](int r, int c) {
      if constexpr (!kHasDropout || !kInMmaLayout) {
        visit(r, c, dropout.keeps(index(r, c)));
      } else if (r % 2 == 0 && c % 4 < 2) {
        const Dropout::Draw draw = dropout.draw(index(r, c));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int far_row = i / 2, far_column = i % 2;
          visit(r + far_row, c + 2 * far_column,
                draw.keeps(kTransposed ? far_column : far_row, kTransposed ? far_row : far_column));
        }
      }
    });
  }

  DEVICE void drop(const Dropout& dropout, Scores& weights) const {
    with_dropout(dropout, [&](int r, int c, bool kept) { weights.at(r, c) = kept ? weights.at(r, c) : 0; });
  }

 private:
  // In the MMA layout, a lane holds all four scores of a dropout draw, and has registers for the bias.
  static constexpr bool kInMmaLayout = Scores::row_step(1) == 8 && Scores::column_step(2) == 8;
  static constexpr bool kLoadsPairs = kBiasLayout == kPairedKeys && kInMmaLayout && !kTransposed;
  static constexpr int kOwnColumns = ceil_div(Scores::kColumns, 2 * kWarpSize) * 2;

  template <class Keep>
  DEVICE void transform(Scores& scores, Keep keep) const {
    u32 pair[Scores::kLaneRows] = {};
    Scores::each([&](int r, int c) {
      const bool paired = kLoadsPairs || (kHasBias && prefetched_);
      if (paired && c % 2 == 0) pair[r] = load_bias_pair(r, c);
      const u32 bias = paired ? pair[r] >> c % 2 * 16 : mod.load_bias(index(r, c));
      const auto result = mod.score(scores.at(r, c), bias, index(r, c));
      scores.at(r, c) = result.score;
      keep(r, c, result);
    });
    // The loop is separate, since the compiler won't reuse score_mod's loads across a load of the bias.
    if constexpr (kHasScoreMod) {
      Hoisted::Axis column;
      Scores::each([&](int r, int c) {
        if (hoisted_ && r == 0) column = hoisted_column(c);
        const Hoisted known = kTransposed ? Hoisted{column, of_row_[r].by_key, hoisted_}
                                          : Hoisted{of_row_[r].by_query, column, hoisted_};
        scores.at(r, c) = mod.modify(scores.at(r, c), index(r, c), known);
      });
    }
  }

  DEVICE Hoisted::Axis hoisted_column(int c) const {
    Hoisted::Axis column = of_column_[c / 16 * 2 + c % 2];
#pragma unroll
    for (int slot = 0; slot < Hoisted::kMost; ++slot) {
      if (slot < column.count)
        column.value[slot] = __shfl_sync(kAllLanes, column.value[slot], c % 16 / 2 * 4 + lane_index() % 4);
    }
    return column;
  }

  DEVICE void hide(Scores& scores, bool mixed, bool at_edge) const {
    if (kHasMask && mixed) {
      Scores::each([&](int r, int c) {
        if (!is_shown(r, c)) scores.at(r, c) = -infinity();
      });
    }
    if (at_edge && is_at_edge()) hide_outside_window(scores);
  }

  DEVICE bool is_shown(int r, int c) const {
    if constexpr (kMaskLayout == kCommonKeys) return mask_[r];
    return kHasMaskBits ? mask_[r] & 1u << c % 32 : mod.mask(index(r, c));
  }

  DEVICE u32 load_bias_pair(int r, int c) const {
    return prefetched_ ? bias_[r][c / 2] : mod.template load_bias<kLoadsPairs ? 2 : 1>(index(r, c));
  }

  DEVICE void hide_outside_window(Scores& scores) const {
#pragma unroll
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const int row = (kTransposed ? key_ : query_) + Scores::row_step(r),
                column = kTransposed ? query_ : key_;
      const Span seen =
          kTransposed ? mod.sequence.queries_of({row, row + 1}) : mod.sequence.keys_of({row, row + 1});
      const int begin = Scores::columns_before(seen.begin - column),
                end = Scores::columns_before(seen.end - column);
#pragma unroll
      for (int first = 0; first < Scores::kLaneColumns; first += 32) {
        // Testing bits takes a third of the instructions that comparing with both bounds does.
        const u32 visible = low_bits(end - first) & ~low_bits(begin - first);
#pragma unroll
        for (int c = first; c < lesser(first + 32, Scores::kLaneColumns); ++c) {
          if (!(visible & 1u << (c - first))) scores.at(r, c) = -infinity();
        }
      }
    }
  }

  static DEVICE u32 low_bits(int count) { return __funnelshift_lc(~0u, 0, greater(count, 0)); }

  const Span queries_, keys_;
  const int query_, key_;  // Of this lane's first score.
  u32 bias_[Scores::kLaneRows][Scores::kLaneColumns / 2];
  u32 mask_[Scores::kLaneRows];
  Hoisted of_row_[Scores::kLaneRows];
  Hoisted::Axis of_column_[kOwnColumns];
  bool prefetched_ = false, hoisted_ = false;
};

}  // namespace ad
