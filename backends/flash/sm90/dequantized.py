"""For a long prompt, an 8-bit cache is dequantised once into a copy, instead of by each tile of queries."""

import dataclasses
import math

import torch

from ..._core import Blank, Call, Tensors
from ...jit.compiler import Variant
from ...kernels import abi
from ...kernels.family import Kernels, Shapes
from ...kernels.occupancy import ELEMENT_BYTES
from ...kernels.params import (
    NO_SCORES,
    address,
    ceil_div,
    input_packer,
    pack_problem,
    problem_packer,
    row_strides,
    variant_defines,
)
from ...kernels.schedule import MIB, key_schedule

_PAGE_KEYS, _THREADS = 128, 256
_LEAST_ROWS = 512  # The copy pays once this many query rows read each key.
# The copy has room for all that the cache's rows can hold. It may take this much, or twice the size of q.
_MOST_BYTES = 256 * MIB


def _rows_of_copy(call: Call) -> tuple[int, ...]:
    if "paged" in call.features:
        return call.batch * ceil_div(call.kv_len, _PAGE_KEYS), call.kv_heads, _PAGE_KEYS
    return call.out_shape[0], call.kv_heads, call.k_rows


def ways(call: Call) -> tuple[bool, ...]:
    """List whether the cache can be dequantised first, the better way first."""
    size, rows = (
        math.prod(_rows_of_copy(call)) * (call.head_dim + call.value_dim),
        math.prod(call.out_shape[:3]),
    )
    if size > max(_MOST_BYTES // ELEMENT_BYTES, 2 * rows * call.head_dim):
        return (False,)
    return (True, False) if rows // (call.batch * call.kv_heads) >= _LEAST_ROWS else (False, True)


class DequantizedCache:
    """`call` and `tensors` describe attention on the copy."""

    def __init__(self, call: Call, t: Tensors) -> None:
        rows, device = _rows_of_copy(call), call.torch_device
        self._k = Blank.contiguous((*rows, call.head_dim), call.dtype, device)
        self._v = Blank.contiguous((*rows, call.value_dim), call.dtype, device)
        self._table, cache = None, call
        if t.block_table is not None:
            self._table = Blank.contiguous((call.batch, rows[0] // call.batch), torch.int32, device)
            # Blocks go through each row of the table as they would through a dense cache.
            dense, shape = call.features - {"packed"}, (call.batch, *call.out_shape[1:])
            cache = dataclasses.replace(call, features=dense, out_shape=shape, k_rows=call.kv_len)
        self._schedule = key_schedule(cache, _PAGE_KEYS)
        self.call = dataclasses.replace(call, features=call.features - {"int8", "float8"})
        defines = (*variant_defines(call, t), *NO_SCORES, ("BLOCK_KEYS", _PAGE_KEYS))
        self.variants = {
            "dequantize": Variant("cache/dequantize.cu", _THREADS, 0, defines, starts_early=True)
        }
        copy = self.with_copy(t, on_meta=True)
        self._pack_inputs, self._pack_problem = input_packer(copy), problem_packer(self.call, copy)
        self._strides = row_strides(copy.k), row_strides(copy.v)

    def with_copy(self, t: Tensors, on_meta: bool = False) -> Tensors:
        k, v, table = (x and (x.meta() if on_meta else x.new()) for x in (self._k, self._v, self._table))
        return t._replace(k=k, v=v, block_table=table, k_scale=None, v_scale=None)  # type: ignore[arg-type]

    def run(
        self, loaded: Kernels, t: Tensors, shapes: Shapes, params: bytes
    ) -> tuple[Tensors, Shapes, bytes]:
        """Make the copy, and return the tensors, the shapes and the `Params` of attention on it."""
        t, shapes = self.with_copy(t), Shapes(shapes.q, self._k.form, self._v.form)
        targets = t.k.data_ptr(), t.v.data_ptr(), address(t.block_table)
        arguments = abi.DequantizeArguments(params, *targets, *self._strides, self._schedule.packed)
        loaded["dequantize"].launch(self._schedule.blocks, arguments)
        return (
            t,
            shapes,
            abi.Params(self._pack_inputs(t), pack_problem(self._pack_problem, self.call, shapes)),
        )
