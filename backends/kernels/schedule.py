"""Which tiles a kernel's blocks take, and in what order."""

import math
from typing import NamedTuple

from torch import Tensor

from .._core import Call, Tensors
from . import abi
from .mask_map import MASKS
from .params import ceil_div

# What the streams of one section of the schedule may read: well under the L2 cache of a large GPU.
_SECTION_BYTES = 12 * 2**20
# Under a diagonal, a stream's tiles range from short to long. A persistent kernel's last section needs this
# many items for each multiprocessor, or its longest start late, and run on while the rest of the GPU is idle.
# Other kernels keep their narrow sections: a wider one slowed sm80/backward.cu at head dim 512.
_LAST_WAVES = 1.5
_DIAGONAL = MASKS | {"causal"}


class Schedule(NamedTuple):
    """A block for each tile of each stream."""

    tiles: int
    blocks: int
    packed: bytes


def query_schedule(
    call: Call, t: Tensors, tile: int, tile_heads: int = 1, *, persistent: bool = False
) -> Schedule:
    """Schedule blocks that own queries and walk over keys. Heads that share keys stay in one section."""
    walked = call.kv_len * (call.head_dim + call.value_dim) * t.k.element_size()
    packs = ceil_div(call.heads // call.kv_heads, tile_heads)
    return _schedule(call, t.q, tile, call.kv_heads * packs, _SECTION_BYTES // walked, packs, persistent)


def key_schedule(call: Call, t: Tensors, tile: int, heads: int, *, persistent: bool = False) -> Schedule:
    """Schedule blocks that own keys and walk over q, d_out and the sums of dQ. dK has `heads` heads."""
    row_bytes = (call.head_dim + call.value_dim) * t.q.element_size() + call.head_dim * 4
    return _schedule(call, t.k, tile, heads, 2 * _SECTION_BYTES // (call.q_len * row_bytes), 1, persistent)


def section_width(streams: int, fitting: int, step: int, last: int) -> int:
    """Return the least width from `fitting` on, in steps, that leaves `last` streams for the last section."""
    widths = range(fitting, streams, step)
    return next((width for width in widths if (streams - 1) % width + 1 >= last), streams)


def _schedule(
    call: Call, tensor: Tensor, tile: int, heads: int, fitting: int, together: int, persistent: bool
) -> Schedule:
    """The data of `fitting` sets of streams fit in a section. Each set has `together` streams."""
    rows, _, length, _ = tensor.shape
    tiles = length // tile + call.batch + 2 if "packed" in call.features else ceil_div(length, tile)
    streams, last = rows * heads, 1
    if persistent and tiles > 1 and not _DIAGONAL.isdisjoint(call.features):
        last = math.ceil(_LAST_WAVES * call.device.multiprocessors / tiles)
    section = section_width(streams, max(fitting, 1) * together, together, last)
    packed = abi.Schedule(tiles=tiles, streams=streams, section=section, heads=heads)
    return Schedule(tiles, tiles * streams, packed)
