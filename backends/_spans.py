"""Cuts a call's batch into spans of rows, and those into chunks of queries with only the keys they reach."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._core import Call, Tensors, unexpanded

# With these features, each row of the batch has bounds of its own.
PER_ROW = ("kv_starts", "kv_lens", "q_offsets")
# Rows with fewer scores than this are computed as one batch, since a loop over them would cost more.
_CPU_SMALL_ROW, _GPU_SMALL_ROW = 2**14, 2**22
# Reading a key takes about as long as computing its scores with this many queries.
_READ_COST = 4
# Chunks of fewer queries make inefficient matrix products.
MIN_QUERIES = 32
# A chunk of n queries reads n more keys than one query's window holds. On a CPU, n is at most the window's
# width over this, to bound the wasted work.
_BAND_SHARE = 8

Keys: TypeAlias = slice | Tensor  # A range of a span's keys, or the indices of some of them.
_ALL = slice(None)


def slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def outside_band(call: Call, positions: Tensor | int, keys: Tensor, count: Tensor | int = 1) -> list[Tensor]:
    """Return which keys lie before the band, and which after it, of `count` queries from each position on.

    A query's band is the keys that the window and causality leave to it. An open side gets no entry.
    """
    before = [] if call.left is None else [keys < positions - call.left]
    return before if call.right is None else [*before, keys > positions + (count - 1 + call.right)]


def reach(call: Call, first: int, last: int, start: int, end: int) -> tuple[int, int]:
    """Narrow the keys from `start` to `end` to those in the band of any position from `first` to `last`."""
    start = start if call.left is None else min(max(first - call.left, start), end)
    return start, end if call.right is None else min(max(last + call.right + 1, start), end)


@dataclass
class Span:
    """Rows of the batch, and the range of keys that they may see. Chunks index keys within that range."""

    call: Call
    tensors: Tensors
    rows: slice
    keys: slice
    offset: Tensor | int  # The first query's position, or that of each row as (rows, 1, 1, 1).
    offset_range: tuple[int, int] | None  # Its least and greatest value, if the host knows them.
    padding: Tensor | None  # Which keys no query of their row can see, as (rows, 1, 1, keys).

    def of(self, keys: Tensor) -> Tensor:
        """View this span's part of a tensor that is shaped like K."""
        return keys[self.rows, :, self.keys]

    def without_padding(self, keys: Tensor) -> Tensor:
        # Masking the scores is not enough, since 0 * NaN is NaN.
        return keys if self.padding is None else keys.masked_fill(self.padding.mT, 0)

    def chunks(self, most_scores: int) -> Iterator[tuple[slice, slice]]:
        """Yield queries with the keys in their reach, about `most_scores` at a time for each head and row."""
        step = self.chunk_size(most_scores, self.keys.stop - self.keys.start)
        for queries in slices(0, self.tensors.q.shape[2], step):
            yield queries, self.keys_in_reach(queries)

    def chunk_size(self, most_scores: int, kv_len: int) -> int:
        """Return how many queries to take at a time, if they see at most `kv_len` keys."""
        left, right = self.call.left, self.call.right
        if not self.tensors.q.is_cpu or (left is None and right is None):
            return max(MIN_QUERIES, most_scores // max(1, kv_len))
        width = kv_len if left is None or right is None else min(kv_len, left + right)
        return max(MIN_QUERIES, min(most_scores // max(1, width), max(2 * MIN_QUERIES, width // _BAND_SHARE)))

    def keys_in_reach(self, queries: slice) -> slice:
        start, end = self.keys.start, self.keys.stop
        if self.offset_range is not None:
            least, greatest = self.offset_range
            start, end = reach(self.call, queries.start + least, queries.stop - 1 + greatest, start, end)
        return slice(start - self.keys.start, end - self.keys.start)

    def part(self, tensor: Tensor, queries: slice, keys: Keys) -> Tensor:
        """Take a chunk's part of a tensor that broadcasts to the scores, leaving its axes of size 1 alone."""
        cuts = (self.rows, slice(None), queries, self._in_row(keys))
        return tensor[
            tuple(slice(None) if n == 1 else cut for n, cut in zip(tensor.shape, cuts, strict=True))
        ]

    def hidden(self, queries: slice, keys: Keys) -> list[Tensor]:
        """Return which of a chunk's scores each restriction hides."""
        call, mask = self.call, self.tensors.mask
        hidden = [] if mask is None else [~self.part(unexpanded(mask), queries, keys)]
        if (blocks := self.tensors.block_mask) is not None:
            columns = self.block_columns(blocks, self.key_indices(keys))
            hidden.append(~self.block_rows(blocks, queries, columns))
        if self.padding is not None:
            hidden.append(self.padding[..., keys])
        if call.left is not None or call.right is not None:
            hidden += outside_band(call, self.positions(queries), self.key_indices(keys))
        return hidden

    def block_rows(self, blocks: Tensor, queries: slice, columns: Keys = _ALL) -> Tensor:
        """Return these columns of each query's row of a block mask, or of just one row if they share it."""
        blocks, height = self.blocks_of(blocks, queries)[..., columns], self.call.options.block_size[0]
        if blocks.shape[2] == 1:
            return blocks
        return blocks[:, :, self.indices(queries) // height - queries.start // height]

    def blocks_of(self, blocks: Tensor, queries: slice) -> Tensor:
        """View the rows of a block mask that these queries lie in."""
        height = self.call.options.block_size[0]
        rows = slice(queries.start // height, (queries.stop - 1) // height + 1)
        return blocks[_ALL if len(blocks) == 1 else self.rows, :, _ALL if blocks.shape[2] == 1 else rows]

    def block_columns(self, blocks: Tensor, key_indices: Tensor) -> Tensor:
        columns: Tensor = key_indices // self.call.options.block_size[1]
        return columns.clamp_(max=blocks.shape[3] - 1)

    def alibi(self, slopes: Tensor, queries: slice, keys: slice | Tensor) -> Tensor:
        """Return what ALiBi adds to a chunk's scores. A tensor of keys has their indices in the row."""
        dtype = self.call.accumulator_dtype
        slopes = slopes[None] if slopes.dim() == 1 else slopes[self.rows]
        indices = self.key_indices(keys) if isinstance(keys, slice) else keys
        distances = (indices - self.positions(queries)).abs_().to(dtype)
        return -slopes.to(dtype)[..., None, None] * distances

    def indices(self, cut: slice) -> Tensor:
        return torch.arange(cut.start, cut.stop, device=self.tensors.q.device)

    def key_indices(self, keys: Keys) -> Tensor:
        in_row = self._in_row(keys)
        return self.indices(in_row) if isinstance(in_row, slice) else in_row

    def positions(self, queries: slice) -> Tensor:
        return self.indices(queries)[:, None] + self.offset

    def _in_row(self, keys: Keys) -> Keys:
        if not isinstance(keys, slice):
            return torch.add(keys, self.keys.start)
        return slice(self.keys.start + keys.start, self.keys.start + keys.stop)


class _Row(NamedTuple):
    """The keys that a row's queries may see, and its first query's position."""

    start: int
    end: int
    offset: int


def spans(call: Call, t: Tensors) -> Iterator[Span]:
    """Cut a call that is not packed into spans. Rows share one if they have equal bounds or are small."""
    batch, heads, q_len, _ = t.q.shape
    capacity = t.k.shape[2] * (1 if t.block_table is None else t.block_table.shape[1])
    offset, whole = _offset(call, t, capacity), slice(0, batch)
    if not _may_read(t):
        known, keys = None, slice(0, capacity)
        if isinstance(offset, int):
            known, keys = (offset, offset), slice(*reach(call, offset, offset + q_len - 1, 0, capacity))
        yield Span(call, t, whole, keys, offset, known, _padding(call, t, offset, keys))
        return

    few_keys = (_CPU_SMALL_ROW if t.q.is_cpu else _GPU_SMALL_ROW) // (heads * (q_len + _READ_COST))
    rows = _rows(call, t, offset, capacity, by_mask=capacity > few_keys)
    end = max((row.end for row in rows if row.start < row.end), default=0)
    start = min((row.start for row in rows if row.start < row.end), default=0)
    if end - start <= few_keys and len(set(rows)) > 1:
        offsets, keys = [row.offset for row in rows], slice(start, end)
        yield Span(
            call, t, whole, keys, offset, (min(offsets), max(offsets)), _padding(call, t, offset, keys)
        )
        return
    first = 0
    for row, alike in itertools.groupby(rows):
        stop = first + len(list(alike))
        yield Span(call, t, slice(first, stop), slice(*row[:2]), row.offset, (row.offset, row.offset), None)
        first = stop


def _may_read(t: Tensors) -> bool:
    """Tell whether to read the rows' bounds on the host.

    On a GPU that synchronises, which pays only for a page table, since most of its width may be unused.
    """
    if t.q.is_cpu:
        return True
    capturing = t.q.is_cuda and torch.cuda.is_current_stream_capturing()
    return t.block_table is not None and t.kv_indices is None and not t.q.is_meta and not capturing


def _offset(call: Call, t: Tensors, capacity: int) -> Tensor | int:
    if t.q_offset is not None:
        return t.q_offset.long().view(-1, 1, 1, 1)
    if call.q_offset is not None:
        return call.q_offset
    ends = capacity if t.kv_lens is None else t.kv_lens.long().clamp(0, capacity).view(-1, 1, 1, 1)
    return ends - t.q.shape[2]


def _rows(call: Call, t: Tensors, offset: Tensor | int, capacity: int, by_mask: bool) -> list[_Row]:
    batch, _, q_len, _ = t.q.shape
    starts = [0] * batch if t.kv_starts is None else t.kv_starts.tolist()
    ends = [capacity] * batch if t.kv_lens is None else t.kv_lens.tolist()
    offsets = [offset] * batch if isinstance(offset, int) else offset.flatten().tolist()
    if t.mask is not None and by_mask:
        seen = unexpanded(t.mask).view(torch.uint8).amax((1, 2)).expand(batch, capacity)
        any_seen, first_seen = seen.max(1)
        starts = list(map(max, starts, first_seen.tolist()))
        ends = list(map(min, ends, ((capacity - seen.flip(1).argmax(1)) * any_seen).tolist()))
    rows = []
    for start, end, first in zip(starts, ends, offsets, strict=True):
        end = min(max(end, 0), capacity)
        rows.append(_Row(*reach(call, first, first + q_len - 1, min(max(start, 0), end), end), first))
    return rows


def padding_of(call: Call, t: Tensors) -> Tensor | None:
    """Return which of a dense call's keys no query of their row can see, if that differs by row."""
    return _padding(call, t, _offset(call, t, call.kv_len), slice(0, call.kv_len))


def _padding(call: Call, t: Tensors, offset: Tensor | int, keys: slice) -> Tensor | None:
    has_band = call.left is not None or call.right is not None
    if t.kv_starts is None and t.kv_lens is None and not (has_band and isinstance(offset, Tensor)):
        return None
    indices = torch.arange(keys.start, keys.stop, device=t.q.device)
    unseen = outside_band(call, offset, indices, t.q.shape[2])
    if t.kv_starts is not None:
        unseen.append(indices < t.kv_starts.view(-1, 1, 1, 1))
    if t.kv_lens is not None:
        unseen.append(indices >= t.kv_lens.view(-1, 1, 1, 1))
    return functools.reduce(torch.logical_or, unseen)
