"""Which part of the sequence each rank holds."""

from dataclasses import dataclass

from torch import distributed as dist


@dataclass(frozen=True)
class Shards:
    group: "dist.ProcessGroup"
    rank: int
    size: int
    zigzag: bool

    def chunks(self, rank: int) -> list[int]:
        """Return the numbers of the equal chunks of the sequence that a rank holds, in its order."""
        return [rank, 2 * self.size - 1 - rank] if self.zigzag else [rank]

    def spans(self, rank: int, length: int) -> list[tuple[int, int, int]]:
        """Return each chunk's start in a shard of this length, its start in the sequence, and its length."""
        chunks = self.chunks(rank)
        width = length // len(chunks)
        return [(index * width, chunk * width, width) for index, chunk in enumerate(chunks)]
