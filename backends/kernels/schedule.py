"""Which tiles a kernel's blocks take, and in what order."""

import math
from typing import NamedTuple

from torch import Tensor

from .._core import Call, Tensors
from . import abi
from .params import ceil_div

MIB = 2**20
# Causal blocks differ in length, so it takes a few waves of them to keep a GPU evenly busy.
EVEN_WAVES = 3


class Sections(NamedTuple):
    """Blocks take the streams section by section, so that what they read together stays in the L2 cache."""

    room: int  # The bytes that a section's streams may read.
    # The least blocks for each multiprocessor in any section, and in the last. They go before the room.
    waves: float = 0
    last_waves: float = 0


# Well under the L2 cache of a large GPU.
QUERY_SECTIONS, KEY_SECTIONS = Sections(12 * MIB), Sections(24 * MIB)


class Schedule(NamedTuple):
    """A block for each tile of each stream."""

    heads: int  # Streams in a batch row.
    tiles: int
    blocks: int
    packed: bytes


def query_schedule(
    call: Call, t: Tensors, tile: int, tile_heads: int = 1, sections: Sections = QUERY_SECTIONS
) -> Schedule:
    """Schedule blocks that own queries and walk over keys. Heads that share keys stay in one section."""
    walked = call.kv_len * (call.head_dim + call.value_dim) * t.k.element_size()
    packs = ceil_div(call.heads // call.kv_heads, tile_heads)
    fitting = max(sections.room // walked, 1) * packs
    return _schedule(call, t.q, tile, call.kv_heads * packs, fitting, sections)


def key_schedule(
    call: Call, t: Tensors, tile: int, heads: int, sections: Sections = KEY_SECTIONS
) -> Schedule:
    """Schedule blocks that own keys and walk over q, d_out and the sums of dQ. dK has `heads` heads."""
    walked = call.q_len * ((call.head_dim + call.value_dim) * t.q.element_size() + call.head_dim * 4)
    return _schedule(call, t.k, tile, heads, max(sections.room // walked, 1), sections)


def split_groups(call: Call, t: Tensors, tile: int, waves: float) -> int:
    """Return the fewest heads of dK that give so many waves of blocks, each head for a part of a group."""
    group, wanted = call.heads // call.kv_heads, waves * call.device.multiprocessors
    blocks = t.k.shape[0] * call.kv_heads * count_tiles(call, t.k, tile)
    return call.kv_heads * next(
        (n for n in range(1, group) if group % n == 0 and blocks * n >= wanted), group
    )


def spread_keys(call: Call, t: Tensors, tile: int, resident: int) -> Schedule:
    """Schedule a backward kernel of which `resident` blocks fit on a multiprocessor."""
    return key_schedule(call, t, tile, split_groups(call, t, tile, EVEN_WAVES * resident))


def count_tiles(call: Call, tensor: Tensor, tile: int) -> int:
    """Return the tiles in each stream of q or k."""
    length = tensor.shape[2]
    return length // tile + call.batch + 2 if "packed" in call.features else ceil_div(length, tile)


def cut_sections(streams: int, fitting: int, least_last: int) -> tuple[int, int]:
    """Return the streams in a section, and the number of the last, which has at least `least_last`."""
    width = min(fitting, streams)
    return width, max(streams - least_last, 0) // width


def _schedule(
    call: Call, tensor: Tensor, tile: int, heads: int, fitting: int, sections: Sections
) -> Schedule:
    """The data of `fitting` streams fit in a section."""
    tiles, streams = count_tiles(call, tensor, tile), tensor.shape[0] * heads

    def streams_in(waves: float) -> int:
        return math.ceil(waves * call.device.multiprocessors / tiles) if waves and tiles > 1 else 1

    section, last = cut_sections(
        streams, max(fitting, streams_in(sections.waves)), streams_in(sections.last_waves)
    )
    packed = abi.Schedule(tiles=tiles, batch_heads=streams, section=section, last_section=last, heads=heads)
    return Schedule(heads, tiles, tiles * streams, packed)
