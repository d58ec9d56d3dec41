// Dequantises the visible keys and values of an 8-bit cache into a workspace, for calls that read each many
// times. A paged cache becomes consecutive pages of kBlockKeys keys, with a block table of their own.
//
// Tiling: a block takes kBlockKeys keys of one head, and a thread runs of 16 channels. Threads never wait.
#include "attention/dequantize.cuh"
#include "attention/kv_source.cuh"
#include "attention/schedule.cuh"

namespace ad {

constexpr int kBlockKeys = BLOCK_KEYS, kRunChannels = sizeof(Chunk);

template <class Source>
DEVICE void dequantize_tile(const Source& source, int first, int rows, const Rows<Element>& target) {
  static_assert(Source::kWidth % kRunChannels == 0);
  constexpr int kRuns = Source::kWidth / kRunChannels, kAtOnce = 4;
#pragma unroll 1
  for (int start = threadIdx.x; start < rows * kRuns; start += kAtOnce * kThreads) {
    Chunk stored[kAtOnce];
    float scales[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const u32 index = start + n * kThreads;
      const int key = first + index / kRuns;
      const bool valid = source.valid.contains(key);
      const KeyPlace place = source.place(key, valid);
      stored[n] = load_chunk_or_zero(source.row(place) + index % kRuns * kRunChannels, valid);
      scales[n] = valid ? source.scale(place) : 0;
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const u32 index = start + n * kThreads;
      if (index >= rows * kRuns) break;
      const Dequantizer dequantize(scales[n]);
      Chunk* wide = reinterpret_cast<Chunk*>(target[index / kRuns] + index % kRuns * kRunChannels);
      wide[0] = dequantize(stored[n].word[0], stored[n].word[1]);
      wide[1] = dequantize(stored[n].word[2], stored[n].word[3]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) cache_dequantize(const DequantizeArguments args) {
  const Params& p = args.params;
  pdl_wait();
  pdl_launch_dependents();
  const Work<Along::kKeys, kBlockKeys> work(p, args.schedule, blockIdx.x);
  const Sequence& sequence = work.sequence;
  const int page = sequence.batch * args.schedule.tiles + work.slot;
  if (kPaged && work.head == 0 && threadIdx.x == 0) args.block_table[page] = page;

  // The forward kernel reads whole tiles, so zeros surround the visible keys.
  const Span seen = sequence.keys_of({0, sequence.q_len});
  const Span near = {seen.begin - kBlockKeys, seen.end + kBlockKeys};
  if (seen.empty() || near.within(work.span()).empty()) return;
  const int rows = kPaged ? kBlockKeys : lesser(work.rows(), kBlockKeys);
  const auto target = [&](void* data, const Strides& strides) -> Rows<Element> {
    if constexpr (!kPaged) return sequence.k_rows<Element>(data, strides, work.head, work.first);
    return {static_cast<Element*>(data) + offset_of(strides, page, work.head, 0), strides.row};
  };
  const Span own = seen.within(work.span());
  dequantize_tile(KeySource{p, sequence, work.head, own}, work.first, rows, target(args.k, args.k_strides));
  dequantize_tile(ValueSource{p, sequence, work.head, own}, work.first, rows, target(args.v, args.v_strides));
}

}  // namespace ad
