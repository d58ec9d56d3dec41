"""Kolibri: the first heads of attention's own queries and keys, rounded to 4 bits, are the indexer's."""

from typing import Any

import torch
from torch import Tensor

from ...._ops.select import select_keys
from .kind import KNOWN, Kind
from .tokens import Tokens, take


class Quantized(Kind):
    # Scores that the model's own indexer may hold at once.
    _CHUNK = 2**27

    def obstacle(self) -> str | None:
        self._refuse_packing()
        return super().obstacle()

    def _replaced_arguments(self) -> dict[str, Any]:
        return {}

    def indexer(self, q: Tensor, k: Tensor, mask: Tensor, pool: Tensor | None, **kwargs: Any) -> Any:
        own, keys = self._layer.indexer, k.shape[2]
        first, local = own.num_sink_tokens, own.num_local_tokens
        q, k = q[:, : own.num_heads].detach(), k[:, 0].detach()
        if pool is not None or (own.is_pool_source and keys > own.pool_size):
            self._lists, pool = self._select_from_pool(q, k, mask, pool)
        elif keys <= first + own.topk + local:
            self._lists, pool = own(q, k[:, None], mask)
        else:
            tokens, quantize = Tokens(mask, self._queries), KNOWN[type(own).forward].nvfp4_fake_quantize
            # The model finds a rank by skipping as many keys as the row has padding.
            k = _shifted(k, keys + mask[:, :1] - mask[:, -1:])
            q = quantize(tokens.by_rank(q.transpose(1, 2)))
            best = select_keys(
                q,
                quantize(k)[:, :, None],
                own.topk + local,
                weights=q.new_ones(q.shape[:3]),
                local=local,
                causal=True,
                layout="bshd",
                q_offset=tokens.offset,
                kv_starts=torch.full_like(tokens.offset, first),
            )
            sinks = torch.arange(first, dtype=torch.int32, device=q.device)
            sinks = torch.where(sinks <= tokens.ranks()[..., None], sinks, -1)
            self._lists = tokens.listed_keys(torch.cat([sinks, best[:, 0]], 2), 1)
        return self._lists[:, :0], pool

    def _select_from_pool(self, q: Tensor, k: Tensor, mask: Tensor, pool: Tensor | None) -> Any:
        """select_keys() takes no candidates for each query, so run the model's indexer on a few at a time."""
        parts, step = [], max(self._CHUNK // (q.shape[0] * q.shape[1] * k.shape[1]), 1)
        for start in range(0, self._queries, step):
            some, later = slice(start, start + step), max(self._queries - start - step, 0)
            # The later tokens become free places of a static cache, and their padding is skipped here.
            counts = mask[:, : mask.shape[1] - later]
            keys = _shifted(k, later + counts[:, -1:] - mask[:, -1:])
            counts = torch.cat([mask[:, :1] + torch.arange(-later, 0, device=mask.device), counts], 1)
            parts.append(
                self._layer.indexer(
                    q[:, :, some], keys[:, None], counts, None if pool is None else pool[:, some]
                )
            )
        return [None if column[0] is None else torch.cat(column, 1) for column in zip(*parts, strict=True)]


def _shifted(k: Tensor, by: Tensor) -> Tensor:
    return take(k, (torch.arange(k.shape[1], device=k.device) + by).clamp(max=k.shape[1] - 1))
