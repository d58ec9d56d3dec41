"""Reduces paged, quantised and packed calls to dense ones."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._arguments import Tensors
from attn_dispatch._call import Call

_EVERYTHING = slice(0, None)


class Segment(NamedTuple):
    """A dense call, and where its queries and keys lie in the whole call's tensors."""

    tensors: Tensors
    queries: slice
    keys: slice


def dense_cache(t: Tensors, call: Call) -> Tensors:
    """Gather pages into one row of keys and values for each sequence, and apply the scales."""

    def gathered(pages: Tensor) -> Tensor:
        if t.block_table is None:
            return pages
        rows = pages[t.block_table.clamp(0, pages.shape[0] - 1)]
        return rows.transpose(1, 2).flatten(2, 3)

    def real(values: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return gathered(values)
        # Indexing has no float8 kernel on some devices.
        stored = gathered(values.view(torch.int8)).view(values.dtype)
        return stored.to(call.accumulator_dtype) * gathered(scale).to(call.accumulator_dtype)

    return t._replace(k=real(t.k, t.k_scale), v=real(t.v, t.v_scale))


def segments(t: Tensors) -> Iterator[Segment]:
    """Yield the call itself or, if it is packed, each sequence. That reads the boundaries on the host."""
    if t.cu_seqlens_q is None:
        yield Segment(t, _EVERYTHING, _EVERYTHING)
        return
    tokens = t.q.shape[2]
    q_bounds = t.cu_seqlens_q.clamp(0, tokens).tolist()
    k_bounds = None if t.cu_seqlens_k is None else t.cu_seqlens_k.clamp(0, t.k.shape[2]).tolist()
    for row in range(len(q_bounds) - 1):
        queries = slice(q_bounds[row], q_bounds[row + 1])
        keys = _EVERYTHING if k_bounds is None else slice(k_bounds[row], k_bounds[row + 1])
        kv_row = slice(row, row + 1) if k_bounds is None else _EVERYTHING
        per_row: dict[str, Tensor] = {
            name: tensor[row : row + 1]
            for name in ("q_offset", "kv_starts", "kv_lens", "alibi_slopes")
            if (tensor := getattr(t, name)) is not None and (name != "alibi_slopes" or tensor.dim() == 2)
        }
        sequence = t._replace(q=t.q[:, :, queries], k=t.k[kv_row, :, keys], v=t.v[kv_row, :, keys], **per_row)
        yield Segment(sequence, queries, keys)
    nothing = slice(0, 0)
    for outside in (slice(0, q_bounds[0]), slice(q_bounds[-1], tokens)):
        keyless = Tensors(
            t.q[:, :, outside], t.k[:1, :, nothing], t.v[:1, :, nothing], sinks=t.sinks, seed=t.seed
        )
        yield Segment(keyless, outside, nothing)


def valid_keys(t: Tensors) -> Tensor | None:
    """Return which keys lie between kv_starts and kv_lens, as (B, 1, 1, Sk)."""
    if t.kv_starts is None and t.kv_lens is None:
        return None
    keys = torch.arange(t.k.shape[2], device=t.k.device)
    after_start = keys >= (0 if t.kv_starts is None else t.kv_starts[:, None])
    before_end = keys < (t.k.shape[2] if t.kv_lens is None else t.kv_lens[:, None])
    return (after_start & before_end)[:, None, None]
