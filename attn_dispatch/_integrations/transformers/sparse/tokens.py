"""Padding and packing, as transformers describes them to an indexer. Nothing here waits for the GPU.

The layer's `attention_mask` is a running count of the real tokens, after a negative entry for each place of
a static cache that is still free. A token's rank is its place in that count. An indexer stores and pools its
keys by rank, so padding leaves no gaps. Packed sequences have a mask with one axis, in which each sequence
begins at a multiple of the pool's size.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._ops.select import select_keys


def take(x: Tensor, places: Tensor) -> Tensor:
    """Return `x[row, places[row]]` for each row. Advanced indexing would sort in its backward pass."""
    rows = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, (places + rows).flatten()).view(*places.shape, *x.shape[2:])


class Tokens:
    """Moves a step's queries into the order of their ranks, in which causality is one offset for each row."""

    def __init__(self, mask: Tensor, queries: int, cu_seqlens: Tensor | None = None) -> None:
        self._unpadded = getattr(mask, "unpadded", False)
        self._counts = torch.atleast_2d(mask).int()
        self._step = self._counts[:, -queries - 1 :].contiguous()
        self._cu_seqlens = cu_seqlens if mask.dim() == 1 else None
        self._room = mask.shape[0] - 1 if mask.dim() == 1 else queries
        self._in_order = self._unpadded or self._room == 1
        self.offset: Tensor = self._step[:, 0]

    def ranks(self) -> Tensor:
        """Return the rank of each query that by_rank() gives, (B, Sq)."""
        return self.offset[:, None] + torch.arange(self._room, dtype=torch.int32, device=self.offset.device)

    def by_rank(self, x: Tensor) -> Tensor:
        """Reorder (B, Sq, ...). Ranks that no token has get a copy of some token."""
        if self._in_order:
            return x
        return take(x, torch.searchsorted(self._step, self.ranks(), right=True).clamp(max=x.shape[1]) - 1)

    def by_token(self, x: Tensor, padding: int) -> Tensor:
        """Undo by_rank(), and give padding this value."""
        if self._unpadded:
            return x
        if not self._in_order:
            x = take(x, (self._step[:, 1:] - self._step[:, :1] - 1).clamp(min=0))
        return x.masked_fill((self._step.diff() == 0)[(..., *[None] * (x.dim() - 2))], padding)

    def places(self, ranks: Tensor) -> Tensor:
        """Return where the keys with these ranks, (B, ...), lie in the cache. -1 stays -1."""
        if self._unpadded:
            return ranks
        found = torch.searchsorted(self._counts, ranks.flatten(1), right=True, out_int32=True)
        return found.add_(self._counts[:, :1] - 1).view_as(ranks)

    def keys_by_rank(self, x: Tensor) -> Tensor:
        """Reorder a whole cache, (B, Sk, ...)."""
        if self._unpadded:
            return x
        ranks = torch.arange(self._counts.shape[1] - 1, dtype=torch.int32, device=x.device)
        return take(x, self.places(ranks.repeat(x.shape[0], 1)).clamp(max=x.shape[1] - 1))

    def select(self, q: Tensor, k: Tensor, weights: Tensor, count: int, stride: int) -> Tensor:
        """Take (B, Sq, H, D) queries and (B, Sk, D) keys. Return lists of k's rows, for queries by rank."""
        q, k, weights = self.by_rank(q), k[:, :, None], self.by_rank(weights)
        # Decoding keeps one shape as its cache grows.
        count = count if q.shape[1] == 1 else min(count, k.shape[1])
        if self._cu_seqlens is None:
            return select_keys(
                q, k, count, weights=weights, stride=stride, causal=True, layout="bshd", q_offset=self.offset
            )[:, 0]
        starts = pad(self._step[0, 1:] - 1, (0, 1), value=self._room)[self._cu_seqlens.to(q.device)]
        bounds = pad(starts, (0, 1), value=self._room)
        key_bounds = bounds // stride
        lists = select_keys(
            q[0],
            k[0],
            count,
            weights=weights[0],
            stride=stride,
            causal="top_left",
            cu_seqlens_q=bounds,
            cu_seqlens_k=key_bounds,
        )
        firsts = key_bounds[torch.searchsorted(bounds, self.ranks(), right=True) - 1]
        return torch.where(lists < 0, lists, lists + firsts[..., None])

    def with_unfinished_run(self, runs: Tensor, size: int) -> Tensor:
        """Add to each list the run of `size` ranks that holds the query, unless the query completes it."""
        seen = self.ranks()[..., None] + 1
        return torch.cat([runs, torch.where(seen % size == 0, -1, seen // size)], 2)

    def listed_keys(self, runs: Tensor, size: int) -> Tensor:
        """Spell out runs of ranks as lists of keys in the cache, for the queries in their first order."""
        if size > 1:
            ranks = runs[..., None] * size + torch.arange(size, dtype=runs.dtype, device=runs.device)
            hidden = (ranks < 0) | (ranks > self.ranks()[..., None, None])
            runs = ranks.masked_fill_(hidden, -1).flatten(2)
        return self.places(self.by_token(runs, -1))
