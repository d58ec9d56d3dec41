"""Attention on dense tensors, a chunk of queries at a time.

Each chunk meets all of its keys at once. Backward therefore recomputes the exact softmax, and needs
neither the rounded output nor the LSE.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._arguments import Gradients
from attn_dispatch._call import Call

from .dropout import kept
from .segments import Segment, valid_keys

# Scores in a chunk: few enough for a CPU's cache, and enough to hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**21, 2**24
# Thinner chunks make poor matrix products. This many rows of scores weigh about as much as K does.
_MIN_ROWS = 32


class _Softmax(NamedTuple):
    probabilities: Tensor
    lse: Tensor
    sink_share: Tensor | None
    softcap_slope: Tensor | None


class DenseProblem:
    def __init__(self, call: Call, segment: Segment) -> None:
        t = segment.tensors
        self._call, self._t, self._dtype = call, t, call.accumulator_dtype
        self._first_query = segment.queries.start
        self._batch, self._heads, self._q_len, _ = t.q.shape
        self._kv_len = t.k.shape[2]
        self._valid = valid_keys(t)
        self._k, self._v = self._without_padding(t.k), self._without_padding(t.v)
        self._offset: Tensor | int
        if t.q_offset is not None:
            self._offset = t.q_offset.long().view(-1, 1, 1, 1)
        elif call.q_offset is not None:
            self._offset = call.q_offset
        elif t.kv_lens is not None:
            self._offset = t.kv_lens.long().clamp(0, self._kv_len).view(-1, 1, 1, 1) - self._q_len
        else:
            self._offset = self._kv_len - self._q_len

    def forward(self, out: Tensor, lse: Tensor) -> None:
        for rows, keys in self._chunks():
            softmax = self._softmax(rows, keys)
            weights = self._dropped(softmax.probabilities, self._survivors(rows, keys))
            out[:, :, rows] = self._by_head(self._by_group(weights) @ self._v[:, :, keys])
            lse[:, :, rows] = softmax.lse.squeeze(-1)

    def backward(self, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        """Write the gradient of q, and add to the others."""
        for rows, keys in self._chunks():
            probabilities, _, sink_share, softcap_slope = self._softmax(rows, keys)
            survivors = self._survivors(rows, keys)
            d_rows = self._by_group(d_out[:, :, rows].to(self._dtype))
            into.v[:, :, keys] += self._by_group(self._dropped(probabilities, survivors)).mT @ d_rows
            d_probabilities = self._dropped(self._by_head(d_rows @ self._v[:, :, keys].mT), survivors)
            delta = (probabilities * d_probabilities).sum(-1, keepdim=True)
            if d_lse is not None:
                delta -= d_lse[:, :, rows, None]
            d_scores = d_probabilities.sub_(delta).mul_(probabilities)
            if into.sinks is not None and sink_share is not None:
                into.sinks.sub_((sink_share * delta).sum((0, 2, 3)))
            if into.bias is not None:
                part = _part(into.bias, rows, keys)
                part += d_scores.sum_to_size(part.shape)
            if softcap_slope is not None:
                d_scores *= softcap_slope
            d_scores = self._by_group(d_scores.mul_(self._call.scale))
            into.q[:, :, rows] = self._by_head(d_scores @ self._k[:, :, keys])
            into.k[:, :, keys] += d_scores.mT @ self._queries(rows)

    def _without_padding(self, tensor: Tensor) -> Tensor:
        # A probability of zero is not enough to cancel a NaN.
        tensor = tensor.to(self._dtype).contiguous()
        return tensor if self._valid is None else torch.where(self._valid.mT, tensor, 0)

    def _chunks(self) -> Iterator[tuple[slice, slice]]:
        """Yield rows of queries, each with the keys that its window can reach."""
        budget = _CPU_CHUNK if self._t.q.is_cpu else _GPU_CHUNK
        step = max(_MIN_ROWS, budget // max(1, self._batch * self._heads * self._kv_len))
        left, right = self._call.left, self._call.right
        for start in range(0, self._q_len, step):
            stop = min(start + step, self._q_len)
            first, end = 0, self._kv_len
            if isinstance(self._offset, int):
                first = first if left is None else min(max(start + self._offset - left, 0), end)
                end = end if right is None else min(max(stop + self._offset + right, first), end)
            yield slice(start, stop), slice(first, end)

    def _by_group(self, tensor: Tensor) -> Tensor:
        """Stack the rows of the heads that share keys, so that K and V need no repeating."""
        batch, heads, rows, width = tensor.shape
        kv_heads = self._call.kv_heads
        return tensor.reshape(batch, kv_heads, heads // kv_heads * rows, width)

    def _by_head(self, tensor: Tensor) -> Tensor:
        batch, kv_heads, rows, width = tensor.shape
        return tensor.view(batch, self._heads, rows * kv_heads // self._heads, width)

    def _queries(self, rows: slice) -> Tensor:
        return self._by_group(self._t.q[:, :, rows].to(self._dtype))

    def _indices(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, device=self._t.q.device)

    def _scores(self, rows: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
        """Return the scores, -inf where hidden, and the derivative of the softcap."""
        call, t = self._call, self._t
        scores = self._by_head(self._queries(rows) @ self._k[:, :, keys].mT).mul_(call.scale)
        softcap_slope = None
        if call.softcap:
            squashed = scores.div_(call.softcap).tanh_()
            softcap_slope = 1 - squashed.square()
            scores = squashed.mul_(call.softcap)
        if t.bias is not None:
            scores += _part(t.bias, rows, keys)
        hidden = [~_part(visible, rows, keys) for visible in (t.mask, self._valid) if visible is not None]
        if call.left is not None or call.right is not None or t.alibi_slopes is not None:
            ahead = self._indices(keys) - (self._indices(rows)[:, None] + self._offset)
            if t.alibi_slopes is not None:
                scores -= t.alibi_slopes.to(self._dtype)[..., None, None] * ahead.abs()
            if call.left is not None:
                hidden.append(ahead < -call.left)
            if call.right is not None:
                hidden.append(ahead > call.right)
        for condition in hidden:
            scores.masked_fill_(condition, -torch.inf)
        return scores, softcap_slope

    def _softmax(self, rows: slice, keys: slice) -> _Softmax:
        scores, softcap_slope = self._scores(rows, keys)
        peak = scores.amax(-1, keepdim=True) if scores.shape[-1] else scores.sum(-1, keepdim=True) - torch.inf
        sinks = None if self._t.sinks is None else self._t.sinks.to(self._dtype).view(1, -1, 1, 1)
        if sinks is not None:
            peak = torch.maximum(peak, sinks)
        peak.masked_fill_(peak == -torch.inf, 0)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        sink_weight = None if sinks is None else (sinks - peak).exp()
        if sink_weight is not None:
            total += sink_weight
        lse = peak + total.log()
        total.masked_fill_(total == 0, 1)
        return _Softmax(
            weights.div_(total), lse, None if sink_weight is None else sink_weight / total, softcap_slope
        )

    def _survivors(self, rows: slice, keys: slice) -> Tensor | None:
        if self._t.seed is None:
            return None
        queries = self._indices(rows) + self._first_query
        return kept(
            self._t.seed, self._call.dropout_p, self._batch, self._heads, queries, self._indices(keys)
        )

    def _dropped(self, tensor: Tensor, survivors: Tensor | None) -> Tensor:
        if survivors is None:
            return tensor
        keep = 1 - self._call.dropout_p
        return torch.where(survivors, tensor, 0).mul_(1 / keep if keep else 0)


def _part(tensor: Tensor, rows: slice, keys: slice) -> Tensor:
    """Slice a tensor that broadcasts to the scores, leaving its axes of size 1 alone."""
    whole = slice(None)
    return tensor[:, :, whole if tensor.shape[2] == 1 else rows, whole if tensor.shape[3] == 1 else keys]
