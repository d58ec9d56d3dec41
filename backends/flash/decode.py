"""The forward pass for few queries."""

import math
from typing import NamedTuple

from .._core import Call, Tensors
from ..jit.compiler import Variant
from ..kernels.combine import merge_variant
from ..kernels.mask_map import MASKS
from ..kernels.params import ceil_div, round_up, variant_defines
from ..kernels.split import MAX_QUERIES, SplitForward, SplitKernel
from .sizes import WIDEST_HEAD, blocks_that_fit


class DecodeTile(NamedTuple):
    rows: int
    keys: int  # That a warp takes at a time.
    warps: int
    stages: int
    resident: int  # The most blocks on a multiprocessor.

    def shared_bytes(self, call: Call, element_bytes: int) -> int:
        depth, value_depth = (round_up(dim * element_bytes, 32) for dim in (call.head_dim, call.value_dim))
        scales = 8 if element_bytes == 1 else 0
        ring = self.stages * self.keys * (depth + value_depth + scales)
        result = self.rows * 4 * (value_depth // element_bytes + 10)
        return self.warps * max(ring, result)


_WARP_ROWS = _TILE_KEYS = 16
# A short chunk of a long sequence has too few tiles of queries to fill the GPU, so it splits keys too.
# This kernel computes at about a quarter of the others' rate, which bounds how many rows may come here.
_LONG_KEYS = 2048
_MOST_BLOCKS_OF_ROWS = 0.75  # For each multiprocessor.
# Memory is fastest when a block reads aligned runs of this size, for which it takes up to so many heads.
_RUN_BYTES, _MOST_HEADS = 256, 4
_LINE_BYTES = 128
# With these, many waves of blocks do better four at a time than two.
_SLOW_TO_START, _MANY_WAVES = MASKS | {"bias"}, 8
_BOUNDS = frozenset({"kv_starts", "q_offsets", "packed"})


def objection(call: Call, t: Tensors) -> str | None:
    if call.dropout_p or max(call.head_dim, call.value_dim) > WIDEST_HEAD:
        return f"has no dropout, and takes head dims up to {WIDEST_HEAD}"
    blocks_of_rows = call.batch * call.kv_heads * tiles_of_group(call)
    is_short_chunk = (
        call.kv_len >= max(_LONG_KEYS, 8 * call.q_len)
        and call.left is None
        and blocks_of_rows <= _MOST_BLOCKS_OF_ROWS * call.device.multiprocessors
    )
    if call.q_len > MAX_QUERIES and not is_short_chunk:
        return f"is for up to {MAX_QUERIES} queries, or a short chunk of a long sequence"
    return None


def tiles_of_group(call: Call) -> int:
    """Return how many tiles of the largest size read each key."""
    return ceil_div(call.q_len * call.heads // call.kv_heads, _most_rows(call))


def _most_rows(call: Call) -> int:
    return 2 * _WARP_ROWS if max(call.head_dim, call.value_dim) <= 128 else _WARP_ROWS


def decode_tile(call: Call, element_bytes: int, heads: int) -> DecodeTile:
    """Fill shared memory with loads in flight: about 128 KB on each multiprocessor reach memory's speed.

    The number of keys plays no part, so that a growing cache never stops to compile.
    """
    small_tiles = ceil_div(call.q_len * call.heads // call.kv_heads, _WARP_ROWS)
    waves = call.batch * call.kv_heads * small_tiles / call.device.multiprocessors
    # A few small tiles give more blocks, and so fewer parts to join, for the price of reading the keys again.
    rows = _WARP_ROWS if small_tiles == 1 or (small_tiles <= 3 and waves <= 1) else _most_rows(call)
    shapes = _block_shapes(call, element_bytes, heads, waves * _WARP_ROWS / rows / heads)
    tiles = [DecodeTile(rows, _TILE_KEYS, *shape) for shape in shapes]
    return next(tile for tile in tiles if blocks_that_fit(tile.shared_bytes(call, element_bytes), call))


def _block_shapes(call: Call, element_bytes: int, heads: int, waves: float) -> list[tuple[int, int, int]]:
    """Return a DecodeTile's warps, stages and resident blocks, in order of preference."""
    stages = 2 if (call.head_dim + call.value_dim) * element_bytes >= 512 else 3
    large, small = [(8, stages, 1), (8, 2, 1)], [(4, 3, 2), (4, 2, 2), (2, 2, 2)]
    if call.device.arch < 80:  # A copy through registers is over when it returns, so a ring gains nothing.
        large, small = [(8, 1, 1)], [(4, 1, 2), (2, 1, 2)]
    elif waves >= _MANY_WAVES and heads == 1 and stages == 2 and not _SLOW_TO_START.isdisjoint(call.features):
        small = [(2, 2, 4)]
    # Where blocks follow each other, several at a time hide each other's start and end.
    return small if waves >= 2 else large + small


def block_heads(call: Call, t: Tensors) -> int:
    """Return how many neighbouring key heads it takes to make whole runs."""
    if not call.head_dim == t.k.stride(1) < t.k.stride(2):
        return 1
    row_bytes = call.head_dim * t.k.element_size()
    # Whole lines are nearly as good, and more heads in a block mean more parts of each sequence to join.
    if row_bytes % _LINE_BYTES == 0 and call.batch * call.kv_heads < call.device.multiprocessors:
        return 1
    wanted = _RUN_BYTES // math.gcd(row_bytes, _RUN_BYTES)
    return math.gcd(wanted, call.kv_heads, _MOST_HEADS)


def decode_pass(call: Call, t: Tensors) -> SplitForward:
    heads = block_heads(call, t)
    tile = decode_tile(call, t.k.element_size(), heads)
    shared_bytes = tile.shared_bytes(call, t.k.element_size())
    resident = min(tile.resident, blocks_that_fit(shared_bytes, call))
    heads = min(heads, tile.warps)
    defines = variant_defines(call, t)
    own = (
        ("BLOCK_ROWS", tile.rows),
        ("MAY_HAVE_BOUNDS", not _BOUNDS.isdisjoint(call.features)),
        ("BLOCK_HEADS", heads),
        ("TILE_KEYS", tile.keys),
        ("STAGES", tile.stages),
        ("BLOCKS_PER_SM", resident),
    )
    variant = Variant("decode/split_kv.cu", 32 * tile.warps, shared_bytes, defines + own, starts_early=True)
    min_keys = tile.warps * tile.keys // heads
    kernel = SplitKernel(
        variant, merge_variant(call, defines), tile.rows, heads, resident, tile.keys, min_keys
    )
    return SplitForward(call, t, kernel)
