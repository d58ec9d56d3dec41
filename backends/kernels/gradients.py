"""The host's side of csrc/attention/backward.cuh: what all our backward passes have in common."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Blank, Call, Gradients, Tensors
from ..jit.compiler import Defines, Variant
from . import abi
from .group_splits import GroupParts
from .params import NO_SCORES, address, ceil_div, row_strides
from .passes import Kernels, Results
from .schedule import Schedule, count_tiles, query_schedule

_ROW_TERM_PLANES, _GROUP_ROWS = 3, 4
# Whole waves, whether 2, 3, 4 or 6 blocks of a bias's gradient fit on a multiprocessor.
_BIAS_BLOCKS_PER_MULTIPROCESSOR = 12


class Buffers(NamedTuple):
    """What one run's kernels write, and the packed `Gradients` struct that points to it."""

    row_terms: Tensor
    d_q: Tensor
    d_k: Tensor
    d_v: Tensor
    d_sinks: Tensor | None  # A term for each query.
    d_captured: Tensor | None
    packed: bytes


class BackwardLayout:
    """The blocks of a backward pass, and the tensors that they share."""

    def __init__(self, call: Call, t: Tensors, tile_queries: int, by_key: Schedule, d_q_width: int) -> None:
        self._tile_queries = tile_queries
        self.by_query, self.by_key = query_schedule(call, t, tile_queries), by_key
        self._parts = GroupParts(call, t, by_key.heads)
        row_groups, device = count_tiles(call, t.q, _GROUP_ROWS), call.torch_device
        rows = tile_queries + t.q.shape[0] * call.heads * row_groups * _GROUP_ROWS
        self._row_terms = Blank.contiguous((_ROW_TERM_PLANES * rows,), torch.float32, device)
        self._d_sinks = None if t.sinks is None else Blank.contiguous(t.q.shape[:3], torch.float32, device)
        self._d_q, self._d_k, self._d_v = Blank.dense(t.q, d_q_width), self._parts.d_k, self._parts.d_v
        self._trained: dict[str, torch.Size] = {name: getattr(t, name).shape for name in call.trained}
        self._trained_sizes = [shape.numel() for shape in self._trained.values()]
        self._pack = abi.packer(
            "Gradients",
            d_q_strides=row_strides(self._d_q.meta()),
            d_k_strides=row_strides(self._d_k.meta()),
            d_v_strides=row_strides(self._d_v.meta()),
            query_tiles=self.by_query.tiles,
            row_groups=row_groups,
        )

    def variants(self, defines: Defines, zeroed_depth: int = 0, ordered: bool = False) -> dict[str, Variant]:
        """Of these, "prepare" runs first, on `by_query`. It can zero the sums of dQ, and the turns."""
        defines = (*defines, *NO_SCORES, ("DQ_SUM_COLUMNS", zeroed_depth), ("ORDERED_DQ", ordered))
        return {
            "prepare": Variant("attention/prepare.cu", 4 * self._tile_queries, 0, defines),
            **self._parts.variants,
        }

    def allocate(self, results: Results, d_q_sums: Tensor | None, turns: Tensor | None = None) -> Buffers:
        row_terms, d_q, d_k, d_v = self._row_terms.new(), self._d_q.new(), self._d_k.new(), self._d_v.new()
        d_sinks = self._d_sinks.new() if self._d_sinks else None
        d_captured = row_terms.new_zeros(sum(self._trained_sizes)) if self._trained else None
        packed = self._pack(
            out=results.out.data_ptr(),
            d_out=results.d_out.data_ptr(),
            lse=results.lse.data_ptr(),
            d_lse=address(results.d_lse),
            saved=results.saved,
            row_terms=row_terms.data_ptr(),
            d_q_sums=address(d_q_sums),
            d_sinks=address(d_sinks),
            turns=address(turns),
            d_q=d_q.data_ptr(),
            d_k=d_k.data_ptr(),
            d_v=d_v.data_ptr(),
            d_captured=address(d_captured),
            out_strides=row_strides(results.out),
            d_out_strides=row_strides(results.d_out),
        )
        return Buffers(row_terms, d_q, d_k, d_v, d_sinks, d_captured, packed)

    def gradients(self, loaded: Kernels, t: Tensors, buffers: Buffers, d_bias: Tensor | None) -> Gradients:
        """Sum what the kernels left in parts."""
        d_k, d_v = self._parts.summed(loaded, buffers.d_k, buffers.d_v)
        d_sinks = None if buffers.d_sinks is None else buffers.d_sinks.sum((0, 2))
        captured = None
        if buffers.d_captured is not None:
            # Copies, since an operator's results may not share memory.
            parts = zip(self._trained.items(), buffers.d_captured.split(self._trained_sizes), strict=True)
            captured = {name: part.view(shape).clone() for (name, shape), part in parts}
        return Gradients(buffers.d_q, d_k, d_v, d_bias, d_sinks, captured)


class BiasGradient:
    """Decides which broadcast axes csrc/attention/bias_tile.cuh sums, and sums the rest."""

    def __init__(self, call: Call, bias: Tensor, tile_queries: int, tile_keys: int) -> None:
        self._bias_shape = bias.shape
        full = (call.batch, call.heads, call.q_len, call.kv_len)
        tile = (1, 1, tile_queries, tile_keys)
        summed = [size == 1 for size in bias.shape]
        if summed[2] or summed[3]:
            # What is left is linear in length, so it can stay apart by row and head, which makes more blocks.
            summed[:2] = False, False
        axes = list(zip(full, tile, summed, strict=True))
        shape = [min(size, edge) if sums else size for size, edge, sums in axes]
        repeats = [ceil_div(size, edge) if sums else 1 for size, edge, sums in axes]
        self._blocks = math.prod(ceil_div(size, edge) for size, edge in zip(shape, tile, strict=True))
        # Rows, then heads, are summed in parts until the GPU is full, which also bounds the parts' size.
        wanted = _BIAS_BLOCKS_PER_MULTIPROCESSOR * call.device.multiprocessors
        for axis in (0, 1):
            if summed[axis]:
                repeats[axis] = ceil_div(full[axis], max(wanted // self._blocks, 1))
                shape[axis] = ceil_div(full[axis], repeats[axis])
                self._blocks *= shape[axis]
        self.dtype = bias.dtype if tuple(shape) == bias.shape else torch.float32
        self._d_bias = Blank.contiguous(shape, self.dtype, bias.device)
        self._pack = abi.packer("BiasArguments", shape=abi.Axes(*shape), repeats=abi.Axes(*repeats))

    def run(self, loaded: Kernels, arguments: bytes) -> Tensor:
        d_bias = self._d_bias.new()
        loaded["bias"].launch(self._blocks, self._pack(backward=arguments, d_bias=d_bias.data_ptr()))
        return d_bias.sum_to_size(self._bias_shape)
