"""The forward pass on mma.sync (csrc/sm80/forward.cu)."""

from collections.abc import Iterator

from ..._core import Call, KernelConfig, Tensors
from ...jit.compiler import Defines, Variant
from ...kernels import abi
from ...kernels.family import CACHES, GENERAL, Forward, Kernels, Shapes
from ...kernels.mask_map import map_masks, mask_bits
from ...kernels.params import PACKED_KEYS, variant_defines
from ...kernels.schedule import query_schedule
from ..eight_bit import EightBitForward
from ..head_dims import WIDEST_HEAD, up_to
from .tiles import blocks_per_sm, eight_bit_tiles, forward_tiles


class Sm80Forward(Forward):
    name = "sm80/forward"
    features = GENERAL | CACHES

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        return up_to(call, WIDEST_HEAD)

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        for tile in forward_tiles(call):
            yield from (KernelConfig(cls.name, tile._replace(mask_bits=bits)) for bits in mask_bits(call, t))

    def __init__(self, call: Call, t: Tensors, config: KernelConfig, more: Defines = ()) -> None:
        tile = config.tile
        self._schedule = query_schedule(call, t, tile.queries)
        self._mask_map = map_masks(call, t, tile.queries, tile.keys, PACKED_KEYS if tile.mask_bits else None)
        defines = (
            *variant_defines(call, t),
            *self._mask_map.defines,
            *more,
            ("BLOCK_QUERIES", tile.queries),
            ("BLOCK_KEYS", tile.keys),
            ("BLOCKS_PER_SM", blocks_per_sm(tile, call)),
        )
        main = Variant("sm80/forward.cu", 32 * tile.warps, tile.shared_bytes(call), defines)
        self.variants = self._mask_map.variants | {"forward": main}

    def run(
        self,
        loaded: Kernels,
        tensors: Tensors,
        shapes: Shapes,
        params: bytes,
        outputs: bytes,
        eight_bit: bytes = b"",
    ) -> None:
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        arguments = abi.ForwardArguments(params, outputs, tile_map, self._schedule.packed, eight_bit)
        loaded["forward"].launch(self._schedule.blocks, arguments)


class Sm80EightBit(EightBitForward):
    name, kernel = Sm80Forward.name, Sm80Forward

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        return (KernelConfig(cls.name, tile) for tile in eight_bit_tiles(call))

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        # The fallback's tile follows from the config alone, so that the first-use check tries the same one.
        fallback = KernelConfig(self.name, forward_tiles(call, fills_gpu=True)[0])
        self.lay_out(call, t, config, fallback, config.tile.value_bytes == 1)
