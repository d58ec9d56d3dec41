// Attention for few queries, at the speed of memory. The query heads of a group form the rows of one tile, so
// they share one read of K and V. Blocks split the keys, and each block's warps split them again.
#include "flash/decode_ring.cuh"
#include "flash/quantized.cuh"
#include "flash/warp_softmax.cuh"

namespace ad {

using Scores = Accumulator<kRows, kTileKeys>;
using Output = Accumulator<kRows, kValueDepth>;

// What a warp leaves for the block to join, in the space that was its ring.
struct WarpResult {
  static constexpr int kPitch = kValueDepth + 8;  // Keeps a warp's rows in different banks.
  alignas(16) float sum[kRows][kPitch];
  RowSoftmax softmax[kRows];
};
static_assert(sizeof(WarpResult) <= kWarpBytes && KeyRing::kBytes <= kWarpBytes);

DEVICE WarpResult& result_of(int warp) { return shared_at<WarpResult>(shared_base() + warp * kWarpBytes); }

// One of a lane's rows. A row that does not exist takes the first one's place, with a query of zeros.
struct LaneRow {
  int query, head;
  bool exists;
  Span keys;

  LaneRow() = default;

  DEVICE LaneRow(const SplitArguments& args, const DecodeWork& work, int r) {
    const Problem& s = args.params.problem;
    exists = work.has_row(s, args.split, lane_row() + row_step(r));
    const int row = exists ? lane_row() + row_step(r) : 0;
    query = work.query(s, row);
    head = work.head(s, row);
    const Span seen = work.sequence.keys_of({query, query + 1});
    keys = {greater(seen.begin, work.keys.begin), lesser(seen.end, work.keys.end)};
  }
};

DEVICE Fragments<kRows, kDepth> load_queries(const Params& p, const Sequence& sequence,
                                             const LaneRow (&rows)[Scores::kLaneRows]) {
  Fragments<kRows, kDepth> q;
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const Element* row = rows_of<const Element>(p.in.q, p.problem.q, sequence.batch, rows[r].head,
                                                sequence.q_first)[rows[r].query];
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      const auto pair = [&](int column) {
        return rows[r].exists && k * 16 + column < kHeadDim
                   ? *reinterpret_cast<const u32*>(row + k * 16 + column)
                   : 0;
      };
      u32 &low = q.block[r / 2][k][r % 2], &high = q.block[r / 2][k][r % 2 + 2];
      if constexpr (kQuantized) {
        constexpr u32 kEvenHalves = 0x5410, kOddHalves = 0x7632;
        const u32 first = pair(2 * lane_column()), second = pair(2 * lane_column() + 2);
        low = __byte_perm(first, second, kEvenHalves);
        high = __byte_perm(first, second, kOddHalves);
      } else {
        low = pair(lane_column());
        high = pair(lane_column() + 8);
      }
    }
  }
  return q;
}

DEVICE void load_scales(float (&scales)[Scores::kLaneColumns], u32 address) {
#pragma unroll
  for (int c = 0; c < Scores::kLaneColumns; ++c) {
    scales[c] = shared_at<Vector<float, 2>>(address + (lane_column() + column_step(c & ~1)) * sizeof(float))
                    .at[c % 2];
  }
}

// ScoreTile's work, for rows that differ in head.
DEVICE void prepare_scores(Scores& scores, const Params& p, const Sequence& sequence,
                           const LaneRow (&rows)[Scores::kLaneRows], int first_key) {
  const int key = first_key + lane_column();
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const HeadScores head(p, sequence.batch, rows[r].head);
    const int query = rows[r].query;
#pragma unroll
    for (int c = 0; c < Scores::kLaneColumns; ++c) {
      const int step = column_step(c);
      const float raw = kHasSoftcap ? squash<true>(p.problem, scores.at(r, c)) : scores.at(r, c);
      const float bias = kHasBias ? to_float(head.bias.at(query, key, step)) : 0;
      const float score = head.score(p.problem, raw, bias, HeadScores::distance(sequence, query, key + step));
      const bool unmasked = !kHasMask || head.mask.at(query, key, step);
      scores.at(r, c) = unmasked && rows[r].keys.contains(key + step) ? score : -infinity();
    }
  }
}

DEVICE void join_warps(const SplitArguments& args, const DecodeWork& work) {
  constexpr int kRowThreads = kValueDim / 4;
  const Problem& s = args.params.problem;
  for (int i = threadIdx.x; i < kRows * kRowThreads && work.has_row(s, args.split, i / kRowThreads);
       i += THREADS) {
    const int row = i / kRowThreads, column = i % kRowThreads * 4;
    const auto part = [&](int warp) -> PartialRow {
      const WarpResult& result = result_of(warp);
      return {result.softmax[row], reinterpret_cast<const Vector<float, 4>&>(result.sum[row][column])};
    };
    PartialRow whole = part(0);
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) whole.absorb(part(warp), exponent_scale(s));
    whole.deliver(args, work, row, column);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    flash_decode(const SplitArguments args) {
  const Params& p = args.params;
  wait_for_previous_kernel();
  const DecodeWork work(p, args.split);
  if (work.parts == 0 || !work.has_row(p.problem, args.split, 0)) return;
  KeyRing ring(args, work);

  LaneRow rows[Scores::kLaneRows];
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) rows[r] = LaneRow(args, work, r);
  const Fragments<kRows, kDepth> q = load_queries(p, work.sequence, rows);
  WarpSoftmax<kRows> softmax(p.problem);
  ValueUnit value_unit;
  Output output;
  output.clear();

  for (; !ring.empty(); ring.refill()) {
    const Stage stage = ring.wait();
    Scores scores;
    scores.clear();
    float scales[Scores::kLaneColumns];
    if constexpr (kQuantized) {
      multiply_add_keys(scores, q, stage.k);
      load_scales(scales, stage.k_scales);
      Scores::each([&](int r, int c) { scores.at(r, c) *= scales[c]; });
    } else {
      multiply_add<kDepth>(scores, q, right_transposed(stage.k));
    }
    prepare_scores(scores, p, work.sequence, rows, ring.first_key());
    softmax.weigh(scores, [&](const auto& factor) { output.scale_rows(factor); });
    if constexpr (kQuantized) {
      load_scales(scales, stage.v_scales);
      value_unit.scale(scores, scales, output);
      multiply_add_values(output, to_fragments(scores), stage.v);
    } else {
      multiply_add<kTileKeys>(output, to_fragments(scores), right(stage.v));
    }
  }
  let_next_kernel_start();

  WarpResult& result = result_of(warp_index());
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const int row = lane_row() + row_step(r);
    const RowSoftmax whole = softmax.whole_row(r);
    if (!rows[r].exists) continue;
    if (lane_column() == 0) result.softmax[row] = whole;
#pragma unroll
    for (int c = 0; c < Output::kLaneColumns; ++c) {
      result.sum[row][kQuantized ? widened_column(c) : lane_column() + column_step(c)] =
          output.at(r, c) * value_unit.unit();
    }
  }
  __syncthreads();
  join_warps(args, work);
}

}  // namespace ad
