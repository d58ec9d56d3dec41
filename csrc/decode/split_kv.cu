// Split-KV decoding (Flash-Decoding): attention for few queries, at the speed of memory.
//
// Tiling: the queries of a GQA group's heads are the rows of one tile, so they share one read of K and V.
// Blocks split the keys by the lengths on the device, and a block's warps split them again, each with its own
// online softmax.
// Waits: a warp waits only for its own ring of copies, or its team's. The block syncs in the epilogue.
#include "attention/group_rows.cuh"
#include "attention/split_epilogue.cuh"
#include "decode/ring.cuh"

namespace ad {

using Scores = Accumulator<kRows, kTileKeys>;
using Output = Accumulator<kRows, kValueDepth>;

// A warp's result takes the place of its ring. The padding keeps its rows in different banks.
using Result = WarpResult<kRows, kValueDepth + 8, kWarpBytes>;
static_assert(KeyRing::kBytes <= kWarpBytes);

// The next tile's bias is loaded before the ring is refilled, for the reason given in KeyRing::request().
using BiasBits = Accumulator<kRows, kTileKeys, u32>;

template <class Visit>
DEVICE void each_score(const Params& p, const DecodeWork& work, int first_key, Visit visit) {
  const auto index = [&](int query, int c) {
    return ScoreIndex{query, first_key + lane_column(), 0, Scores::column_step(c)};
  };
  each_of_group<Scores>(p, work, 0, index, visit);
}

DEVICE void load_bias(BiasBits& bias, const Params& p, const DecodeWork& work, int first_key) {
  each_score(p, work, first_key,
             [&](int r, int c, const auto& mod, ScoreIndex at, Span) { bias.at(r, c) = mod.load_bias(at); });
}

DEVICE void apply_score_mod(Scores& scores, const BiasBits& bias, const Params& p, const DecodeWork& work,
                            int first_key) {
  const Sequence& sequence = work.sequence;
  if (ScoreMod<>::kIsIdentity && sequence.sees_all({0, sequence.q_len}, {first_key, first_key + kTileKeys}))
    return;
  each_score(p, work, first_key, [&](int r, int c, const auto& mod, ScoreIndex at, Span seen) {
    scores.at(r, c) = mod(scores.at(r, c), bias.at(r, c), at, seen);
  });
}

DEVICE void store_partial(Result& result, int rows, const OnlineSoftmax<Scores>& softmax,
                          const Output& output, float unit) {
#pragma unroll
  for (int r = 0; r < Scores::kLaneRows; ++r) {
    const int row = lane_row(r);
    const RowSoftmax whole = softmax.whole_row(r);
    if (row >= rows) continue;
    if (lane_column() == 0) result.softmax[row] = whole;
#pragma unroll
    for (int c = 0; c < Output::kLaneColumns; ++c) {
      if (c & kOutputPartner) continue;
      float& target = result.sum[row][output_column(c)];
      reinterpret_cast<Vector<float, 2>&>(target) = {
          {output.at(r, c) * unit, output.at(r, c + kOutputPartner) * unit}};
    }
  }
}

DEVICE void attend(const SplitArguments& args, const DecodeWork& work) {
  const Params& p = args.params;
  KeyRing ring(args, work);
  SplitEpilogue<DecodeWork> epilogue(args, work);
  Fragments<kRows, kDepth> q;
  BiasBits bias;
  pdl_wait();
  ring.fill([&] {
    q = load_group_queries<kRows, kDepth>(p, work);
    load_bias(bias, p, work, greater(ring.first_key(), 0));
    epilogue.read_counter();
  });
  epilogue.tag_counter();

  OnlineSoftmax<Scores> softmax(p.problem);
  ValueUnit value_unit;
  Output output;
  output.clear();

  for (; !ring.empty(); ring.refill()) {
    const Stage stage = ring.wait();
    Scores scores = multiply_keys<kTileKeys>(q, stage.k);
    if constexpr (kQuantized) apply_key_scales(scores, stage.k_scales);
    apply_score_mod(scores, bias, p, work, ring.first_key());
    load_bias(bias, p, work, ring.next_first_key());
    softmax.update(scores, [&](const auto& factor) { output.scale_rows(factor); });
    if constexpr (kQuantized) value_unit.scale(scores, stage.v_scales, output);
    multiply_add_values(output, Fragments(scores), stage.v);
  }
  if (work.is_last()) pdl_launch_dependents();
  store_partial(Result::of(warp_index()), work.rows(), softmax, output, value_unit.unit());
  epilogue.combine(Result::of);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode_split_kv(const SplitArguments args) {
  // Without these, a block finds its keys without reading memory, even before the previous kernel ends.
  if (kHasMask || args.split.has_bounds) pdl_wait();
  for (DecodeWork work(args); work.advance();) attend(args, work);
}

}  // namespace ad
