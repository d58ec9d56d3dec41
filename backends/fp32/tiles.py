"""Tile shapes. Each fits in 48 KB of shared memory, so one table serves every architecture."""

from typing import NamedTuple

from ..jit.compiler import Defines, Variant
from ..kernels.occupancy import FLOAT_BYTES
from ..kernels.params import round_up

# csrc/fp32/register_tile.cuh has columns in groups of this many.
COLUMN_MULTIPLE = 32
_SLAB_DEPTH = 16
_SKEW = 2  # Floats that a transposed slab adds, on average, to each row.


class Tile(NamedTuple):
    """A block owns some rows, a share for each warp, and walks over the other side's rows."""

    owned: int
    walked: int
    warps: int
    blocks_per_sm: int = 2  # It caps the registers.

    def variant(self, source: str, defines: Defines, *widths: int) -> Variant:
        """Describe a kernel with this tile, whose weighted sums have these widths."""
        dots = 2 * (self.owned * _SLAB_DEPTH + _SLAB_DEPTH * (self.walked + _SKEW))
        floats = max([dots, *(self.owned * self.walked + 2 * _row_slab(width) for width in widths)])
        defines = (*defines, ("BLOCKS_PER_SM", self.blocks_per_sm))
        return Variant(f"fp32/{source}.cu", 32 * self.warps, FLOAT_BYTES * floats, defines)


def _row_slab(width: int) -> int:
    columns = round_up(width, COLUMN_MULTIPLE)
    return columns * (16 if columns <= 128 else 8 if columns <= 256 else 4)


# By the widest head dim served. A lane has 4 x 8 scores where its sums, at most 128 registers, leave room.
# With 8 x 8 the forward pass is 6% faster on an H100, but spills registers on Volta and Turing.
FORWARD = {256: Tile(64, 64, 4), 512: Tile(64, 64, 8, blocks_per_sm=1)}
BACKWARD = {
    64: Tile(64, 64, 4),
    128: Tile(64, 32, 4),
    256: Tile(64, 32, 8, blocks_per_sm=1),
    512: Tile(32, 32, 8, blocks_per_sm=1),
}


def query_panel(tile: Tile, head_dim: int) -> int:
    """Return how many columns of dQ csrc/fp32/backward.cu sums at a time."""
    across = tile.warps * 16 // tile.walked
    return across * (32 if head_dim <= 32 * across else 64)
