"""A long prompt on an 8-bit cache, which is widened once instead of by every tile of queries."""

import dataclasses
import math

import torch

from ..._core import Blank, Call, Tensors
from ...jit.compiler import Variant
from ...kernels import abi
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
from ...kernels.passes import ForwardPass, Kernels
from ...kernels.schedule import key_schedule
from ..sizes import ELEMENT_BYTES
from .forward import Sm90Forward

_PAGE_KEYS, _THREADS = 128, 256
# The copy pays once so many rows read each key.
_LEAST_ROWS = 512
# The copy has room for all that the cache's rows can hold. It may take this much, or twice the size of q.
_MOST_BYTES = 256 * 2**20


def sm90_forward(call: Call, t: Tensors) -> ForwardPass:
    return WidenedForward(call, t) if t.k_scale is not None and pays(call, t) else Sm90Forward(call, t)


def pays(call: Call, t: Tensors) -> bool:
    size = ELEMENT_BYTES * math.prod(_rows_of_copy(call, t)) * (call.head_dim + call.value_dim)
    rows = math.prod(t.q.shape[:3]) // (call.batch * call.kv_heads)
    return rows >= _LEAST_ROWS and size <= max(_MOST_BYTES, 2 * t.q.numel() * ELEMENT_BYTES)


def _rows_of_copy(call: Call, t: Tensors) -> tuple[int, ...]:
    if t.block_table is None:
        return t.k.shape[:3]
    return call.batch * ceil_div(call.kv_len, _PAGE_KEYS), call.kv_heads, _PAGE_KEYS


class WidenedForward(ForwardPass):
    def __init__(self, call: Call, t: Tensors) -> None:
        rows, device = _rows_of_copy(call, t), call.torch_device
        self._k = Blank.contiguous((*rows, call.head_dim), call.dtype, device)
        self._v = Blank.contiguous((*rows, call.value_dim), call.dtype, device)
        self._table = None
        if t.block_table is None:
            self._schedule = key_schedule(call, t, _PAGE_KEYS, call.kv_heads)
        else:
            self._table = Blank.contiguous((call.batch, rows[0] // call.batch), torch.int32, device)
            # Blocks go through each row of the table as they would through a dense cache.
            dense = t._replace(k=torch.empty(call.batch, 0, call.kv_len, 0, device="meta"))
            self._schedule = key_schedule(_without(call, "packed"), dense, _PAGE_KEYS, call.kv_heads)

        wide_call, wide = _without(call, "int8", "float8"), self._with_new_copy(t)
        self._forward = Sm90Forward(wide_call, wide)
        self._pack_inputs = input_packer(wide)
        self._problem = pack_problem(problem_packer(wide_call, wide), wide_call, wide)
        self._pack = abi.packer(
            "WidenArguments",
            k_strides=row_strides(wide.k),
            v_strides=row_strides(wide.v),
            schedule=self._schedule.packed,
        )
        defines = (*variant_defines(call, t), *NO_SCORES, ("BLOCK_KEYS", _PAGE_KEYS))
        self.variants = self._forward.variants | {
            "widen": Variant("cache/widen.cu", _THREADS, 0, defines, starts_early=True)
        }

    def _with_new_copy(self, t: Tensors) -> Tensors:
        table = self._table.new() if self._table else None
        return t._replace(k=self._k.new(), v=self._v.new(), block_table=table, k_scale=None, v_scale=None)

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        wide = self._with_new_copy(tensors)
        arguments = self._pack(params, wide.k.data_ptr(), wide.v.data_ptr(), address(wide.block_table))
        loaded["widen"].launch(self._schedule.blocks, arguments)
        self._forward.run(loaded, wide, abi.Params(self._pack_inputs(wide), self._problem), outputs)


def _without(call: Call, *features: str) -> Call:
    return dataclasses.replace(call, features=call.features.difference(features))
