"""Which tiles a kernel's blocks take, and in what order."""

import math
from typing import NamedTuple

from torch import Tensor

from .._core import Call, Tensors
from . import abi
from .mask_map import MASKS, hides_only_keys
from .params import ceil_div

_MIB = 2**20
# What the streams of one section of the schedule may read: well under the L2 cache of a large GPU.
_QUERY_SECTION_BYTES, _KEY_SECTION_BYTES = 12 * _MIB, 24 * _MIB
# Hopper's backward pass is fast enough to wait for the sums of dQ, so it gains from narrower sections. Under
# a diagonal, very narrow ones leave long items for the end.
_PERSISTENT_EVEN_BYTES, _PERSISTENT_DIAGONAL_BYTES = 3 * _MIB, 12 * _MIB
# Under a diagonal, a stream's tiles range from short to long. A persistent kernel's last section needs this
# many items for each multiprocessor, or its longest start late, and run on while the rest of the GPU is idle.
# Items that walk several heads get fewer, since they drift apart, and then hold more of the cache.
# Other kernels keep their narrow sections: a wider one slowed sm80/backward.cu at head dim 512.
_LAST_WAVES, _LAST_WAVES_OF_GROUPS = 2, 1.5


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
    fitting = max(_QUERY_SECTION_BYTES // walked, 1) * packs
    waves = _LAST_WAVES if persistent and _has_diagonal(call, t) else 0
    return _schedule(call, t.q, tile, call.kv_heads * packs, fitting, waves)


def key_schedule(call: Call, t: Tensors, tile: int, heads: int, *, persistent: bool = False) -> Schedule:
    """Schedule blocks that own keys and walk over q, d_out and the sums of dQ. dK has `heads` heads."""
    walked = call.q_len * ((call.head_dim + call.value_dim) * t.q.element_size() + call.head_dim * 4)
    diagonal, takes_turns = persistent and _has_diagonal(call, t), "deterministic" in call.features
    room = _KEY_SECTION_BYTES
    # Blocks that take turns wait for the others of their stream, so few of those should run at once.
    if persistent and not takes_turns:
        room = _PERSISTENT_DIAGONAL_BYTES if diagonal else _PERSISTENT_EVEN_BYTES
    waves = 0 if not diagonal else _LAST_WAVES if heads == call.heads else _LAST_WAVES_OF_GROUPS
    return _schedule(call, t.k, tile, heads, max(room // walked, 1), waves, widens_all=takes_turns)


def cut_sections(streams: int, fitting: int, least_last: int) -> tuple[int, int]:
    """Return the streams in a section, and the number of the last, which has at least `least_last`."""
    width = min(fitting, streams)
    return width, max(streams - least_last, 0) // width


def _has_diagonal(call: Call, t: Tensors) -> bool:
    """Any mask may have one, unless it is the same for every query."""
    return "causal" in call.features or not (MASKS.isdisjoint(call.features) or hides_only_keys(call, t))


def _schedule(
    call: Call,
    tensor: Tensor,
    tile: int,
    heads: int,
    fitting: int,
    last_waves: float,
    widens_all: bool = False,
) -> Schedule:
    """The data of `fitting` streams fit in a section. With `widens_all`, each gets `last_waves`."""
    rows, _, length, _ = tensor.shape
    tiles = length // tile + call.batch + 2 if "packed" in call.features else ceil_div(length, tile)
    streams = rows * heads
    least_last = math.ceil(last_waves * call.device.multiprocessors / tiles) if tiles > 1 else 0
    section, last = cut_sections(
        streams, max(fitting, least_last) if widens_all else fitting, max(least_last, 1)
    )
    packed = abi.Schedule(tiles=tiles, streams=streams, section=section, last_section=last, heads=heads)
    return Schedule(tiles, tiles * streams, packed)
