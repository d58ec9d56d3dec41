// Split-KV decoding with no tensor cores. Rows, blocks and warps share the work as in decode/split_kv.cu.
//
// Tiling: teams of lanes read K and V straight into registers, kStepKeys keys at a time for each warp.
// Waits: none but for a lane's own loads, until the block syncs in the epilogue.
#include "attention/split_epilogue.cuh"
#include "fp32/decode_team.cuh"
#include "fp32/planes.cuh"

namespace ad {

constexpr int kLaneScores = TeamScores::kLaneScores;

using DecodeWork = SplitWork<kRows, kStepKeys, 1, MAY_STREAM_K>;
using KeyColumns = LaneColumns<kHeadDim>;
using ValueColumns = LaneColumns<kValueDim>;
using Result = WarpResult<kRows, kValueDim>;

// This lane's columns of every row of Q: as floats or, for dp4a, as the int8 planes of planes.cuh.
class LaneQueries {
 public:
  DEVICE LaneQueries(const SplitArguments& args, const DecodeWork& work) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const GroupRow place = work.row(r);
      const auto row =
          QueryRows(args.params.in.q, args.params.problem.q, work.sequence, place.head)[place.query];
#pragma unroll
      for (int i = 0; i < KeyColumns::kCount; i += 4) {
        const auto piece = row.load<kTeamLanes * kPieceElements>(KeyColumns::column(i));
#pragma unroll
        for (int j = 0; j < 4; ++j) values_[r][i + j] = piece[j];
      }
      if constexpr (kUsesPlanes) split(r);
    }
  }

  // Gives this lane's share of the step's q.k.
  DEVICE void multiply(const StepRows<false>& keys, LaneScores& dots) const {
    Either<kUsesPlanes, int, float> partial[TeamScores::kCount];
    LaneMatrix<kTeamKeys, kRows>::each([&](int key, int r) {
      if constexpr (kUsesPlanes) {
        partial[r * kTeamKeys + key] = int_dot(keys, key, r);
      } else {
        partial[r * kTeamKeys + key] = float_dot(keys, key, r);
      }
    });
    TeamScores::gather(partial);
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) dots.at(0, i) = float(partial[i]) * unit_ * keys.scale(i);
  }

 private:
  DEVICE void split(int r) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < KeyColumns::kCount; ++i) largest = greater(largest, magnitude_bits(values_[r][i]));
    const PlaneSplitter<kTeamLanes> splitter(largest);
    if (r == TeamScores::own_row()) unit_ = splitter.unit;
#pragma unroll
    for (int i = 0; i < KeyColumns::kCount; i += 4) planes_[r][i / 4] = splitter.split(values_[r] + i);
  }

  DEVICE float float_dot(const StepRows<false>& keys, int key, int r) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < KeyColumns::kCount; ++i) sum = fmaf(values_[r][i], keys.at(key, i), sum);
    return sum;
  }

  DEVICE int int_dot(const StepRows<false>& keys, int key, int r) const {
    int sum = 0;
#pragma unroll
    for (int i = 0; i < KeyColumns::kCount; i += 4)
      sum = dot_bytes(planes_[r][i / 4].high, keys.word(key, i), sum);
    sum *= kPlaneRatio;
#pragma unroll
    for (int i = 0; i < KeyColumns::kCount; i += 4)
      sum = dot_bytes(planes_[r][i / 4].low, keys.word(key, i), sum);
    return sum;
  }

  float values_[kRows][KeyColumns::kCount];
  PlaneWords planes_[kRows][KeyColumns::kCount / 4];
  float unit_ = 1;  // The fixed-point scale of this lane's row.
};

// A lane's share of the result: the softmax of its own row, and its columns of every row's output.
class LaneOutput {
 public:
  DEVICE explicit LaneOutput(const Problem& s) : softmax_(s) {}

  DEVICE void add(LaneScores& scores, const StepRows<true>& values) {
    softmax_.update_serially(scores, [&](const float (&own)[1]) {
      float factor[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) factor[r] = __shfl_sync(kAllLanes, own[0], r * TeamScores::kRowLanes);
      sum_.scale_rows(factor);
    });
    scores.each([&](int, int i) { scores.at(0, i) *= values.scale(i); });
#pragma unroll
    for (int key = 0; key < kTeamKeys; ++key) {
      float weight[kRows];
      sum_.each([&](int r, int i) {
        if (i == 0) weight[r] = TeamScores::share(scores.element[0], r, key);
        sum_.at(r, i) = fmaf(weight[r], values.at(key, i), sum_.at(r, i));
      });
    }
  }

  DEVICE void store_partial(Result& result) const {
    const RowSoftmax whole = softmax_.whole_row(0);
    if (team_index() == 0 && member_index() % TeamScores::kRowLanes == 0)
      result.softmax[TeamScores::own_row()] = whole;
    sum_.each([&](int r, int i) {
      const float sum = RowLanes<kWarpSize - kTeamLanes>::row_sum(sum_.at(r, i));
      if (team_index() == 0 && ValueColumns::exists(i)) result.sum[r][ValueColumns::column(i)] = sum;
    });
  }

 private:
  OnlineSoftmax<LaneScores> softmax_;
  LaneMatrix<kRows, ValueColumns::kCount> sum_;
};

DEVICE void attend(const SplitArguments& args, const DecodeWork& work, int first_key, LaneOutput& output) {
  constexpr int kStride = kWarps * kStepKeys;
  const Params& p = args.params;
  const Sequence& sequence = work.sequence;
  const KeyRows key_source{p, sequence, work.kv_head, work.keys};
  const ValueRows value_source{p, sequence, work.kv_head, work.keys};
  const auto place = [&](int first) { return key_source.nearest(first + lane_index() % kStepKeys); };
  StepRows<false> keys;
  StepRows<true> values;
  keys.load(key_source, place(first_key));
  values.load(value_source, place(first_key));

  const LaneQueries queries(args, work);
  const GroupRow row = work.row(TeamScores::own_row());
  const PreciseScoreMod mod(p, sequence, row.head);

  // The next step's keys load while this step's values are used, and its values while its keys are.
  KeyPlace next = place(first_key + kStride);
  for (; first_key < work.keys.end; first_key += kStride) {
    const KeyPlace after_next = place(first_key + 2 * kStride);
    LaneScores scores;
    queries.multiply(keys, scores);
    keys.load(key_source, next);
    scores.each([&](int, int i) {
      scores.at(0, i) = mod(scores.at(0, i), {row.query, first_key + TeamScores::own_key(i)}, row.keys);
    });
    output.add(scores, values);
    values.load(value_source, next);
    next = after_next;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) fp32_decode(const SplitArguments args) {
  for (DecodeWork work(args); work.advance();) {
    const int warp = warp_index(), first_key = work.keys.begin + warp * kStepKeys;
    LaneOutput output(args.params.problem);
    if (first_key < work.keys.end) attend(args, work, first_key, output);
    SplitEpilogue<DecodeWork> epilogue(args, work);
    epilogue.read_counter();  // Any earlier, it would take registers from the loop.
    output.store_partial(Result::of(warp));
    epilogue.tag_counter();
    epilogue.combine(Result::of);
  }
}

}  // namespace ad
