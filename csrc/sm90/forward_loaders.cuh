// The two ways in which the Hopper forward pass gets its keys and values into shared memory.
//
// Consumers use a tile's keys together with the values of the tile before, so that is the order of loading.
#pragma once

#include "attention/eight_bit.cuh"
#include "attention/kv_gather.cuh"
#include "sm90/forward_shared.cuh"

namespace ad {

DEVICE u32 first_image_of(const Sm90ForwardArguments& args, const QueryWork& work) {
  const int kv_head = u32(work.head) / args.params.problem.group;
  return first_image<kBlockKeys>(args.eight_bit, args.params, work.sequence, kv_head);
}

// The producer has the TMA copy boxes: a whole tile, or with pages, what divides both a page and a tile. An
// 8-bit tile is one run of bytes.
class TmaLoader {
 public:
  DEVICE TmaLoader(const Sm90ForwardArguments& args, const Shared& shared) : args_(args), shared_(shared) {}

  DEVICE void send(TileNote note, const QueryWork& work, int kv_head, Span seen) {
    const Place place = place_of_tile(work.sequence, kv_head, note.first, seen);
    post(note);
    if constexpr (kStagesBias) send_bias({work.sequence.batch, work.head, work.queries.begin, note.first});
    const u32 image = first_image_of(args_, work) + u32(note.first) / kBlockKeys;
    if constexpr (kInt8Keys) {
      send_scales(image);
      fill_image(shared_.k_ring, shared_.k, args_.eight_bit.keys, image);
    } else {
      fill(shared_.k_ring, shared_.k, args_.k, place);
    }
    send_owed_values();
    owed_ = place;
    if constexpr (kFloat8Values) owed_image_ = image;
  }

  DEVICE void send_end() {
    post({0, TileNote::kEnd});
    if (is_elected()) {
      shared_.k_ring.fill(0);
      if constexpr (kStagesBias || kInt8Keys) shared_.k_ring.fill(0);
    }
    send_owed_values();
  }

 private:
  static constexpr int kBoxes = kBlockKeys / kBoxKeys;

  // Coordinates in the maps of k and v. With pages, lane n has the page of box n.
  struct Place {
    int row = -1, head, batch;
  };

  DEVICE Place place_of_tile(const Sequence& sequence, int kv_head, int first, Span seen) const {
    const Params& p = args_.params;
    if constexpr (!kPaged) return {sequence.k_first + first, kv_head, map_batch(p, sequence)};
    const int key = first + lane_index() * kBoxKeys;
    const bool wanted = lane_index() < kBoxes && key < seen.end && key + kBoxKeys > seen.begin;
    const int page = KeySource{p, sequence, kv_head}.place(key, wanted).batch;
    // A page past the last one arrives as zeros.
    return {first - slot_of_key(p.problem, first) * p.problem.page_size, kv_head,
            wanted ? page : p.problem.pages};
  }

  DEVICE void post(TileNote note) const {
    shared_.k_ring.wait_empty();
    if (is_elected()) shared_.note() = note;
  }

  DEVICE void send_bias(Axes first) const {
    if (!is_elected()) return;
    const u32 barrier = shared_.k_ring.fill(Shared::BiasTile::kBytes);
    shared_.bias[shared_.k_ring.stage()].load(args_.bias, args_.params.problem, first, barrier);
  }

  DEVICE void send_scales(u32 image) const {
    if (!is_elected()) return;
    tma_load_bytes(shared_.scales(), &tile_scales(args_.eight_bit, image), sizeof(TileScales),
                   shared_.k_ring.fill(sizeof(TileScales)));
  }

  DEVICE void send_owed_values() {
    if (owed_.row < 0) return;
    shared_.v_ring.wait_empty();
    if constexpr (kFloat8Values) {
      fill_image(shared_.v_ring, shared_.v, args_.eight_bit.values, owed_image_);
    } else {
      fill(shared_.v_ring, shared_.v, args_.v, owed_);
    }
  }

  template <class Tile>
  DEVICE void fill_image(Ring<kStages>& ring, const Tile& tiles, const u8* images, u32 image) const {
    if (is_elected())
      tma_load_bytes(tiles[ring.stage()].base, images + u64(image) * Tile::kBytes, Tile::kBytes,
                     ring.fill(Tile::kBytes));
    ring.advance();
  }

  // One lane starts all boxes, since lanes with a box each would take turns more slowly.
  template <class Tile>
  DEVICE void fill(Ring<kStages>& ring, const Tile& tiles, const TensorMap& map, Place place) const {
    int batches[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      batches[box] = kPaged ? __shfl_sync(kAllLanes, place.batch, box) : place.batch;
    if (is_elected()) {
      const u32 barrier = ring.fill(Tile::kBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const Tile rows{tiles[ring.stage()].address(box * kBoxKeys, 0)};
        rows.load(&map, place.row, place.head, batches[box], barrier);
        place.row = place.row + kBoxKeys == args_.params.problem.page_size ? 0 : place.row + kBoxKeys;
      }
    }
    ring.advance();
  }

  const Sm90ForwardArguments& args_;
  Shared shared_;
  Place owed_;
  u32 owed_image_;
};

// The threads of the producer's whole warpgroup copy rows, and dequantise 8-bit values. That serves 8-bit
// caches, and pages whose size is no multiple of 8.
class GatherLoader {
 public:
  DEVICE GatherLoader(const Sm90ForwardArguments& args, const Shared& shared)
      : p_(args.params), shared_(shared) {}

  DEVICE void send(TileNote note, const QueryWork&, int, Span) { copy(note); }
  DEVICE void send_end() { copy({0, TileNote::kEnd}); }

 private:
  DEVICE void copy(TileNote note) {
    shared_.k_ring.wait_empty();
    if (threadIdx.x == 0) shared_.note() = note;
    const bool has_keys = !note.is(TileNote::kEnd), has_values = !owed_.is(TileNote::kEnd);
    const auto k = shared_.k[shared_.k_ring.stage()];
    const auto v = shared_.v[shared_.v_ring.stage()];
    KvGather<Shared::KeyTile, kWarpgroupThreads> keys;
    KvGather<Shared::ValueTile, kWarpgroupThreads> values;

    if (has_keys) keys.start(k, source<KeySource>(note), note.first);
    Copy::commit();
    if (has_values) {
      shared_.v_ring.wait_empty();
      values.start(v, source<ValueSource>(owed_), owed_.first);
    }
    Copy::commit();

    Copy::wait<1>();
    if (has_keys) keys.finish(k);
    hand_over(shared_.k_ring);
    Copy::wait<0>();
    if (has_values) {
      values.finish(v);
      hand_over(shared_.v_ring);
    }
    owed_ = note;
  }

  template <class Source>
  DEVICE Source source(TileNote note) const {
    const Item& item = shared_.item(note.number());
    return {p_, item.sequence, int(u32(item.head) / p_.problem.group), item.keys};
  }

  static DEVICE void hand_over(Ring<kStages>& ring) {
    publish_shared();
    ring.fill(0);
    ring.advance();
  }

  const Params& p_;
  Shared shared_;
  TileNote owed_ = {0, TileNote::kEnd};  // The tile whose values are still to come.
};

}  // namespace ad
