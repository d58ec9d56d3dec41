"""The forward pass on mma.sync."""

from ..._core import Call, Tensors
from ...jit.compiler import Variant
from ...kernels import abi
from ...kernels.mask_map import map_masks
from ...kernels.params import PACKED_KEYS, variant_defines
from ...kernels.passes import ForwardPass, Kernels
from ...kernels.schedule import query_schedule
from ..eight_bit import Rounding
from .tiles import eight_bit_tile, forward_tile, resident_blocks


class Sm80Forward(ForwardPass):
    def __init__(self, call: Call, t: Tensors, eight_bit: bool = False) -> None:
        float8_values = call.device.arch >= 89
        tile = eight_bit_tile(call, float8_values) if eight_bit else forward_tile(call)
        self._rounding = Rounding(call, t, tile.keys, float8_values, panels=False) if eight_bit else None
        self._schedule = query_schedule(call, t, tile.queries)
        self._mask_map = map_masks(call, t, tile.queries, tile.keys, reads=PACKED_KEYS)
        defines = (
            *variant_defines(call, t),
            *self._mask_map.defines,
            *(self._rounding.defines if self._rounding else ()),
            ("BLOCK_QUERIES", tile.queries),
            ("BLOCK_KEYS", tile.keys),
            ("RESIDENT_BLOCKS", resident_blocks(tile, call)),
        )
        self.variants = self._mask_map.variants | {
            "forward": Variant("sm80/forward.cu", 32 * tile.warps, tile.shared_bytes(call), defines)
        }
        self.variants |= self._rounding.variants if self._rounding else {}

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        _images, eight_bit = self._rounding.run(loaded, params) if self._rounding else (None, b"")
        arguments = abi.ForwardArguments(params, outputs, tile_map, self._schedule.packed, eight_bit)
        loaded["forward"].launch(self._schedule.blocks, arguments)
