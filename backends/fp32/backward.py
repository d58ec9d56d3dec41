"""The backward pass: the kernels around the main one, and their scratch space."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from attn_dispatch._arguments import Gradients, Tensors
from attn_dispatch._call import Call
from attn_dispatch._layout import empty_dense

from ..runtime.kernels import Variant
from ..runtime.mask_map import CLASSIFY, NO_MAP, map_tiles
from ..runtime.params import (
    DTYPE_CODES,
    address,
    ceil_div,
    key_schedule,
    query_schedule,
    round_up,
    row_strides,
    variant_defines,
)
from ..runtime.passes import Kernels
from .tiles import COLUMN_MULTIPLE, Tile, backward_tile, query_panel

_GRADIENTS = struct.Struct("10Q15qq")
_BIAS_GRADIENT = struct.Struct("Q8i")
_ROW_TERM_PLANES, _SINK_PLANE = 4, 3
# Causal blocks differ in length, so it takes a few waves of them to keep a GPU evenly busy.
_WANTED_WAVES = 3


class Backward:
    def __init__(self, call: Call, t: Tensors) -> None:
        self._call = call
        self._tile = tile = backward_tile(call)
        self._deterministic = "deterministic" in call.features
        self._depth = round_up(call.head_dim, COLUMN_MULTIPLE)
        self._by_query = query_schedule(call, t, tile.walked)
        wanted = _WANTED_WAVES * call.device.multiprocessors * tile.resident
        self._parts = _group_parts(call, key_schedule(call, t, tile.owned, call.kv_heads).blocks, wanted)
        self._by_key = key_schedule(call, t, tile.owned, call.kv_heads * self._parts)

        shared = (*variant_defines(call, t), ("BLOCK_QUERIES", tile.walked), ("BLOCK_KEYS", tile.owned))
        main = (*shared, ("SUMS_QUERIES", not self._deterministic))
        widths = (call.head_dim, call.value_dim, query_panel(tile, call.head_dim))
        self.variants = {
            "prepare": Variant("fp32/backward_prepare.cu", 4 * tile.walked, 0, shared),
            "backward": tile.variant("backward", main, *widths),
        }
        # The kernels that own queries see the same tiles from the other side.
        turned = Tile(tile.walked, tile.owned, warps=4)
        if self._deterministic:
            self.variants["queries"] = turned.variant("backward_queries", shared, call.head_dim)
        self._bias = None
        if t.bias is not None and "bias_grad" in call.features:
            self._bias = _BiasGradient(call, t.bias, tile.walked, tile.owned)
            defines = (*shared, ("BIAS_GRADIENT_DTYPE", DTYPE_CODES[self._bias.dtype]))
            self.variants["bias"] = turned.variant("backward_bias", defines)
        if t.mask is not None:
            self.variants["classify"] = CLASSIFY

    def run(
        self, loaded: Kernels, tensors: Tensors, params: bytes, results: Sequence[Tensor], d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        t, tile, by_query = tensors, self._tile, self._by_query
        out, lse, statistics = results
        row_terms = lse.new_empty((by_query.blocks, _ROW_TERM_PLANES, tile.walked))
        query_sums = None if self._deterministic else lse.new_zeros((*lse.shape, self._depth))
        d_q, d_k, d_v = empty_dense(t.q, self._depth), self._key_gradient(t.k), self._key_gradient(t.v)
        _kinds, tile_map = NO_MAP if t.mask is None else map_tiles(loaded["classify"], t.mask, tile.walked, tile.owned)
        gradients = _GRADIENTS.pack(
            *map(address, (out, d_out, lse, d_lse, statistics, row_terms, query_sums, d_q, d_k, d_v)),
            *[stride for tensor in (out, d_out, d_q, d_k, d_v) for stride in row_strides(tensor)],
            by_query.tiles,
        )
        common = params + gradients + tile_map
        owning_queries = common + by_query.pack()
        loaded["prepare"].launch(by_query.blocks, owning_queries)
        loaded["backward"].launch(self._by_key.blocks, common + self._by_key.pack())
        if query_sums is None:
            loaded["queries"].launch(by_query.blocks, owning_queries)
        else:
            # Undoes the order of columns in which the kernel's atomic adds are contiguous.
            d_q.unflatten(3, (-1, 8, 4)).copy_(query_sums.unflatten(3, (-1, 4, 8)).mT)
        del query_sums

        d_sinks = None
        if t.sinks is not None:
            by_head = row_terms.view(-1, self._call.heads, by_query.tiles, _ROW_TERM_PLANES, tile.walked)
            d_sinks = by_head[:, :, :, _SINK_PLANE].sum((0, 2, 3))
        d_bias = self._bias.run(loaded, owning_queries) if self._bias else None
        d_q = d_q[..., : self._call.head_dim]
        return Gradients(d_q, self._summed(d_k, t.k), self._summed(d_v, t.v), d_bias, d_sinks)

    def _key_gradient(self, like: Tensor) -> Tensor:
        batch, heads, length, width = like.shape
        return empty_dense(like) if self._parts == 1 else like.new_empty((batch, heads * self._parts, length, width))

    def _summed(self, parts: Tensor, like: Tensor) -> Tensor:
        return parts if self._parts == 1 else torch.sum(parts.unflatten(1, (-1, self._parts)), 2, out=empty_dense(like))


def _group_parts(call: Call, blocks: int, wanted: int) -> int:
    """Return into how few parts each group of query heads must be split to give `wanted` blocks."""
    group = call.heads // call.kv_heads
    return next((parts for parts in range(1, group) if group % parts == 0 and blocks * parts >= wanted), group)


class _BiasGradient:
    """Decides which broadcast axes csrc/fp32/backward_bias.cu sums, and sums the rest."""

    def __init__(self, call: Call, bias: Tensor, tile_queries: int, tile_keys: int) -> None:
        self._bias_shape, self._device = bias.shape, bias.device
        full = (call.batch, call.heads, call.q_len, call.kv_len)
        tile = (1, 1, tile_queries, tile_keys)
        summed = [size == 1 for size in bias.shape]
        if summed[2] or summed[3]:
            # What is left is linear in length, so it can stay apart by row and head, which makes more blocks.
            summed[:2] = False, False
        self._shape = tuple(min(size, edge) if s else size for size, edge, s in zip(full, tile, summed, strict=True))
        self._repeats = [ceil_div(size, edge) if s else 1 for size, edge, s in zip(full, tile, summed, strict=True)]
        self._blocks = math.prod(ceil_div(size, edge) for size, edge in zip(self._shape, tile, strict=True))
        self.dtype = torch.float32 if summed[2] or summed[3] else bias.dtype

    def run(self, loaded: Kernels, arguments: bytes) -> Tensor:
        d_bias = torch.empty(self._shape, dtype=self.dtype, device=self._device)
        loaded["bias"].launch(self._blocks, arguments + _BIAS_GRADIENT.pack(d_bias.data_ptr(), *self._shape, *self._repeats))
        return d_bias.sum_to_size(self._bias_shape)
