"""Tile shapes for the forward pass on Hopper."""

from typing import NamedTuple

from ..._core import Call
from ...kernels.mask_map import MASKS
from ...kernels.params import ceil_div, round_up
from ..eight_bit import image_bytes
from .launch import CONTROL_BYTES, GROUP_ROWS, row_bytes


class HopperTile(NamedTuple):
    groups: int  # Of consumers, with 64 queries each.
    keys: int
    stages: int = 2
    query_stages: int = 2
    stages_bias: bool = False
    int8_keys: bool = False
    float8_values: bool = False

    @property
    def queries(self) -> int:
        return self.groups * GROUP_ROWS

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        key_image, value_image = image_bytes(head_dim, self.keys, panels=True)
        keys = self.stages * (key_image if self.int8_keys else self.keys * row_bytes(head_dim))
        keys += self.stages * (value_image if self.float8_values else self.keys * row_bytes(value_dim))
        bias = self.stages_bias * self.stages * self.queries * row_bytes(self.keys)
        return self.query_stages * self.queries * row_bytes(head_dim) + keys + bias + CONTROL_BYTES


# By the widest values served, in order of preference; the first that fits is used.
TILES = {
    64: [HopperTile(2, 128, stages=3)],
    128: [HopperTile(2, 128), HopperTile(2, 128, query_stages=1)],
    256: [HopperTile(2, 80, query_stages=1)],
}
# For a staged bias, by the wider of the two head dims.
BIAS_TILES = {
    64: HopperTile(2, 128, stages=3, stages_bias=True),
    128: HopperTile(2, 128, query_stages=1, stages_bias=True),
}
# A float8 product needs shared memory for its totals, and the widest heads have none to spare.
EIGHT_BIT_TILES = {
    64: HopperTile(2, 128, stages=4, query_stages=1, int8_keys=True, float8_values=True),
    128: HopperTile(2, 128, stages=3, query_stages=1, int8_keys=True, float8_values=True),
    256: HopperTile(2, 64, stages=3, query_stages=1, int8_keys=True),
}
_SMALL = [HopperTile(2, keys, query_stages=1) for keys in (64, 48, 32)]

# Where the softmax takes longer than the products, a third group hides more. By the usual tile: the one with
# three groups, and how much faster it is for each score.
THREE_GROUPS = {
    TILES[64][0]: (HopperTile(3, 96, stages=4), 1.16),
    EIGHT_BIT_TILES[64]: (EIGHT_BIT_TILES[64]._replace(groups=3, stages=3), 1.15),
    EIGHT_BIT_TILES[128]: (EIGHT_BIT_TILES[128]._replace(groups=3, keys=96, stages=2), 1.05),
}
# Short rows get the width that fits them best. A step's other work takes as long as so many more keys.
_WIDTHS, _STEP_KEYS, _SHORT_KEYS = (128, 112, 96, 80), 64, 512
# Tiles are fitted to the lengths only in large calls that a diagonal does not cut, and whose options leave
# registers for a third group.
LEAST_FITTED_ITEMS = 128
_NOT_FITTED = MASKS | {
    "causal",
    "window",
    "bias",
    "score_mod",
    "dropout",
    "packed",
    "paged",
    "int8",
    "float8",
}


def hopper_tile(call: Call, value_dim: int, few_queries: bool, stages_bias: bool) -> HopperTile:
    widest = max(call.head_dim, value_dim)
    if stages_bias and not few_queries and widest <= max(BIAS_TILES):
        return BIAS_TILES[min(width for width in BIAS_TILES if widest <= width)]
    tiles = [*TILES[min(width for width in TILES if value_dim <= width)], *_SMALL]
    usual = next(
        tile for tile in tiles if tile.shared_bytes(call.head_dim, value_dim) <= call.device.shared_memory
    )
    if few_queries or widest > 128 or not _is_fitted(call, usual):
        return usual
    widths = _WIDTHS if call.kv_len <= _SHORT_KEYS else [usual.keys]
    two = usual._replace(keys=min(widths, key=lambda keys: ceil_div(call.kv_len, keys) * (keys + _STEP_KEYS)))
    return _or_three_groups(call, two, usual) if widest <= 64 else two


def eight_bit_tile(call: Call) -> HopperTile:
    usual = EIGHT_BIT_TILES[call.head_dim]
    has_choice = usual in THREE_GROUPS and not call.softcap and _is_fitted(call, usual)
    return _or_three_groups(call, usual, usual) if has_choice else usual


def _items(call: Call, tile: HopperTile) -> int:
    return call.batch * call.heads * ceil_div(call.q_len, tile.queries)


def _is_fitted(call: Call, usual: HopperTile) -> bool:
    return _NOT_FITTED.isdisjoint(call.features) and _items(call, usual) >= LEAST_FITTED_ITEMS


def _or_three_groups(call: Call, two: HopperTile, usual: HopperTile) -> HopperTile:
    def scores_of_busiest_block(tile: HopperTile) -> int:
        waves = ceil_div(_items(call, tile), call.device.multiprocessors)
        return waves * tile.queries * round_up(call.kv_len, tile.keys)

    three, gain = THREE_GROUPS[usual]
    many_tiles = call.q_len > two.queries and call.kv_len > two.keys
    pays = scores_of_busiest_block(three) < gain * scores_of_busiest_block(two)
    return three if many_tiles and pays else two
