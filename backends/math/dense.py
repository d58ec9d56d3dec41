"""Chunks in which all queries, heads and rows of the batch are multiplied with the same keys."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._spans import MIN_QUERIES, Keys, Span, slices
from .segments import dense_keys

# Scores in a chunk: few enough for a CPU's cache, and enough to hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**21, 2**24


def budget(span: Span) -> int:
    """Return how many elements a chunk may hold for each row of the batch."""
    rows: int = span.rows.stop - span.rows.start
    return (_CPU_CHUNK if span.tensors.q.is_cpu else _GPU_CHUNK) // rows


def chunks_of(span: Span, may_gather: bool) -> Iterator[tuple[slice, Keys]]:
    """Yield queries with their keys. Unless `may_gather`, those keys are a slice."""
    most_scores, blocks = budget(span) // span.tensors.q.shape[1], span.tensors.block_mask
    if blocks is None or not blocks.is_cpu:  # Reading the mask would synchronise with a GPU.
        yield from span.chunks(most_scores)
        return
    height = span.call.options.block_size[0]
    for rows in slices(0, span.tensors.q.shape[2], -(-MIN_QUERIES // height) * height):
        keys = _in_visible_blocks(span, blocks, rows, may_gather)
        count = keys.stop - keys.start if isinstance(keys, slice) else len(keys)
        for queries in slices(rows.start, rows.stop, span.chunk_size(most_scores, count)):
            yield queries, keys if queries == rows else _in_visible_blocks(span, blocks, queries, may_gather)


@dataclass(slots=True)
class DenseChunk:
    """Its `k` and `v` are (rows, Hkv, keys, dim), in the accumulator's dtype."""

    span: Span
    queries: slice
    keys: Keys
    k: Tensor
    v: Tensor

    def by_group(self, tensor: Tensor) -> Tensor:
        """Stack the rows of the heads that share keys, so that K and V need no repeating."""
        batch, heads, rows, width = tensor.shape
        kv_heads = self.span.call.kv_heads
        return tensor.reshape(batch, kv_heads, heads // kv_heads * rows, width)

    def by_head(self, tensor: Tensor) -> Tensor:
        batch, kv_heads, rows, width = tensor.shape
        heads = self.span.call.heads
        return tensor.view(batch, heads, rows * kv_heads // heads, width)

    def key_indices(self) -> Tensor:
        return self.span.key_indices(self.keys)

    def part(self, tensor: Tensor) -> Tensor:
        return self.span.part(tensor, self.queries, self.keys)

    def hidden(self) -> list[Tensor]:
        hidden = self.span.hidden(self.queries, self.keys)
        others = unlisted(self.span, self.queries, self.keys) if isinstance(self.keys, slice) else None
        return hidden if others is None else [*hidden, by_query_head(self.span, others)]

    def add_to_keys(self, total: Tensor, gradient: Tensor) -> None:
        total[:, :, self.keys] += gradient

    def add_to_bias(self, total: Tensor, d_scores: Tensor) -> None:
        if isinstance(self.keys, slice) or total.shape[3] == 1:
            part = self.part(total)
            part += d_scores.sum_to_size(part.shape)
        else:
            rows = self.span.part(total, self.queries, slice(0, self.span.keys.stop - self.span.keys.start))
            rows.index_add_(3, self.keys, d_scores.sum_to_size(*rows.shape[:3], len(self.keys)))


def dense_chunks(span: Span) -> Iterator[DenseChunk]:
    t = span.tensors
    k, v = dense_keys(span, t.k, t.k_scale), dense_keys(span, t.v, t.v_scale)
    if t.kv_indices is not None:  # Masking the scores is not enough, since 0 * NaN is NaN.
        unused = _absent_from(span, t.kv_indices[span.rows].flatten(2), span.keys)[..., None]
        k, v = k.masked_fill(unused, 0), v.masked_fill(unused, 0)
    for queries, keys in chunks_of(span, may_gather=t.kv_indices is None):
        yield DenseChunk(span, queries, keys, k[:, :, keys], v[:, :, keys])


def _in_visible_blocks(span: Span, blocks: Tensor, queries: slice, may_gather: bool) -> Keys:
    """Return the keys in reach of these queries, less the blocks that none of their rows and heads see."""
    keys, width, origin = span.keys_in_reach(queries), span.call.options.block_size[1], span.keys.start
    blocks = span.blocks_of(blocks, queries)
    if blocks.shape[3] == 1:
        return keys if blocks.any() else slice(0, 0)
    first, last = (origin + keys.start) // width, (origin + keys.stop - 1) // width
    columns = blocks[..., first : last + 1].any((0, 1, 2)).nonzero() + first
    if not len(columns):
        return slice(0, 0)
    first, last = int(columns[0]), int(columns[-1])
    if not may_gather or len(columns) == last + 1 - first:
        return slice(max(first * width - origin, keys.start), min((last + 1) * width - origin, keys.stop))
    places: Tensor = columns * width + torch.arange(-origin, width - origin, device=blocks.device)
    return places[(places >= keys.start) & (places < keys.stop)]


def unlisted(span: Span, queries: slice, keys: slice) -> Tensor | None:
    """Return which of a chunk's keys kv_indices leave out, as (rows, 1 or Hkv, queries, keys)."""
    if (indices := span.tensors.kv_indices) is None:
        return None
    first = span.keys.start
    return _absent_from(span, indices[span.rows, :, queries], slice(first + keys.start, first + keys.stop))


def _absent_from(span: Span, lists: Tensor, keys: slice) -> Tensor:
    # Runs outside this range of keys land in a spare column at either end.
    run = span.call.options.index_block
    before, after = keys.start // run - 1, -(-keys.stop // run)
    absent = lists.new_ones((*lists.shape[:-1], after - before + 1), dtype=torch.bool)
    absent.scatter_(-1, lists.long().clamp(before, after) - before, False)
    if run == 1:
        return absent[..., 1:-1]
    return absent.index_select(-1, torch.arange(keys.start, keys.stop, device=lists.device) // run - before)


def by_query_head(span: Span, tensor: Tensor) -> Tensor:
    """Make a tensor with 1 or Hkv heads broadcast to H."""
    lists = tensor.shape[1]
    return tensor if lists == 1 else tensor.repeat_interleave(span.call.heads // lists, 1)
