"""The backward pass on mma.sync (csrc/sm80/backward.cu)."""

from collections.abc import Iterator

from torch import Tensor

from ..._core import Call, KernelConfig, Tensors
from ...jit.compiler import Variant
from ...kernels.family import Kernels, Shapes
from ...kernels.gradients import EVEN_WAVES, group_splits
from ...kernels.params import tile_defines
from ...kernels.schedule import key_schedule
from ..backward import KeyTileBackward
from ..head_dims import WIDEST_VALUE, up_to
from .tiles import backward_tiles, blocks_per_sm


class Sm80Backward(KeyTileBackward):
    name = "sm80/backward"

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        too_large = f"has too little shared memory on {call.device} to train these head dims"
        return up_to(call, WIDEST_VALUE) or (None if backward_tiles(call) else too_large)

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        for tile in backward_tiles(call):
            for split in group_splits(call, tile.keys, EVEN_WAVES * blocks_per_sm(tile, call)):
                yield KernelConfig(cls.name, tile, split)

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        tile, ordered = config.tile, "deterministic" in call.features
        by_key = key_schedule(call, tile.keys, config.split.group_splits)
        defines = (
            *self.lay_out(call, t, tile.queries, tile.keys, tile.depth_multiple, by_key, ordered),
            *tile_defines(tile),
            ("BLOCKS_PER_SM", blocks_per_sm(tile, call)),
        )
        self._blocks = by_key.blocks
        self.variants["backward"] = Variant(
            "sm80/backward.cu", 32 * tile.warps, tile.shared_bytes(call), defines
        )

    def launch(self, loaded: Kernels, t: Tensors, shapes: Shapes, d_out: Tensor, arguments: bytes) -> None:
        loaded["backward"].launch(self._blocks, arguments)
