"""Ulysses: trade a slice of the sequence for a slice of the heads, attend, and trade back."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .._api import attention
from .._contract.arguments import Options, Tensors
from .._contract.layout import dense_strides, from_canonical, to_canonical, with_strides
from ._shards import OPTIONS, Shards


def ulysses_attention(t: Tensors, options: Options, shards: Shards) -> Tensor:
    k, v = t.k, t.v
    # With few key heads, the ranks whose query heads share one each get a copy.
    copies = math.lcm(k.shape[1], shards.size) // k.shape[1]
    if copies > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    share = t.q.shape[1] // shards.size
    mine = slice(shards.rank * share, (shards.rank + 1) * share)
    packed = t.cu_seqlens_q is not None
    q, k, v = (from_canonical(x, packed, "bhsd") for x in _trade(shards, True, t.q, k, v))
    given = {name: getattr(t if name in Tensors._fields else options, name) for name in OPTIONS}
    by_head = {name: x[..., mine] for name in ("alibi_slopes", "sinks") if (x := given[name]) is not None}
    out = attention(q, k, v, **given | by_head)
    (out,) = _trade(shards, False, to_canonical(out, packed, "bhsd"))
    return with_strides(out, dense_strides(t.q, out.shape))


class _Trade(torch.autograd.Function):
    """All-to-alls between (B, H, S / N, D) and (B, H / N, S, D). Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, shards: Shards, for_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.shards, ctx.for_heads = shards, for_heads
        return tuple((_for_heads if for_heads else _for_length)(tensor, shards) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_trade(ctx.shards, not ctx.for_heads, *grads)


_trade: Callable[..., tuple[Tensor, ...]] = _Trade.apply


def _all_to_all(parts: Tensor, shards: Shards) -> Tensor:
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=shards.group)
    return received


def _chunk_order(shards: Shards) -> list[int]:
    return [chunk for rank in range(shards.size) for chunk in shards.chunks(rank)]


# On the wire the length axis is outermost, so that the ranks' slices join without another copy.
def _for_heads(x: Tensor, shards: Shards) -> Tensor:
    whole = _all_to_all(x.unflatten(1, (shards.size, -1)).permute(1, 3, 0, 2, 4), shards).flatten(0, 1)
    if shards.zigzag:
        order, chunks = _chunk_order(shards), whole.chunk(2 * shards.size)
        whole = torch.cat([chunks[order.index(chunk)] for chunk in range(len(order))])
    return whole.permute(1, 2, 0, 3)


def _for_length(x: Tensor, shards: Shards) -> Tensor:
    whole = x.permute(2, 0, 1, 3)
    if shards.zigzag:
        chunks = whole.chunk(2 * shards.size)
        whole = torch.cat([chunks[chunk] for chunk in _chunk_order(shards)])
    parts = _all_to_all(whole.unflatten(0, (shards.size, -1)), shards)
    # Detached, since autograd forbids in-place changes to a view that a Function made.
    return parts.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2).detach()
