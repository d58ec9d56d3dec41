"""The backward pass on tensor cores."""

from collections.abc import Iterator

import torch

from ..._core import Blank, Call, Gradients, KernelConfig, Tensors
from ...jit.compiler import Variant
from ...kernels import abi, functions
from ...kernels.family import GENERAL, Backward, Kernels, Results, Shapes
from ...kernels.gradients import EVEN_WAVES, BackwardLayout, group_splits
from ...kernels.mask_map import map_masks
from ...kernels.params import address, ceil_div, score_strides, tile_defines, variant_defines
from ...kernels.schedule import key_schedule
from . import tiles

# Atomic adds make one long sum, whose error grows with its terms. So a bias's gradient has several sums.
_MOST_BIAS_TERMS = 1024


class Tf32Backward(Backward):
    name = "tf32/backward"
    features = GENERAL
    limits = staticmethod(tiles.limits)

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        for tile in tiles.backward_tiles(call):
            for split in group_splits(call, tile.keys, EVEN_WAVES * tile.blocks_per_sm):
                yield KernelConfig(cls.name, tile, split)

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        tile = config.tile
        by_key = key_schedule(call, tile.keys, config.split.group_splits)
        self._layout = BackwardLayout(call, t, tile.queries, by_key, call.head_dim)
        self._mask_map = map_masks(call, t, tile.queries, tile.keys)
        self._d_bias, rows_in_sum = None, 1
        if t.bias is not None and "bias_grad" in call.features:
            rows, heads, *plane = t.bias.shape
            if rows == 1:
                rows_in_sum = max(_MOST_BIAS_TERMS * heads // call.heads, 1)
            shape = (ceil_div(call.batch, rows_in_sum), heads, *plane)
            self._d_bias = Blank.contiguous(shape, torch.float32, call.torch_device)
        self._pack = abi.packer(
            "Tf32BackwardArguments",
            d_bias_strides=score_strides(self._d_bias.meta() if self._d_bias else None),
            rows_in_sum=rows_in_sum,
        )

        shared = (*variant_defines(call, t), ("BLOCK_QUERIES", tile.queries))
        defines = (
            *shared,
            *self._mask_map.defines,
            *functions.backward_defines(call, t),
            *tile_defines(tile),
            ("DEPTH_MULTIPLE", 1),
            ("TRAINS_BIAS", self._d_bias is not None),
        )
        shared_bytes = tile.shared_bytes(call)
        self.variants = self._mask_map.variants | {
            **self._layout.variants(shared, call.head_dim),
            "backward": Variant(
                "tf32/backward.cu", 32 * tile.warps, shared_bytes, defines, starts_early=True
            ),
        }

    def run(
        self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, results: Results
    ) -> Gradients:
        by_query, by_key = self._layout.by_query, self._layout.by_key
        buffers = self._layout.allocate(tensors, shapes, results)
        d_bias = self._d_bias.new().zero_() if self._d_bias else None
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        owning_queries = abi.BackwardArguments(params, buffers.packed, tile_map, by_query.packed)
        owning_keys = abi.BackwardArguments(params, buffers.packed, tile_map, by_key.packed)
        loaded["prepare"].launch(by_query.blocks, owning_queries)
        loaded["backward"].launch(by_key.blocks, self._pack(backward=owning_keys, d_bias=address(d_bias)))
        if d_bias is not None and tensors.bias is not None:
            d_bias = d_bias.sum_to_size(tensors.bias.shape)
        return self._layout.gradients(loaded, shapes, buffers, d_bias)
