"""Tile shapes for the TF32 kernels, chosen by timings on an H100."""

from typing import NamedTuple

from ..._core import Call
from ...kernels.combine import FLOAT_BYTES
from ...kernels.params import ceil_div, round_up
from ...kernels.split import keys_in_reach

_PADDING = 4  # Floats after each row of a tile.
_ROW_TERMS, _SOFTMAX_TERMS = 3, 2
_RESERVED_BYTES = 1024  # Of shared memory, that CUDA takes for each block.
# Fewer keys than this don't repay the merge.
_FEWEST_PART_KEYS = 256


class ForwardTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    key_warps: int  # That have the same queries, and divide the keys.
    resident: int = 1  # Blocks whose registers must fit in one multiprocessor.

    def shared_bytes(self, call: Call) -> int:
        key, value = call.head_dim + _PADDING, call.value_dim + _PADDING
        results = self.queries * self.key_warps * (value + _SOFTMAX_TERMS)
        return FLOAT_BYTES * max(self.queries * key + self.keys * (key + value), results)


class BackwardTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    sharers: int  # Warps that have the same keys.
    resident: int = 1

    def shared_bytes(self, call: Call) -> int:
        rows = (self.queries + self.keys) * (call.head_dim + call.value_dim + 2 * _PADDING)
        weights = min(self.sharers, 2) * self.keys * (self.queries + _PADDING)
        return FLOAT_BYTES * (rows + self.queries * _ROW_TERMS + weights)


def forward_tile(call: Call) -> ForwardTile:
    """The number of keys has no say, so a growing cache keeps its kernel."""
    width = max(call.head_dim, call.value_dim)
    tile = _forward_shape(call, width)
    # As many warps as have the registers for their rows of the output.
    warp_rows = tile.queries * tile.key_warps // tile.warps
    warps = 8 if warp_rows > 16 or width > 128 else 12 if width > 64 else 16
    return tile._replace(resident=min(warps // tile.warps, _blocks_that_fit(call, tile)))


def _forward_shape(call: Call, width: int) -> ForwardTile:
    def load(queries: int) -> float:
        return _load(call, call.q_len, queries)

    # Where the queries can't fill the GPU, warps divide the keys.
    if load(16) <= (3 if call.q_len <= 16 else 1):
        return ForwardTile(16, 64, 4, 4)
    if call.q_len <= 16:
        return ForwardTile(16, 16, 1, 1)
    if load(32) >= 4 and not _suits(call.q_len, 64):
        return ForwardTile(32, 16, 2, 1)
    # Tall tiles read and split each key for more queries.
    is_tall = load(128) >= 3 and _suits(call.q_len, 128)
    if width > 160 and is_tall and _blocks_that_fit(call, tall := ForwardTile(128, 32, 8, 1)):
        return tall
    if call.q_len <= 32 or load(64) < (4 if width > 160 else 1):
        return ForwardTile(32, 32, 4, 2)
    if 32 < width <= 64 and is_tall:
        return ForwardTile(128, 32, 4, 1)
    return ForwardTile(64, 64 if width <= 32 else 32 if width <= 160 else 16, 4, 1)


def key_parts(call: Call, tile: ForwardTile, blocks: int) -> int:
    """Return among how many blocks the keys of a tile of queries are divided."""
    if "packed" in call.features:
        return 1
    room = tile.resident * call.device.multiprocessors // blocks
    return max(min(room, keys_in_reach(call, tile.queries) // _FEWEST_PART_KEYS), 1)


def backward_tile(call: Call) -> BackwardTile:
    width = max(call.head_dim, call.value_dim)
    load = _load(call, call.kv_len, 64)
    if width > 160:  # Then only one block is resident, so it needs eight warps.
        tile = BackwardTile(32, 64, 8, 2) if load >= 0.5 and call.kv_len > 32 else BackwardTile(64, 32, 8, 4)
        if _blocks_that_fit(call, tile):
            return tile
    elif width <= 128 and load >= 1 and call.q_len > 32 and _suits(call.kv_len, 64):
        # Twice the keys make half the atomic adds to dQ.
        return BackwardTile(64 if width <= 64 else 32, 64, 4, 1, resident=3 if width <= 32 else 2)
    tile = BackwardTile(32, 32, 4, 2)
    resident = 4 if width <= 32 else 3 if width <= 64 else 2
    return tile._replace(resident=min(resident, _blocks_that_fit(call, tile)))


def _load(call: Call, length: int, tile: int) -> float:
    """Return the blocks for each multiprocessor, if each owns such a tile of one head."""
    return call.batch * call.heads * ceil_div(length, tile) / call.device.multiprocessors


def _suits(length: int, tile: int) -> bool:
    """Tell whether this tile pads a length by at most a seventh more than one of half the size does."""
    return 7 * round_up(length, tile) <= 8 * round_up(length, tile // 2)


def _blocks_that_fit(call: Call, tile: ForwardTile | BackwardTile) -> int:
    return (call.device.shared_memory + _RESERVED_BYTES) // (tile.shared_bytes(call) + _RESERVED_BYTES)
