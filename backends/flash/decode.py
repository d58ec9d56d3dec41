"""Split-KV decoding (csrc/decode/split_kv.cu), in which a GQA group's queries share one read of the keys."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .._core import Call, KernelConfig, Tensors
from ..jit.compiler import Variant
from ..kernels.family import BOUNDS, CACHES, GENERAL, MASKS
from ..kernels.occupancy import FLOAT_BYTES, blocks_by_memory
from ..kernels.params import ceil_div, round_up, tile_defines, variant_defines
from ..kernels.split_kv import Geometry, Partials, SplitForward, combine_variant, splits
from .head_dims import WIDEST_HEAD, up_to, widest

_WARP_ROWS = _TILE_KEYS = 16
# Memory is fastest when a block reads aligned runs of this size, for which it takes up to four key heads.
_RUN_BYTES, _MOST_HEADS = 256, 4
_LINE_BYTES = 128
# With a mask or a bias a block is slow to start, so from eight waves on, four small blocks to an SM beat two.
_SLOW_TO_START, _MANY_WAVES = MASKS | {"bias"}, 8


class DecodeTile(NamedTuple):
    rows: int
    heads: int  # Key heads in a block.
    warps: int
    stages: int
    blocks_per_sm: int

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            self.rows, self.heads, self.blocks_per_sm, _TILE_KEYS, self.warps * _TILE_KEYS // self.heads
        )


def tiles_of_group(call: Call) -> int:
    """Return how many tiles of the largest size read each key."""
    return ceil_div(call.q_len * call.group, _most_rows(call))


def _most_rows(call: Call) -> int:
    return 2 * _WARP_ROWS if widest(call) <= 128 else _WARP_ROWS


def _shared_bytes(call: Call, t: Tensors, rows: int, warps: int, stages: int) -> int:
    size = t.k.element_size()
    key, value = round_up(call.head_dim * size, 32), round_up(call.value_dim * size, 32)
    ring = stages * _TILE_KEYS * (key + value + (2 * FLOAT_BYTES if size == 1 else 0))
    return warps * max(ring, rows * FLOAT_BYTES * (value // size + 10))


def _block_shapes(call: Call, t: Tensors, heads: int, waves: float) -> list[tuple[int, int, int]]:
    """List a tile's warps, stages and most blocks on an SM, in the order of preference.

    They fill shared memory with loads in flight: about 128 KB on each SM reach the speed of memory.
    """
    if call.device.arch < 80:  # A copy through registers is over when it returns, so a ring gains nothing.
        large, small = [(8, 1, 1)], [(4, 1, 2), (2, 1, 2)]
    else:
        stages = 2 if (call.head_dim + call.value_dim) * t.k.element_size() >= 512 else 3
        large, small = [(8, stages, 1), (8, 2, 1)], [(4, 3, 2), (4, 2, 2), (2, 2, 2)]
        many = (
            waves >= _MANY_WAVES
            and heads == 1
            and stages == 2
            and not _SLOW_TO_START.isdisjoint(call.features)
        )
        small.insert(0 if many else len(small), (2, 2, 4))
    # Where blocks follow each other, several at a time hide each other's start and end.
    return small + large if waves >= 2 else large + small


def _block_heads(call: Call, t: Tensors) -> tuple[int, ...]:
    """List how many neighbouring key heads a block can take, the better first. Several make whole runs."""
    row_bytes = call.head_dim * t.k.element_size()
    heads = math.gcd(_RUN_BYTES // math.gcd(row_bytes, _RUN_BYTES), call.kv_heads, _MOST_HEADS)
    if heads == 1:
        return (1,)
    # Whole cache lines are nearly as good, and more heads in a block mean more splits to combine.
    few = row_bytes % _LINE_BYTES == 0 and call.batch * call.kv_heads < call.device.multiprocessors
    return (heads, 1) if call.head_dim == t.k.stride(1) < t.k.stride(2) and not few else (1, heads)


def _tiles(call: Call, t: Tensors) -> Iterator[DecodeTile]:
    """The number of keys plays no part, so that a growing cache never stops to compile."""
    small_tiles = ceil_div(call.q_len * call.group, _WARP_ROWS)
    waves = call.batch * call.kv_heads * small_tiles / call.device.multiprocessors
    # A few small tiles give more blocks, and so fewer splits, for the price of reading the keys again.
    best = _WARP_ROWS if small_tiles == 1 or (small_tiles <= 3 and waves <= 1) else _most_rows(call)
    for rows, heads in itertools.product(
        dict.fromkeys([best, _WARP_ROWS, _most_rows(call)]), _block_heads(call, t)
    ):
        for warps, stages, most in dict.fromkeys(
            _block_shapes(call, t, heads, waves * _WARP_ROWS / rows / heads)
        ):
            if fitting := blocks_by_memory(call.device, _shared_bytes(call, t, rows, warps, stages)):
                yield DecodeTile(rows, min(heads, warps), warps, stages, min(most, fitting))


class Decode(SplitForward):
    name = "decode/split_kv"
    features = GENERAL - {"dropout"} | CACHES

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        return up_to(call, WIDEST_HEAD)

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        return (
            KernelConfig(cls.name, tile, split)
            for tile in _tiles(call, t)
            for split in splits(call, tile.geometry)
        )

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        _, tile, split = config
        shared = variant_defines(call, t)
        bounded = bool(call.features & BOUNDS - {"kv_lens"})
        own = (*tile_defines(tile), ("MAY_HAVE_BOUNDS", bounded), ("TILE_KEYS", _TILE_KEYS))
        size = _shared_bytes(call, t, tile.rows, tile.warps, tile.stages)
        main = Variant("decode/split_kv.cu", 32 * tile.warps, size, shared + own, starts_early=True)
        self.variants = {"split": main, "combine": combine_variant(split, shared)}
        self.partials = Partials(call, split, tile.geometry)
