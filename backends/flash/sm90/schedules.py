"""The order in which Hopper's persistent kernels take their items."""

from ..._core import Call, Tensors
from ...kernels.mask_map import MASKS, hides_only_keys
from ...kernels.schedule import (
    EVEN_WAVES,
    KEY_SECTIONS,
    MIB,
    Schedule,
    Sections,
    key_schedule,
    query_schedule,
    split_groups,
)

# Under a diagonal, a stream's tiles range from short to long. The last section needs this many items for each
# multiprocessor, or its longest start late, and run on while the rest of the GPU is idle. Items that walk
# several heads get fewer, since they drift apart, and then hold more of the cache.
_LAST_WAVES, _LAST_WAVES_OF_GROUPS = 2, 1.5
# Short items leave a short end, and the forward pass loses more where their last section outgrows the cache.
_SHORT_KEYS, _LAST_WAVES_IF_SHORT = 2048, 1
# The backward pass is fast enough to wait for the sums of dQ, so it gains from narrow sections. Under a
# diagonal, very narrow ones leave long items for the end.
_EVEN_ROOM, _DIAGONAL_ROOM = 3 * MIB, 12 * MIB
# Causal items drift apart over a group's heads, and miss the L2 cache. Those with few keys can't hide that.
_NARROW_KEYS, _NARROW_WAVES = 64, 6


def forward_schedule(call: Call, t: Tensors, tile: int, tile_heads: int) -> Schedule:
    """Take one key head at a time, whose keys then come from memory once."""
    waves = _LAST_WAVES_IF_SHORT if call.kv_len <= _SHORT_KEYS else _LAST_WAVES
    return query_schedule(call, t, tile, tile_heads, Sections(0, 0, waves if _has_diagonal(call, t) else 0))


def backward_schedule(call: Call, t: Tensors, tile: int) -> Schedule:
    narrow, diagonal = tile <= _NARROW_KEYS and "causal" in call.features, _has_diagonal(call, t)
    heads = split_groups(call, t, tile, _NARROW_WAVES if narrow else EVEN_WAVES)
    waves = 0 if not diagonal else _LAST_WAVES if heads == call.heads else _LAST_WAVES_OF_GROUPS
    if "deterministic" in call.features:
        # Blocks that take turns wait for the others of their stream, so few of those should run at once.
        return key_schedule(call, t, tile, heads, Sections(KEY_SECTIONS.room, waves, waves))
    return key_schedule(call, t, tile, heads, Sections(_DIAGONAL_ROOM if diagonal else _EVEN_ROOM, 0, waves))


def _has_diagonal(call: Call, t: Tensors) -> bool:
    """Any mask may have one, unless it is the same for every query."""
    return "causal" in call.features or not (MASKS.isdisjoint(call.features) or hides_only_keys(call, t))
