"""What the TF32 kernels can serve, and their tiles, which were chosen by timings on an H100."""

from typing import NamedTuple

import torch

from ..._core import Call, Tensors
from ...kernels.occupancy import FLOAT_BYTES, ROW_TERM_BYTES, blocks_by_memory
from ...kernels.params import ceil_div, round_up

_PADDING = 4  # Floats after each row of a tile.
_SOFTMAX_TERMS = 2
_WIDEST_HEAD, _HEAD_MULTIPLE = 256, 8


def limits(call: Call, t: Tensors) -> str | None:
    """One answer holds for both passes, since backward must find the very scores that forward found."""
    if call.dtype != torch.float32 or call.device.arch < 80:
        return "is for float32 on sm_80 and later"
    if any(dim > _WIDEST_HEAD or dim % _HEAD_MULTIPLE for dim in (call.head_dim, call.value_dim)):
        return f"takes head dims that are multiples of {_HEAD_MULTIPLE}, up to {_WIDEST_HEAD}"
    if call.training and "deterministic" in call.features:
        return "sums gradients by atomic adds, in no fixed order"
    if t.bias is not None and "bias_grad" in call.features and t.bias.shape[2:] != (call.q_len, call.kv_len):
        return "trains no bias that is broadcast over queries or keys"
    return None if forward_tiles(call) and backward_tiles(call) else "has too little shared memory"


class ForwardTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    key_warps: int  # That have the same queries, and divide the keys.
    blocks_per_sm: int = 1  # It caps the registers.

    def shared_bytes(self, call: Call) -> int:
        key, value = call.head_dim + _PADDING, call.value_dim + _PADDING
        results = self.queries * self.key_warps * (value + _SOFTMAX_TERMS)
        return FLOAT_BYTES * max(self.queries * key + self.keys * (key + value), results)


class BackwardTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    head_dim_splits: int  # Warps that have the same keys.
    blocks_per_sm: int = 1

    def shared_bytes(self, call: Call) -> int:
        rows = (self.queries + self.keys) * (call.head_dim + call.value_dim + 2 * _PADDING)
        weights = min(self.head_dim_splits, 2) * self.keys * (self.queries + _PADDING)
        return FLOAT_BYTES * (rows + weights) + self.queries * ROW_TERM_BYTES


def forward_tiles(call: Call) -> list[ForwardTile]:
    """The number of keys has no say, so that a growing cache keeps its kernel."""
    width, length = max(call.head_dim, call.value_dim), call.q_len
    # Tall tiles read and split each key for more queries.
    is_tall = _waves(call, length, 128) >= 3 and _suits(length, 128)
    # Each tile, with whether it suits the call. Where queries can't fill the GPU, warps divide the keys.
    tiles = [
        (ForwardTile(16, 64, 4, 4), _waves(call, length, 16) <= (3 if length <= 16 else 1)),
        (ForwardTile(16, 16, 1, 1), length <= 16),
        (ForwardTile(32, 16, 2, 1), _waves(call, length, 32) >= 4 and not _suits(length, 64)),
        *[(ForwardTile(128, 32, 8, 1), is_tall)] * (width > 160),
        (ForwardTile(32, 32, 4, 2), length <= 32 or _waves(call, length, 64) < (4 if width > 160 else 1)),
        *[(ForwardTile(128, 32, 4, 1), is_tall)] * (32 < width <= 64),
        (ForwardTile(64, 64 if width <= 32 else 32 if width <= 160 else 16, 4, 1), True),
    ]
    ranked = []
    for tile, _ in sorted(tiles, key=lambda pair: not pair[1]):
        # As many warps are resident as have the registers for their rows of the output.
        warp_rows = tile.queries * tile.key_warps // tile.warps
        warps = 8 if warp_rows > 16 or width > 128 else 12 if width > 64 else 16
        if blocks := min(warps // tile.warps, blocks_by_memory(call.device, tile.shared_bytes(call))):
            ranked.append(tile._replace(blocks_per_sm=blocks))
    return ranked


def backward_tiles(call: Call) -> list[BackwardTile]:
    width, waves = max(call.head_dim, call.value_dim), _waves(call, call.kv_len, 64)
    tiles = [BackwardTile(32, 32, 4, 2, 4 if width <= 32 else 3 if width <= 64 else 2)]
    if width > 160:  # Then only one block is resident, so it needs eight warps.
        wide = [BackwardTile(32, 64, 8, 2), BackwardTile(64, 32, 8, 4)]
        first, second = wide if waves >= 0.5 and call.kv_len > 32 else reversed(wide)
        tiles = [first, *tiles, second]
    elif width <= 128:  # Twice the keys make half the atomic adds to dQ.
        pays = waves >= 1 and call.q_len > 32 and _suits(call.kv_len, 64)
        tiles.insert(not pays, BackwardTile(64 if width <= 64 else 32, 64, 4, 1, 3 if width <= 32 else 2))
    fitting = {tile: blocks_by_memory(call.device, tile.shared_bytes(call)) for tile in tiles}
    return [
        tile._replace(blocks_per_sm=min(tile.blocks_per_sm, most)) for tile, most in fitting.items() if most
    ]


def _waves(call: Call, length: int, tile: int) -> float:
    """Return the blocks for each SM, if each owns such a tile of one head."""
    return call.batch * call.heads * ceil_div(length, tile) / call.device.multiprocessors


def _suits(length: int, tile: int) -> bool:
    """Tell whether this tile pads a length by at most a seventh more than one of half the size does."""
    return 7 * round_up(length, tile) <= 8 * round_up(length, tile // 2)
