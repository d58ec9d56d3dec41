"""The kernel that sums the gradient of a bias, after either family's main backward kernel."""

from typing import NamedTuple

from ..._core import Call
from ...jit.compiler import Defines, Variant
from ...kernels.params import round_up
from ..sizes import ELEMENT_BYTES, ROW_TERM_BYTES, blocks_that_fit

_DEPTH_MULTIPLE = 16


class BiasTile(NamedTuple):
    keys: int
    stages: int
    resident: int  # At most. It caps the registers.

    def variant(self, call: Call, queries: int, shared: Defines) -> Variant:
        """Describe the kernel, which has a warp for every 16 queries."""
        stage = ELEMENT_BYTES * (queries + self.keys) * _width(call) + ROW_TERM_BYTES * queries
        own = {
            "BLOCK_KEYS": self.keys,
            "STAGES": self.stages,
            "BLOCKS_PER_SM": min(self.resident, blocks_that_fit(self.stages * stage, call)),
            "DEPTH_MULTIPLE": _DEPTH_MULTIPLE,
        }
        return Variant("sm80/backward_bias.cu", 2 * queries, self.stages * stage, (*shared, *own.items()))


# By the most that the head dims of keys and values add up to.
TILES = {128: BiasTile(64, 2, 3), 256: BiasTile(64, 1, 1), 1024: BiasTile(32, 1, 1)}


def bias_tile(call: Call) -> BiasTile:
    return TILES[min(widest for widest in TILES if _width(call) <= widest)]


def _width(call: Call) -> int:
    return round_up(call.head_dim, _DEPTH_MULTIPLE) + round_up(call.value_dim, _DEPTH_MULTIPLE)
