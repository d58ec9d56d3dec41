// A half-precision bias that the TMA brings along with each tile. Consumers then read it with ldmatrix, in
// either orientation, where loads from global memory would each fetch a few bytes of eight rows.
#pragma once

#include "sm90/pipeline.cuh"

namespace ad {

constexpr bool kStagesBias = STAGE_BIAS;

// A tile of queries by keys. It takes no room in a kernel that stages no bias.
template <int kQueries, int kKeys>
struct BiasStage : PanelTile<kStagesBias ? kQueries : 0, kKeys> {
  using Tile = PanelTile<kStagesBias ? kQueries : 0, kKeys>;
  static_assert(!kStagesBias || (sizeof(BiasElement) == 2 && kKeys % kPanelColumns == 0));

  DEVICE BiasStage operator[](int n) const { return {Tile::operator[](n)}; }

  // `first` is an element of the scores. One thread starts the copy, which brings kBytes to `barrier`.
  DEVICE void load(const TensorMap& map, const Problem& s, Axes first, u32 barrier) const {
    Tile::load(&map, first.query, s.bias.head ? first.head : 0, s.bias.batch ? first.batch : 0, barrier,
               first.key);
  }
};

}  // namespace ad
