"""The backward pass: the kernels around the main ones, and their scratch space."""

from typing import Protocol

import torch
from torch import Tensor

from .._core import Blank, Call, Gradients, Tensors
from ..jit.compiler import Defines, Variant
from ..kernels import abi, functions
from ..kernels.gradients import BackwardLayout, BiasGradient
from ..kernels.mask_map import map_masks
from ..kernels.params import COMMON_KEYS, DTYPE_CODES, NO_SCORES, round_up, variant_defines
from ..kernels.passes import Kernels, Results
from ..kernels.schedule import Schedule
from .sizes import ELEMENT_BYTES, WIDEST_HEAD
from .sm80.bias_gradient import bias_tile


class KeyPass(Protocol):
    """The main kernels, which write dK and dV, and add to the sums of dQ."""

    queries: int
    keys: int
    depth_multiple: int
    schedule: Schedule
    takes_turns: bool  # At adding to dQ; see csrc/attention/turns.cuh.

    def variants(self, shared: Defines) -> dict[str, Variant]: ...

    def launch(self, loaded: Kernels, t: Tensors, d_out: Tensor, arguments: bytes) -> None: ...


class Backward:
    reads_output = True

    def __init__(self, call: Call, t: Tensors, tile: KeyPass) -> None:
        self._tile = tile
        self._layout = BackwardLayout(call, t, tile.queries, tile.schedule, call.head_dim)
        query_tiles, device = self._layout.by_query.blocks, call.torch_device
        self._d_q_sums = Blank.contiguous(t.q.shape, torch.float32, device)
        # The counter of tickets, and a semaphore for each tile.
        ordered = tile.takes_turns
        self._turns = Blank.contiguous((1 + query_tiles,), torch.int32, device) if ordered else None
        self._mask_map = map_masks(call, t, tile.queries, tile.keys, reads=COMMON_KEYS)

        shared = (
            *variant_defines(call, t),
            *functions.backward_defines(call, t),
            ("BLOCK_QUERIES", tile.queries),
            ("DEPTH_MULTIPLE", tile.depth_multiple),
        )
        staging = ELEMENT_BYTES * tile.queries * min(round_up(call.head_dim, 16), WIDEST_HEAD)
        self.variants = self._mask_map.variants | {
            **self._layout.variants(shared, call.head_dim, ordered),
            **tile.variants((*shared, *self._mask_map.defines, ("ORDERED_DQ", ordered))),
            "finish": Variant(
                "sm80/backward_finish.cu", 2 * tile.queries, staging, (*shared, *NO_SCORES), starts_early=True
            ),
        }
        self._bias, self._bias_map = None, None
        if t.bias is not None and "bias_grad" in call.features:
            own = bias_tile(call)
            self._bias = BiasGradient(call, t.bias, tile.queries, own.keys)
            defines = (*shared, ("BIAS_GRADIENT_DTYPE", DTYPE_CODES[self._bias.dtype]))
            self.variants["bias"] = own.variant(call, tile.queries, defines)
            if own.keys != tile.keys:
                self._bias_map = map_masks(call, t, tile.queries, own.keys)

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, results: Results) -> Gradients:
        by_query, by_key = self._layout.by_query, self._layout.by_key
        d_q_sums, turns = self._d_q_sums.new(), self._turns.new() if self._turns else None
        buffers = self._layout.allocate(results, d_q_sums, turns)
        unmasked = abi.BackwardArguments(params, buffers.packed, b"", by_query.packed)
        loaded["prepare"].launch(by_query.blocks, unmasked)
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        owning_keys = abi.BackwardArguments(params, buffers.packed, tile_map, by_key.packed)
        self._tile.launch(loaded, tensors, results.d_out, owning_keys)
        loaded["finish"].launch(by_query.blocks, unmasked)
        del d_q_sums

        d_bias = None
        if self._bias:
            if self._bias_map:
                _kinds, tile_map = self._bias_map.run(loaded, tensors, params)
            arguments = abi.BackwardArguments(params, buffers.packed, tile_map, by_query.packed)
            d_bias = self._bias.run(loaded, arguments)
        return self._layout.gradients(loaded, tensors, buffers, d_bias)
