"""Serves padding and windows with a GPU kernel that takes only a mask, a chunk of queries at a time.

The mask stays small, and keys outside a chunk's windows are never read. Nothing waits for the GPU.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import _additive
from .._core import Call, Plan, Tensors, dense_strides, unexpanded
from .._spans import Span
from .chunks import ChunkedPlan, Part, chunks

# Smaller chunks would skip more keys, but take the host longer to launch than the GPU to compute.
CHUNK_QUERIES = 1024


class MaskedPlan(ChunkedPlan):
    """Serves each chunk with the plan that `planner` makes for a call with a mask, a bias, or neither."""

    def __init__(self, call: Call, planner: Callable[[Call], Plan]) -> None:
        super().__init__(call)
        self._planner = planner

    def _parts(self, span: Span, k: Tensor, v: Tensor) -> Iterator[Part]:
        call, t = self._call, span.tensors
        for queries, keys in chunks(span, _additive.MAX_ELEMENTS, CHUNK_QUERIES):
            q, hidden = t.q[span.rows, :, queries], span.hidden(queries, keys)
            mask = ~functools.reduce(torch.logical_or, hidden) if hidden else None
            mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
            bias = None if t.bias is None else span.part(unexpanded(t.bias), queries, keys)
            shape = (*q.shape[:3], call.value_dim)
            part = dataclasses.replace(
                call,
                batch=q.shape[0],
                q_len=q.shape[2],
                kv_len=keys.stop - keys.start,
                out_shape=shape,
                out_strides=dense_strides(q, shape),
                left=None,
                right=None,
                features=call.features & {"bias", "gqa", "value_dim"} | ({"mask"} if hidden else set()),
            )
            yield queries, keys, self._planner(part), Tensors(q, k[:, :, keys], v[:, :, keys], mask, bias)
