// What one item of the Hopper forward pass is: usually a tile of one head's queries, with all their keys.
//
// Few queries would leave most rows of a tile and most multiprocessors idle. So with kPacksGqa, a tile holds
// the same queries of several heads of a GQA group, head after head, and split-KV shares out the keys.
#pragma once

#include "attention/schedule.cuh"
#include "attention/split_kv.cuh"
#include "sm90/pipeline.cuh"

namespace ad {

constexpr int kBlockQueries = kConsumers * kWarpgroupRows, kBlockKeys = BLOCK_KEYS;
constexpr bool kPacksGqa = PACK_GQA;

DEVICE u32 key_parts(const Sm90ForwardArguments& args) { return kPacksGqa ? args.split.num_splits : 1; }
DEVICE int head_shift(const Sm90ForwardArguments& args) { return kPacksGqa ? args.head_shift : 0; }
DEVICE int head_rows(const Sm90ForwardArguments& args) { return kBlockQueries >> head_shift(args); }

struct QueryWork {
  Sequence sequence;  // Its keys are those of this part.
  int head, heads = 1;
  int slot;  // The tile's number among its heads' tiles.
  Span queries;
  int part;

  DEVICE QueryWork(const Sm90ForwardArguments& args, u32 ticket) : part(ticket % key_parts(args)) {
    const Work<Along::kQueries, kBlockQueries> tile(args.params, args.schedule, ticket / key_parts(args),
                                                    head_shift(args));
    sequence = tile.sequence;
    head = tile.head;
    slot = tile.slot;
    queries = {tile.first, lesser(tile.first + head_rows(args), sequence.q_len)};
    if constexpr (kPacksGqa) {
      choose_heads(args.params.problem.group, head_shift(args));
      choose_keys(key_parts(args));
    }
  }

 private:
  // The schedule counts packs of heads. A group's last pack may be short.
  DEVICE void choose_heads(u32 group, int shift) {
    const u32 packs = ((group - 1) >> shift) + 1, within = head % packs << shift;
    head = head / packs * group + within;
    heads = lesser(1u << shift, group - within);
  }

  DEVICE void choose_keys(u32 parts) {
    const Span tiles = sequence.keys_of(queries).tiles<kBlockKeys>();
    const auto edge = [&](u32 n) { return int(tiles.begin + tiles.size() * n / parts) * kBlockKeys; };
    sequence.keys = sequence.keys.within({edge(part), edge(part + 1)});
  }
};

// What the consumers know of it. TileNote::number() says which slot holds it.
struct Item {
  Sequence sequence;
  int head, first_query;
  Span keys;  // Those whose values may be used.
  int heads, part;

  // For the warp whose 16 rows begin at `row`. One with no head gets queries that don't exist.
  DEVICE int head_at(const Sm90ForwardArguments& args, int row) const {
    return kPacksGqa ? head + lesser(pack_place(args, row), heads - 1) : head;
  }
  DEVICE int query_at(const Sm90ForwardArguments& args, int row) const {
    if constexpr (!kPacksGqa) return first_query + row;
    return pack_place(args, row) < heads ? first_query + (row & (head_rows(args) - 1))
                                         : round_up(sequence.q_len, 16);
  }

 private:
  static DEVICE int pack_place(const Sm90ForwardArguments& args, int row) {
    return (u32(row) << head_shift(args)) / kBlockQueries;
  }
};

}  // namespace ad
