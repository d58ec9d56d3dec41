"""A chunk of attention with no operation in place, for forward mode and higher derivatives."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core import CAPTURED, Chunk, Kept
from .._spans import Span
from .dense import by_query_head, unlisted
from .functions import Functions
from .segments import Segment


@dataclass
class DifferentiableChunk(Chunk):
    segment: Segment
    span: Span
    queries: slice
    keys: slice
    dropout_mask: Kept | None

    def cut(self, name: str, tensor: Tensor) -> Tensor:
        if name in ("k", "v"):
            return self.span.of(tensor[:, :, self.segment.keys])[:, :, self.keys]
        if name == "bias":
            return self.span.part(tensor, self.queries, self.keys)
        if name == "sinks" or name in CAPTURED:
            return tensor
        return tensor[self.span.rows, :, self.segment.queries][:, :, self.queries]

    def attend(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        q, k, v = parts["q"], parts["k"], parts["v"]
        if self.span.padding is not None:  # Masking the scores is not enough, since 0 * NaN is NaN.
            k, v = (x.masked_fill(self.span.padding[..., self.keys].mT, 0) for x in (k, v))
        others = unlisted(self.span, self.queries, self.keys)
        if others is not None:
            k, v = (x.masked_fill(others.all(2)[..., None], 0) for x in (k, v))
        hidden = self.span.hidden(self.queries, self.keys)
        hidden += [] if others is None else [by_query_head(self.span, others)]
        scores = self._modified(_grouped_product(q, k.mT), parts, hidden)
        sinks = parts["sinks"].view(-1, 1, 1) if "sinks" in parts else q.new_full((), -torch.inf)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
        # The shift cancels, so it needs no derivative.
        peak = scores.detach().amax(-1, keepdim=True)
        keyless = peak == -torch.inf
        weights = (scores - peak.masked_fill(keyless, 0)).exp()
        total = weights.sum(-1, keepdim=True).masked_fill(keyless, 1)
        out = _grouped_product(self._dropped(weights[..., :-1]), v) / total
        return {"out": out, "lse": (peak + total.log()).squeeze(-1)}

    def _modified(self, dots: Tensor, parts: Mapping[str, Tensor], hidden: list[Tensor]) -> Tensor:
        call = self.span.call
        scores = dots * call.scale
        if call.softcap:
            scores = call.softcap * (scores / call.softcap).tanh()
        if (bias := parts.get("bias")) is not None:
            scores = scores + bias
        if (slopes := self.span.tensors.alibi_slopes) is not None:
            scores = scores + self.span.alibi(slopes, self.queries, self.keys)
        if (call.score_mod or call.mask_mod) and scores.numel():
            span = self.span
            functions = Functions(span, self.segment.rows(span), self.queries, span.key_indices(self.keys))
            hidden = hidden + functions.hidden()
            variables = {name: parts[name] for name in CAPTURED if parts.get(name) is not None}
            scores = functions.modified(scores, variables, hidden)
        for condition in hidden:
            scores = scores.masked_fill(condition, -torch.inf)
        return scores

    def _dropped(self, weights: Tensor) -> Tensor:
        span, seed, rate = self.span, self.span.tensors.seed, self.span.call.dropout_p
        if seed is None or self.dropout_mask is None:
            return weights
        indices = span.indices(self.queries), span.key_indices(self.keys)
        survivors = self.dropout_mask(seed, rate, self.segment.rows(span), weights.shape[1], *indices)
        return torch.where(survivors, weights, 0) * (1 / (1 - rate) if rate < 1 else 0)


def _grouped_product(by_head: Tensor, by_group: Tensor) -> Tensor:
    """Stack the rows of the heads that share keys, so that K and V need no repeating."""
    batch, heads, rows, width = by_head.shape
    groups = by_group.shape[1]
    product = by_head.reshape(batch, groups, heads // groups * rows, width) @ by_group
    return product.view(batch, heads, rows, by_group.shape[-1])
