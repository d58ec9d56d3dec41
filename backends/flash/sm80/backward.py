"""The main kernel of the backward pass on mma.sync."""

from torch import Tensor

from ..._core import Call, Tensors
from ...jit.compiler import Defines, Variant
from ...jit.driver import Kernel
from .tiles import backward_tile, resident_blocks


class Sm80KeyPass:
    persistent = False

    def __init__(self, call: Call) -> None:
        self._tile = tile = backward_tile(call)
        self._shared_bytes = tile.shared_bytes(call)
        self.depth_multiple = tile.depth_multiple
        self.queries, self.keys, self.resident = tile.queries, tile.keys, resident_blocks(tile, call)

    def variant(self, shared: Defines) -> Variant:
        tile = self._tile
        own = {
            "BLOCK_KEYS": tile.keys,
            "STAGES": tile.stages,
            "KEY_SHARERS": tile.sharers,
            "RESIDENT_BLOCKS": self.resident,
        }
        return Variant("sm80/backward.cu", 32 * tile.warps, self._shared_bytes, (*shared, *own.items()))

    def launch(self, kernel: Kernel, items: int, t: Tensors, d_out: Tensor, arguments: bytes) -> None:
        kernel.launch(items, arguments)
