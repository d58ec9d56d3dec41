// The tiles in shared memory of the backward kernels on mma.sync.
#pragma once

#include "arch/mma.cuh"
#include "attention/mma_backward.cuh"

namespace ad {

constexpr int kBlockKeys = BLOCK_KEYS;

using KeyTile = SharedTile<kBlockKeys, kDepth>;
using ValueTile = SharedTile<kBlockKeys, kValueDepth>;
using QueryTile = SharedTile<kBlockQueries, kDepth>;
using OutputTile = SharedTile<kBlockQueries, kValueDepth>;

}  // namespace ad
