// Finds the ChannelTerms of 8-bit products, from a sample of the tokens. Any terms would give the right
// result, since the scales that guard each type's range are found later, from all tokens. Good ones round
// less.
//
// Tiling: a block takes one key head of one sequence, and a thread eight channels of some samples.
// Waits: the block syncs twice for each mean that it takes.
#include "attention/eight_bit.cuh"
#include "attention/kv_source.cuh"

namespace ad {

constexpr int kSamples = 128;
constexpr int kRowThreads = kHeadDim / kChunkElements, kRowsAtOnce = kThreads / kRowThreads;
static_assert(kHeadDim == kValueDim && kRowThreads <= kWarpSize && kSamples % kRowsAtOnce == 0);
// A channel counts as at least this share of the average one, since the sample may have missed its peaks.
constexpr float kLeastKeyShare = 0x1p-4f, kLeastValueShare = 0x1p-8f;

using Channels = Vector<float, kChunkElements>;
static_assert(SHARED_BYTES >= kThreads * sizeof(Channels));

DEVICE int first_channel() { return threadIdx.x % kRowThreads * kChunkElements; }
DEVICE int spread_over(Span tokens, int sample) {
  return tokens.begin + i64(2 * sample + 1) * tokens.size() / (2 * kSamples);
}

class Sample {
 public:
  // row(n) gives the start of the n-th sample.
  template <class Row>
  DEVICE Sample(Span tokens, Row row) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const Element* start = row(i * kRowsAtOnce + threadIdx.x / kRowThreads);
      chunks_[i] = tokens.empty() ? Chunk{} : *reinterpret_cast<const Chunk*>(start + first_channel());
    }
  }

  DEVICE Channels mean() const {
    return mean_of([](float x, int) { return x; });
  }
  DEVICE Channels deviation(const Channels& centre = {}) const {
    return mean_of([&](float x, int c) { return fabsf(x - centre.at[c]); });
  }

 private:
  static constexpr int kOwn = kSamples / kRowsAtOnce;

  // What is not finite counts as zero, so that it spoils only the tile that it lies in.
  template <class Term>
  DEVICE Channels mean_of(Term term) const {
    Channels sum = {};
#pragma unroll
    for (int n = 0; n < kOwn * kChunkElements; ++n) {
      const int c = n % kChunkElements;
      const float x = term(from_bits<Element>(chunks_[n / kChunkElements].word[c / 2] >> c % 2 * 16), c);
      sum.at[c] += fabsf(x) < infinity() ? x / kSamples : 0;
    }
    Channels* parts = &shared_at<Channels>(shared_base());
    __syncthreads();
    parts[threadIdx.x] = sum;
    __syncthreads();
    sum = {};
    for (int row = 0; row < kRowsAtOnce; ++row) {
      const Channels part = parts[row * kRowThreads + threadIdx.x % kRowThreads];
#pragma unroll
      for (int c = 0; c < kChunkElements; ++c) sum.at[c] += part.at[c];
    }
    return sum;
  }

  Chunk chunks_[kOwn];
};

// Over all channels. One stands in for nothing.
DEVICE float average(const Channels& sizes) {
  float sum = 0;
#pragma unroll
  for (const float size : sizes.at) sum += size / kHeadDim;
  sum = reduce_lanes<kRowThreads - 1>(sum, [](float a, float b) { return a + b; });
  return sum > 0x1p-100f ? sum : 1;
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_survey(const QuantizeKeysArguments args) {
  const Params& p = args.params;
  const Problem& s = p.problem;
  pdl_wait();
  pdl_launch_dependents();
  const int kv_head = blockIdx.x % s.kv_heads;
  const Sequence sequence(p, blockIdx.x / s.kv_heads);
  const Span queries = {0, sequence.q_len}, seen = sequence.keys_of(queries);
  const Sample q(queries, [&](int n) {
    return sequence.q_rows<const Element>(p.in.q, s.q,
                                          kv_head * s.group + n % s.group)[spread_over(queries, n)];
  });
  const Sample k(seen, [&](int n) { return KeySource{p, sequence, kv_head}.rows[spread_over(seen, n)]; });
  const Sample v(kFloat8Values ? seen : Span{0, 0},
                 [&](int n) { return ValueSource{p, sequence, kv_head}.rows[spread_over(seen, n)]; });

  const Channels mean = k.mean(), k_size = k.deviation(mean), q_size = q.deviation();
  const Channels v_mean = v.mean(), v_size = v.deviation(v_mean);
  const float k_average = average(k_size), q_average = average(q_size), v_average = average(v_size);
  if (threadIdx.x >= kRowThreads) return;
  ChannelTerms& terms = channel_terms(args.eight_bit, p, sequence, kv_head);
#pragma unroll
  for (int c = 0; c < kChunkElements; ++c) {
    terms.mean[first_channel() + c] = mean.at[c];
    terms.balance[first_channel() + c] =
        sqrtf((k_size.at[c] / k_average + kLeastKeyShare) / (q_size.at[c] / q_average + kLeastKeyShare));
    terms.value_mean[first_channel() + c] = v_mean.at[c];
    terms.value_unit[first_channel() + c] = v_size.at[c] + v_average * kLeastValueShare;
  }
}

}  // namespace ad
