"""The tiles of csrc/select/scores.cu and top.cu, and how their work is split."""

import functools
import math
from typing import NamedTuple

from ..._core import Device
from ...jit.tensor_map import PANEL_COLUMNS
from ...kernels.occupancy import ELEMENT_BYTES, blocks_by_memory, blocks_by_registers
from ...kernels.params import ceil_div, round_up

# Warpgroups, the query vectors of each, and keys, by (wgmma, weights) and in rising order of their rows.
_SHAPES = {
    (True, True): ((1, 64, 64), (1, 128, 64), (1, 256, 64), (2, 128, 64), (2, 256, 64)),
    (True, False): ((1, 64, 64), (4, 64, 64), (4, 64, 128)),
    (False, True): ((1, 64, 64), (1, 128, 64), (2, 128, 64), (2, 128, 128)),
    (False, False): ((1, 64, 64), (1, 128, 64), (2, 128, 64)),
}
_MOST_STAGES = 4
# Finding its rows and loading their queries costs a block about as much as this many tiles of keys.
_START_TILES = 4
_MOST_WAVES = 8


class ScoreTile(NamedTuple):
    wgmma: bool
    groups: int
    slots: int  # The query vectors of a warpgroup.
    keys: int
    stages: int
    head_lanes: int  # With weights, the lanes that share a query's heads.
    rows: int  # The lists that a block scores.

    def shared_bytes(self, head_dim: int) -> int:
        vectors = self.groups * self.slots + self.stages * self.keys
        return vectors * round_up(head_dim, PANEL_COLUMNS) * ELEMENT_BYTES

    def pool(self, index_block: int, weighted: bool) -> int:
        """Return how many keys of a run the epilogue reduces to one score. A warp must hold them all."""
        return math.gcd(index_block, self.keys // 4 if weighted else self.keys)


class TopTile(NamedTuple):
    threads: int
    items: int  # The scores that a thread holds.
    radix_bits: int

    @property
    def runs(self) -> int:
        return self.threads * self.items

    @property
    def shared_bytes(self) -> int:
        return (4 << self.radix_bits) + 256  # The histogram, and a few words more.


TOP_TILES = (TopTile(32, 16, 8), *(TopTile(threads, 32, 11) for threads in (128, 256, 512, 1024)))


@functools.cache
def score_tiles(device: Device, head_dim: int, weighted_heads: int, wgmma: bool) -> tuple[ScoreTile, ...]:
    """Return the tiles that fit, in rising order of their rows."""
    tiles = []
    for groups, slots, keys in _SHAPES[wgmma, weighted_heads > 0]:
        lanes, rows = 1, slots
        if weighted_heads:
            # Sharing costs shuffles and narrower stores, so it must gain a third. On an H100, 12 heads on
            # four lanes took 1.5 times as long as 16 heads on one.
            held = {n: slots // 4 // ceil_div(weighted_heads, n) * 4 // n for n in (1, 2, 4)}
            lanes = next(n for n in held if 4 * held[n] >= 3 * max(held.values()))
            lane_heads = ceil_div(weighted_heads, lanes)
            lane_lists = slots // 4 // lane_heads
            rows, slots = lane_lists * 4 // lanes, round_up(4 * lane_lists * lane_heads, 16)
        least_stages = 3 if wgmma and groups > 1 else 2
        fitting = [
            tile
            for stages in range(_MOST_STAGES, least_stages - 1, -1)
            for tile in [ScoreTile(wgmma, groups, slots, keys, stages, lanes, groups * rows)]
            if rows and tile.shared_bytes(head_dim) <= device.shared_memory
        ]
        if fitting:
            tiles.append(max(fitting, key=lambda tile: _resident_blocks(device, tile, head_dim)))
    return tuple(tiles)


def _resident_blocks(device: Device, tile: ScoreTile, head_dim: int) -> int:
    return min(
        blocks_by_memory(device, tile.shared_bytes(head_dim)), max(blocks_by_registers(4 * tile.groups), 1)
    )


def score_splits(device: Device, tile: ScoreTile, head_dim: int, blocks: int, keys: int, uneven: bool) -> int:
    """Return the number of splits of the keys with which the last wave of blocks ends soonest.

    Where blocks are `uneven`, the last to end is expected to run on for half a wave.
    """
    resident, tiles = (
        device.multiprocessors * _resident_blocks(device, tile, head_dim),
        ceil_div(keys, tile.keys),
    )
    options = {max(n, 1) for waves in range(1, _MOST_WAVES + 1) for n in (waves, waves * resident // blocks)}
    return min(
        sorted(options),
        key=lambda n: (ceil_div(blocks * n, resident) + uneven / 2) * (ceil_div(tiles, n) + _START_TILES),
    )


def top_tile(device: Device, rows: int, runs: int) -> TopTile:
    """Few rows get the most threads. With many, a tile of half the longest row was quickest on an H100."""
    shortest, *usual, longest = TOP_TILES
    if runs <= shortest.runs:
        return shortest
    if rows <= device.multiprocessors:
        return longest
    return next((tile for tile in usual if 2 * tile.runs >= runs), usual[-1])


def top_splits(device: Device, tile: TopTile, rows: int, runs: int, count: int) -> int:
    """Where few rows are longer than a tile, balance each split's runs against the finalists of all."""
    if runs <= tile.runs:
        return 1
    splits = min(math.isqrt(runs // count), ceil_div(4 * runs, tile.runs), device.multiprocessors // rows)
    return max(min(splits, runs // (8 * count)), 1)  # Finalists add at most a quarter to the workspace.
