"""Tile shapes for the mma.sync kernels.

Each list is in order of preference. The first that keeps enough warps resident is used, or else the first
that fits. So the later ones serve GPUs with 99 KB of shared memory, and Turing's 64 KB.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..._core import Call
from ...kernels.params import ceil_div, round_up
from ..sizes import ELEMENT_BYTES, ROW_TERM_BYTES, blocks_that_fit

_REGISTER_FILE = 65536
# Two for each of a multiprocessor's schedulers, so that one multiplies while the other waits.
ENOUGH_WARPS = 8


class ForwardTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    registers: int = 255  # A cap for each thread; a lower one lets more blocks share a multiprocessor.
    key_bytes: int = ELEMENT_BYTES
    value_bytes: int = ELEMENT_BYTES

    def shared_bytes(self, call: Call) -> int:
        depth, value_depth = round_up(call.head_dim, 16), round_up(call.value_dim, 16)
        keys = self.keys * (depth * self.key_bytes + value_depth * self.value_bytes)
        return max(ELEMENT_BYTES * self.queries * depth + keys, ELEMENT_BYTES * self.queries * value_depth)


class BackwardTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    sharers: int
    stages: int
    registers: int = 255

    @property
    def depth_multiple(self) -> int:
        """Each sharer takes whole blocks of 16 columns."""
        return 16 * max(self.sharers, 2)

    def shared_bytes(self, call: Call) -> int:
        row = ELEMENT_BYTES * sum(
            round_up(dim, self.depth_multiple) for dim in (call.head_dim, call.value_dim)
        )
        weights = ELEMENT_BYTES * self.keys * self.queries * min(self.sharers, 2)
        return self.keys * row + self.stages * self.queries * (row + ROW_TERM_BYTES) + weights


_Tile = TypeVar("_Tile", ForwardTile, BackwardTile)

# By the widest head dim served: the values' here, the wider of the two below.
# Warps with 32 rows use each fragment of K and V twice.
FORWARD = {
    64: [ForwardTile(128, 64, 4, registers=168), ForwardTile(128, 32, 4), ForwardTile(64, 32, 4)],
    128: [ForwardTile(128, 64, 4), ForwardTile(128, 32, 4), ForwardTile(128, 64, 8), ForwardTile(64, 32, 4)],
    256: [ForwardTile(64, 64, 4), ForwardTile(128, 64, 8), ForwardTile(128, 32, 8), ForwardTile(64, 32, 4)],
}
# For calls with too few tiles to fill the GPU, and for a bias, whose registers the large tiles can't spare.
SMALL_FORWARD = {
    128: [ForwardTile(64, 64, 4), ForwardTile(64, 32, 4)],
    256: [ForwardTile(64, 32, 4)],
}
EIGHT_BIT_FORWARD = {
    128: [ForwardTile(128, 64, 4), ForwardTile(128, 32, 4)],
    256: [ForwardTile(64, 64, 4), ForwardTile(64, 32, 4), ForwardTile(128, 64, 8)],
}
BACKWARD = {
    64: [
        BackwardTile(32, 128, 4, sharers=1, stages=2),
        BackwardTile(32, 128, 4, sharers=1, stages=1),
        BackwardTile(32, 128, 8, sharers=1, stages=1),
    ],
    128: [
        BackwardTile(64, 128, 8, sharers=2, stages=2),
        BackwardTile(32, 128, 8, sharers=1, stages=2),
        BackwardTile(32, 128, 8, sharers=1, stages=1),
        BackwardTile(32, 64, 8, sharers=2, stages=1),
    ],
    256: [
        BackwardTile(64, 64, 8, sharers=2, stages=2),
        BackwardTile(64, 64, 8, sharers=2, stages=1),
        BackwardTile(32, 64, 8, sharers=2, stages=1),
        BackwardTile(32, 32, 4, sharers=2, stages=1),
    ],
    # dK and dV of 32 keys take half of a multiprocessor's registers.
    512: [
        BackwardTile(64, 32, 8, sharers=8, stages=1),
        BackwardTile(32, 32, 8, sharers=8, stages=1),
        BackwardTile(16, 32, 8, sharers=8, stages=1),
    ],
}


def forward_tile(call: Call) -> ForwardTile:
    large = _choose(FORWARD, call, call.value_dim)
    blocks = call.batch * call.heads * ceil_div(call.q_len, large.queries)
    wave = call.device.multiprocessors * resident_blocks(large, call)
    if (
        blocks < wave
        or call.q_len <= large.queries // 2
        or not call.features.isdisjoint({"bias", "score_mod"})
    ):
        return _choose(SMALL_FORWARD, call, max(call.head_dim, call.value_dim))
    return large


def eight_bit_tile(call: Call, float8_values: bool) -> ForwardTile:
    sizes = {"key_bytes": 1, "value_bytes": 1 if float8_values else ELEMENT_BYTES}
    table = {dim: [tile._replace(**sizes) for tile in tiles] for dim, tiles in EIGHT_BIT_FORWARD.items()}
    return _choose(table, call, call.head_dim)


def backward_tile(call: Call) -> BackwardTile:
    return _choose(BACKWARD, call, max(call.head_dim, call.value_dim))


def resident_blocks(tile: ForwardTile | BackwardTile, call: Call) -> int:
    return min(
        blocks_that_fit(tile.shared_bytes(call), call), _REGISTER_FILE // (tile.registers * 32 * tile.warps)
    )


def has_backward_tile(call: Call) -> bool:
    return bool(_fitting(BACKWARD, call, max(call.head_dim, call.value_dim)))


def _fitting(table: Mapping[int, Sequence[_Tile]], call: Call, width: int) -> list[_Tile]:
    tiles = table[min(widest for widest in table if width <= widest)]
    return [tile for tile in tiles if resident_blocks(tile, call)]


def _choose(table: Mapping[int, Sequence[_Tile]], call: Call, width: int) -> _Tile:
    tiles = _fitting(table, call, width)
    return next(
        (tile for tile in tiles if tile.warps * resident_blocks(tile, call) >= ENOUGH_WARPS), tiles[0]
    )
