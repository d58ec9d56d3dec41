"""How Hopper's forward pass fills its tiles and the GPU when a call has few queries."""

from typing import NamedTuple

from attn_dispatch._arguments import Tensors
from attn_dispatch._call import Call

from ..runtime.params import ceil_div
from .hopper import GROUP_ROWS

_TILE_ROWS = 2 * GROUP_ROWS
_HEADS = (1, 2, 4, 8)  # A warp's 16 rows all belong to one head.
_WORTH_A_VARIANT = 0.8  # Of the tiles that one head to a tile would take.
# Saving and merging the parts takes about as long as a tile of queries does over so many keys.
_MERGE_KEYS = 512
_LEAST_PART_KEYS = 256


class Sharing(NamedTuple):
    heads: int  # In a tile.
    parts: int  # Of the keys.


ALONE = Sharing(1, 1)


def tiles_of_group(call: Call, heads: int) -> int:
    """Return how many tiles read each key, with this many heads in a tile."""
    return ceil_div(call.heads // call.kv_heads, heads) * ceil_div(call.q_len, _TILE_ROWS // heads)


def share_work(call: Call, t: Tensors) -> Sharing:
    if "packed" in call.features:
        return ALONE
    heads = min(_HEADS, key=lambda heads: tiles_of_group(call, heads))
    # A tile has one entry in the mask's map.
    masks_by_head = t.mask is not None and t.mask.shape[1] > 1 and t.mask.stride(1) != 0
    if masks_by_head or tiles_of_group(call, heads) > _WORTH_A_VARIANT * tiles_of_group(call, 1):
        heads = 1

    keys = call.kv_len
    if call.left is not None and call.right is not None:
        keys = min(keys, call.left + call.right + _TILE_ROWS)
    tiles = call.batch * call.kv_heads * tiles_of_group(call, heads)
    parts = max(min(call.device.multiprocessors // tiles, keys // _LEAST_PART_KEYS), 1)
    # The merge does not know dropout's scale.
    pays = keys - keys // parts > _MERGE_KEYS and not call.dropout_p
    return Sharing(heads, parts if pays else 1)
