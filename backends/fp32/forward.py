"""The forward pass over tiles of queries."""

import math
from collections.abc import Iterator

import torch

from .._core import Blank, Call, KernelConfig, Tensors
from ..jit.compiler import Variant
from ..kernels import abi
from ..kernels.family import CACHES, GENERAL, Forward, Kernels, Shapes
from ..kernels.mask_map import map_masks
from ..kernels.params import address, ceil_div, for_width, variant_defines
from ..kernels.schedule import query_schedule
from .tiles import FORWARD

_QUANTIZE_WARPS = 8


class Fp32Forward(Forward):
    name = "fp32/forward"
    features = GENERAL | CACHES

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        yield KernelConfig(cls.name, for_width(FORWARD, call.value_dim))

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        tile = config.tile
        self._schedule = query_schedule(call, t, tile.owned)
        self._mask_map = map_masks(call, t, tile.owned, tile.walked)
        common = variant_defines(call, t)
        defines = (
            *common,
            *self._mask_map.defines,
            ("BLOCK_QUERIES", tile.owned),
            ("BLOCK_KEYS", tile.walked),
        )
        self.variants = self._mask_map.variants | {
            "forward": tile.variant("forward", defines, call.value_dim)
        }
        self._planes = None
        if "int8" in call.features and call.dtype != torch.float32:
            # A `QueryPlanes` of csrc/fp32/planes.cuh for each query.
            shape = (math.prod(call.out_shape[:3]), 2 * call.head_dim + 16)
            self._planes = Blank.contiguous(shape, torch.int8, call.torch_device)
            self.variants["quantize"] = Variant("fp32/quantize_queries.cu", 32 * _QUANTIZE_WARPS, 0, common)

    def run(self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, outputs: bytes) -> None:
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        planes = self._planes.new() if self._planes else None
        if planes is not None:
            blocks = ceil_div(len(planes), _QUANTIZE_WARPS)
            loaded["quantize"].launch(blocks, abi.QuantizeArguments(params, planes.data_ptr()))
        forward = abi.ForwardArguments(params, outputs, tile_map, self._schedule.packed, b"")
        loaded["forward"].launch(self._schedule.blocks, abi.Fp32ForwardArguments(forward, address(planes)))
