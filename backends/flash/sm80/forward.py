"""The forward pass on mma.sync."""

from ..._core import Call, Tensors
from ...jit.compiler import Variant
from ...kernels import abi
from ...kernels.mask_map import map_masks
from ...kernels.params import PACKED_KEYS, variant_defines
from ...kernels.passes import ForwardPass, Kernels
from ...kernels.schedule import query_schedule
from ..eight_bit import Role, Rounding, role_defines
from .tiles import eight_bit_tile, forward_tile, resident_blocks


class Sm80Forward(ForwardPass):
    def __init__(self, call: Call, t: Tensors, role: Role = "exact") -> None:
        eight_bit, float8_values = role == "8bit", call.device.arch >= 89
        tile = eight_bit_tile(call, float8_values) if eight_bit else forward_tile(call)
        self.rounding = Rounding(call, t, tile.keys, float8_values, panels=False) if eight_bit else None
        self._schedule = query_schedule(call, t, tile.queries)
        self._mask_map = map_masks(call, t, tile.queries, tile.keys, reads=PACKED_KEYS)
        defines = (
            *variant_defines(call, t),
            *self._mask_map.defines,
            *role_defines(role, self.rounding),
            ("BLOCK_QUERIES", tile.queries),
            ("BLOCK_KEYS", tile.keys),
            ("BLOCKS_PER_SM", resident_blocks(tile, call)),
        )
        self.variants = self._mask_map.variants | {
            "forward": Variant("sm80/forward.cu", 32 * tile.warps, tile.shared_bytes(call), defines)
        }

    def run(
        self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes, eight_bit: bytes = b""
    ) -> None:
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        arguments = abi.ForwardArguments(params, outputs, tile_map, self._schedule.packed, eight_bit)
        loaded["forward"].launch(self._schedule.blocks, arguments)
