"""Cuts a span into chunks of queries whose additive masks are small."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core import Gradients, Plan, Tensors, unexpanded
from .._library_plan import LibraryPlan
from .._spans import Span, spans

Part = tuple[slice, slice, Plan, Tensors]  # A chunk's queries and keys, its plan, and the tensors for that.


class ChunkedPlan(LibraryPlan):
    """Runs a plan on each chunk, and joins the results."""

    @abstractmethod
    def _parts(self, span: Span, k: Tensor, v: Tensor) -> Iterator[Part]:
        """Yield the chunks that reach a key. `k` and `v` are the span's, with their padding cleared."""

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        call = self._call
        out, lse = call.new_output().zero_(), call.new_lse().fill_(-torch.inf) if call.needs_lse else None
        for span in spans(call, tensors):
            for queries, _, plan, part in self._parts(span, *_keys_and_values(span)):
                at = span.rows, slice(None), queries
                out[at], part_lse, _ = plan.forward(part)
                if lse is not None and part_lse is not None:
                    lse[at] = part_lse
        return out, lse, None

    def gradients(self, tensors: Tensors, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
        call, d_q = self._call, torch.zeros_like(tensors.q)
        d_k, d_v = (torch.zeros_like(x, dtype=call.accumulator_dtype) for x in tensors[1:3])
        for span in spans(call, tensors):
            for queries, keys, plan, part in self._parts(span, *_keys_and_values(span)):
                at = span.rows, slice(None), queries
                d_q[at], d_keys, d_values, *_ = plan.backward(part, out[at], lse[at], None, d_out[at], None)
                span.of(d_k)[:, :, keys].add_(d_keys)
                span.of(d_v)[:, :, keys].add_(d_values)
        return Gradients(d_q, d_k.to(call.dtype), d_v.to(call.dtype))


def _keys_and_values(span: Span) -> list[Tensor]:
    return [span.without_padding(span.of(x)) for x in (span.tensors.k, span.tensors.v)]


def chunks(span: Span, most_elements: int, most_queries: int | None = None) -> Iterator[tuple[slice, slice]]:
    """Yield queries with the keys in their reach, if any. Under a band, at most `most_queries` at a time."""
    call, t = span.call, span.tensors
    banded = call.left is not None or call.right is not None
    # Along these axes of the scores, the mask is not broadcast.
    shapes = [unexpanded(x).shape[:3] for x in (t.mask, t.bias) if x is not None]
    shapes.append(torch.Size((1, 1, call.q_len if banded else 1)))
    if t.alibi_slopes is not None:
        shapes.append(torch.Size((call.batch if t.alibi_slopes.dim() == 2 else 1, call.heads, call.q_len)))
    if span.padding is not None or isinstance(span.offset, Tensor):
        shapes.append(torch.Size((call.batch, 1, 1)))
    rows, heads, q_len = (max(axis) for axis in zip(*shapes, strict=True))
    planes = min(rows, span.rows.stop - span.rows.start) * heads
    most_scores = most_elements // planes if q_len > 1 else call.q_len * call.kv_len
    if banded and most_queries:
        most_scores = min(most_scores, most_queries * call.kv_len)
    return ((queries, keys) for queries, keys in span.chunks(most_scores) if keys.start < keys.stop)
