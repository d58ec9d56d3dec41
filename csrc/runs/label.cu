// Numbers the pairs of pairs.cuh. A thread takes one tile of keys of one entry of kv_indices.
#include "runs/entries.cuh"
#include "runs/pairs.cuh"

namespace ad {

extern "C" __global__ void __launch_bounds__(kThreads) runs_label(const LabelArguments args) {
  const Params& p = args.params;
  const u32 index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= args.pairs.count) return;
  const u32 entry = index / kTilesOfRun, list = entry / args.lists.length;
  Pair pair = {int(list / p.problem.q_rows), int(list % p.problem.q_rows)};
  const Sequence sequence = pair.sequence(p);
  const int query = pair.query_row - sequence.q_first;
  const i64 run = listed_run(args.lists, sequence, pair.kv_head(p.problem), query, entry % args.lists.length);

  i64 number = kNoPair;
  if (Span{0, sequence.q_len}.contains(query) && run >= 0 && run <= kFar / kIndexBlock) {
    const int first = run * kIndexBlock + index % kTilesOfRun * kBlockKeys;
    pair.key_row = sequence.k_first + first;
    if (!tile_from(first).within(sequence.keys_of({query, query + 1})).empty())
      number = pair.number(p.problem, args.pairs.section_shift);
  }
  args.pairs.numbers[index] = number;
}

}  // namespace ad
