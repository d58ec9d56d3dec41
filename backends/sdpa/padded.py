"""Serves padding and windows with a GPU kernel that takes only a mask, a chunk of queries at a time.

The mask stays small, and keys outside a chunk's windows are never read. Nothing waits for the GPU.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import _additive
from .._core import Call, Gradients, Plan, Tensors, dense_strides, unexpanded
from .._spans import Span, spans
from .chunks import chunks

# Smaller chunks would skip more keys, but take the host longer to launch than the GPU to compute.
CHUNK_QUERIES = 1024


class MaskedPlan(Plan):
    """Serves each chunk with the plan that `planner` makes for a call with a mask, a bias, or neither."""

    def __init__(self, call: Call, planner: Callable[[Call], Plan]) -> None:
        self._call, self._planner = call, planner

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        call = self._call
        out, lse = call.new_output().zero_(), call.new_lse().fill_(-torch.inf) if call.needs_lse else None
        for span in spans(call, tensors):
            for queries, _, plan, part in self._parts(span):
                at = span.rows, slice(None), queries
                out[at], part_lse, _ = plan.forward(part)
                if lse is not None and part_lse is not None:
                    lse[at] = part_lse
        return out, lse, None

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        call, d_q = self._call, torch.zeros_like(tensors.q)
        d_k, d_v = (torch.zeros_like(x, dtype=call.accumulator_dtype) for x in tensors[1:3])
        for span in spans(call, tensors):
            for queries, keys, plan, part in self._parts(span):
                at = span.rows, slice(None), queries
                d_q[at], d_keys, d_values, *_ = plan.backward(part, out[at], lse[at], None, d_out[at], None)
                span.of(d_k)[:, :, keys].add_(d_keys)
                span.of(d_v)[:, :, keys].add_(d_values)
        return Gradients(d_q, d_k.to(call.dtype), d_v.to(call.dtype))

    def _parts(self, span: Span) -> Iterator[tuple[slice, slice, Plan, Tensors]]:
        call, t = self._call, span.tensors
        k, v = (span.without_padding(span.of(x)) for x in (t.k, t.v))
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
