"""Attention on a span's rows, a chunk of queries at a time.

Each chunk meets all of its keys at once. Backward therefore recomputes the exact softmax, and needs
neither the rounded output nor the LSE.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._core import Gradients
from .._spans import Span
from .dense import DenseChunk, dense_chunks
from .dropout import kept
from .functions import Functions, PullBack
from .listed import ListedChunk, gathers, listed_chunks
from .sums import Sums

_Chunk: TypeAlias = DenseChunk | ListedChunk


class _Softmax(NamedTuple):
    probabilities: Tensor
    lse: Tensor
    sink_share: Tensor | None
    softcap_slope: Tensor | None
    pull_back: PullBack | None


class Problem:
    def __init__(self, span: Span, sequences: slice, sums: Sums) -> None:
        t = span.tensors
        self._span, self._call, self._t, self._dtype = span, span.call, t, span.call.accumulator_dtype
        self._sequences, self._sums, self._q = sequences, sums, t.q[span.rows]

    def forward(self, out: Tensor, lse: Tensor) -> None:
        for chunk in self._chunks():
            softmax = self._softmax(chunk)
            weights = self._dropped(softmax.probabilities, self._survivors(chunk))
            out[:, :, chunk.queries] = chunk.by_head(self._sums.weighted(chunk.by_group(weights), chunk.v))
            lse[:, :, chunk.queries] = softmax.lse.squeeze(-1)

    def backward(
        self, d_out: Tensor, d_lse: Tensor | None, into: Gradients, given: tuple[Tensor, Tensor] | None
    ) -> None:
        """Write the gradient of q, and add to the others. A `given` output and LSE may cover more keys."""
        for chunk in self._chunks():
            probabilities, lse, sink_share, softcap_slope, pull_back = self._softmax(chunk, backward=True)
            if given:
                probabilities *= (lse - given[1][:, :, chunk.queries, None]).exp()
            survivors = self._survivors(chunk)
            d_rows = chunk.by_group(d_out[:, :, chunk.queries].to(self._dtype))
            chunk.add_to_keys(into.v, chunk.by_group(self._dropped(probabilities, survivors)).mT @ d_rows)
            d_probabilities = self._dropped(chunk.by_head(d_rows @ chunk.v.mT), survivors)
            if given:
                delta = (chunk.by_head(d_rows) * given[0][:, :, chunk.queries]).sum(-1, keepdim=True)
            else:
                delta = (probabilities * d_probabilities).sum(-1, keepdim=True)
            if d_lse is not None:
                delta -= d_lse[:, :, chunk.queries, None]
            d_scores = d_probabilities.sub_(delta).mul_(probabilities)
            if into.sinks is not None and sink_share is not None:
                into.sinks.sub_((sink_share * delta).sum((0, 2, 3)))
            if pull_back is not None:
                d_scores = pull_back(d_scores, into.captured or {})
            if into.bias is not None:
                chunk.add_to_bias(into.bias, d_scores)
            if softcap_slope is not None:
                d_scores *= softcap_slope
            d_scores = chunk.by_group(d_scores.mul_(self._call.scale))
            into.q[:, :, chunk.queries] = chunk.by_head(d_scores @ chunk.k)
            chunk.add_to_keys(into.k, d_scores.mT @ self._queries(chunk))

    def _chunks(self) -> Iterator[_Chunk]:
        span, indices = self._span, self._t.kv_indices
        if indices is not None and gathers(span, indices):
            return listed_chunks(span, indices)
        return dense_chunks(span)

    def _queries(self, chunk: _Chunk) -> Tensor:
        return chunk.by_group(self._q[:, :, chunk.queries].to(self._dtype))

    def _scores(self, chunk: _Chunk, backward: bool) -> tuple[Tensor, Tensor | None, PullBack | None]:
        """Return the scores, -inf where hidden, and the derivatives of the softcap and of score_mod."""
        call, t = self._call, self._t
        scores = chunk.by_head(self._sums.dots(self._queries(chunk), chunk.k)).mul_(call.scale)
        softcap_slope = None
        if call.softcap:
            squashed = scores.div_(call.softcap).tanh_()
            softcap_slope = 1 - squashed.square()
            scores = squashed.mul_(call.softcap)
        if t.bias is not None:
            scores += chunk.part(t.bias)
        if t.alibi_slopes is not None:
            scores += self._span.alibi(t.alibi_slopes, chunk.queries, chunk.key_indices())
        hidden, pull_back = chunk.hidden(), None
        if (call.score_mod or call.mask_mod) and scores.numel():
            functions = Functions(self._span, self._sequences, chunk.queries, chunk.key_indices())
            hidden += functions.hidden()
            if call.score_mod and backward:
                trained = {name: getattr(t, name) for name in call.trained}
                results, pull_back = functions.with_pull_back(scores, trained, hidden)
                scores = results.clone(memory_format=torch.contiguous_format)  # Autograd may have saved them.
            elif call.score_mod:
                scores.copy_(functions.modified(scores, {}, hidden))
        for condition in hidden:
            scores.masked_fill_(condition, -torch.inf)
        return scores, softcap_slope, pull_back

    def _softmax(self, chunk: _Chunk, backward: bool = False) -> _Softmax:
        scores, softcap_slope, pull_back = self._scores(chunk, backward)
        peak = scores.amax(-1, keepdim=True) if scores.shape[-1] else scores.sum(-1, keepdim=True) - torch.inf
        sinks = None if self._t.sinks is None else self._t.sinks.to(self._dtype).view(1, -1, 1, 1)
        if sinks is not None:
            peak = torch.maximum(peak, sinks)
        peak.masked_fill_(peak == -torch.inf, 0)
        weights = scores.sub_(peak).exp_()
        total = self._sums.total(weights)
        sink_weight = None if sinks is None else (sinks - peak).exp()
        if sink_weight is not None:
            total += sink_weight
        lse = peak + total.log()
        total.masked_fill_(total == 0, 1)
        sink_share = None if sink_weight is None else sink_weight / total
        return _Softmax(weights.div_(total), lse, sink_share, softcap_slope, pull_back)

    def _survivors(self, chunk: _Chunk) -> Tensor | None:
        if self._t.seed is None:
            return None
        call, queries = self._call, self._span.indices(chunk.queries)
        return kept(self._t.seed, call.dropout_p, self._sequences, call.heads, queries, chunk.key_indices())

    def _dropped(self, tensor: Tensor, survivors: Tensor | None) -> Tensor:
        if survivors is None:
            return tensor
        keep = 1 - self._call.dropout_p
        return torch.where(survivors, tensor, 0).mul_(1 / keep if keep else 0)
