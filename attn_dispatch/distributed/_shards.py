"""Which part of the sequence each rank holds, and the options of attention() that hold across ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import distributed as dist

PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
OPTIONS = ("causal", "scale", "window", "softcap", "alibi_slopes", "sinks", "layout", "backend", *PACKING)


class Span(NamedTuple):
    """One chunk."""

    start: int  # In its shard.
    position: int  # Among all ranks' tokens.
    length: int

    def part_of(self, tokens: range) -> tuple[range, int]:
        """Return where in the shard it holds some of these tokens, and how many of them come before."""
        first, end = (min(max(x - self.position, 0), self.length) for x in (tokens.start, tokens.stop))
        return range(self.start + first, self.start + end), max(self.position - tokens.start, 0)


@dataclass(frozen=True)
class Shards:
    group: "dist.ProcessGroup"
    rank: int
    size: int
    zigzag: bool

    def chunks(self, rank: int) -> list[int]:
        """Return the numbers of the equal chunks of the sequence that a rank holds, in its order."""
        return [rank, 2 * self.size - 1 - rank] if self.zigzag else [rank]

    def spans(self, rank: int, length: int) -> list[Span]:
        """Return the chunks of a rank's shard, which has this length."""
        chunks = self.chunks(rank)
        width = length // len(chunks)
        return [Span(index * width, chunk * width, width) for index, chunk in enumerate(chunks)]
