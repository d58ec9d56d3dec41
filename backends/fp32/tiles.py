"""Tile shapes. Each fits in 48 KB of shared memory, so one table serves every architecture."""

from collections.abc import Mapping
from typing import NamedTuple

from attn_dispatch._call import Call

from ..runtime.kernels import Defines, Variant
from ..runtime.params import ceil_div, round_up

# csrc/fp32/register_tile.cuh has columns in groups of this many.
COLUMN_MULTIPLE = 32
_FLOAT_BYTES = 4
_SLAB_DEPTH = 16


class Tile(NamedTuple):
    """A block owns some rows, a share for each warp, and walks over the other side's rows."""

    owned: int
    walked: int
    warps: int
    resident: int = 1  # Blocks whose registers must fit in one multiprocessor.

    def variant(self, source: str, defines: Defines, *widths: int) -> Variant:
        """Describe a kernel with this tile, whose weighted sums have these widths."""
        dots = 2 * (self.owned * _SLAB_DEPTH + _right_slab(_SLAB_DEPTH, self.walked))
        floats = max([dots, *(self.owned * self.walked + 2 * _row_slab(width) for width in widths)])
        defines = (*defines, ("RESIDENT_BLOCKS", self.resident))
        return Variant(f"fp32/{source}.cu", 32 * self.warps, _FLOAT_BYTES * floats, defines)


def _right_slab(depth: int, columns: int) -> int:
    return depth * (columns + 2)


def _row_slab(width: int) -> int:
    columns = round_up(width, COLUMN_MULTIPLE)
    return _right_slab(16 if columns <= 128 else 8 if columns <= 256 else 4, columns)


# By the widest head dim served. A lane's sums take at most 128 registers.
FORWARD = {64: Tile(128, 64, 4, 2), 128: Tile(64, 64, 4, 2), 256: Tile(64, 64, 4), 512: Tile(64, 64, 8)}
# For calls with too few tiles to fill the GPU, and for options whose registers the large tile can't spare.
SMALL_FORWARD = {128: Tile(64, 64, 4, 2), 512: Tile(32, 64, 4)}
BACKWARD = {64: Tile(64, 64, 4, 2), 128: Tile(64, 32, 4), 256: Tile(64, 32, 8), 512: Tile(32, 32, 8)}
_REGISTER_HUNGRY = frozenset({"bias", "mask", "dropout", "paged", "int8", "float8"})


def forward_tile(call: Call) -> Tile:
    large = _for_width(FORWARD, call.value_dim)
    blocks = call.batch * call.heads * ceil_div(call.q_len, large.owned)
    few = blocks < call.device.multiprocessors * large.resident or call.q_len <= large.owned // 2
    return _for_width(SMALL_FORWARD, call.value_dim) if few or call.features & _REGISTER_HUNGRY else large


def backward_tile(call: Call) -> Tile:
    return _for_width(BACKWARD, max(call.head_dim, call.value_dim))


def query_panel(tile: Tile, head_dim: int) -> int:
    """Return how many columns of dQ csrc/fp32/backward.cu sums at a time."""
    across = tile.warps * 16 // tile.walked
    return across * (32 if head_dim <= 32 * across else 64)


def _for_width(table: Mapping[int, Tile], width: int) -> Tile:
    return table[min(widest for widest in table if width <= widest)]
