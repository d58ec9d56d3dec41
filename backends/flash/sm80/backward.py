"""The main kernel of the backward pass on mma.sync."""

from torch import Tensor

from ..._core import Call, Tensors
from ...jit.compiler import Defines, Variant
from ...kernels.passes import Kernels
from ...kernels.schedule import spread_keys
from .tiles import backward_tile, resident_blocks


class Sm80KeyPass:
    def __init__(self, call: Call, t: Tensors) -> None:
        self._tile = tile = backward_tile(call)
        self._shared_bytes = tile.shared_bytes(call)
        self.depth_multiple = tile.depth_multiple
        self.queries, self.keys, self._resident = tile.queries, tile.keys, resident_blocks(tile, call)
        self.schedule = spread_keys(call, t, tile.keys, self._resident)
        self.takes_turns = "deterministic" in call.features

    def variants(self, shared: Defines) -> dict[str, Variant]:
        tile = self._tile
        own = {
            "BLOCK_KEYS": tile.keys,
            "STAGES": tile.stages,
            "HEAD_DIM_SPLITS": tile.sharers,
            "BLOCKS_PER_SM": self._resident,
        }
        defines = (*shared, *own.items())
        return {"backward": Variant("sm80/backward.cu", 32 * tile.warps, self._shared_bytes, defines)}

    def launch(self, loaded: Kernels, t: Tensors, d_out: Tensor, arguments: bytes) -> None:
        loaded["backward"].launch(self.schedule.blocks, arguments)
