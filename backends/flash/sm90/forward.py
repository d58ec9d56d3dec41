"""The forward pass on Hopper."""

import math

from ..._core import Call, Tensors
from ...jit.compiler import Variant
from ...jit.tensor_map import map_encoder
from ...kernels import abi
from ...kernels.combine import FLOAT_BYTES, lay_out_parts, merge_variant
from ...kernels.mask_map import map_masks
from ...kernels.params import PACKED_KEYS, address, ceil_div, round_up, variant_defines
from ...kernels.passes import ForwardPass, Kernels
from ..eight_bit import Role, Rounding, role_defines
from ..sizes import ELEMENT_BYTES
from .bias_stage import bias_encoder, can_stage
from .few_queries import ALONE, share_work
from .forward_tiles import HopperTile, eight_bit_tile, hopper_tile
from .launch import GROUP_THREADS, PersistentGrid
from .schedules import forward_schedule
from .scope import copies_rows

# A warpgroup's registers hold this many columns of the output. Wider values take a launch for each slice.
_WIDEST_SLICE = 256
_PRODUCER_REGISTERS = 40
_COPIER_REGISTERS = 56  # For a producer that copies rows itself.


def _box_keys(t: Tensors, tile: HopperTile) -> int:
    """Return how many keys one copy by the TMA brings, or 0 if threads copy them."""
    if copies_rows(t):
        return 0
    return tile.keys if t.block_table is None else math.gcd(tile.keys, t.k.shape[2])


class Sm90Forward(ForwardPass):
    def __init__(self, call: Call, t: Tensors, role: Role = "exact") -> None:
        # Slices are equally wide, and may overlap, so that one kernel serves them all.
        slices = ceil_div(call.value_dim, _WIDEST_SLICE)
        width = ceil_div(call.value_dim, 8 * slices) * 8
        self._columns = [min(index * width, call.value_dim - width) for index in range(slices)]
        self.rounding: Rounding | None = None
        if role == "8bit":
            sharing, tile = ALONE, eight_bit_tile(call)
            self.rounding = Rounding(call, t, tile.keys, tile.float8_values, panels=True)
        else:
            sharing = share_work(call, t) if slices == 1 and role == "exact" else ALONE
            tile = hopper_tile(call, width, sharing != ALONE, can_stage(t.bias) and not copies_rows(t))
        head_rows, box_keys = tile.queries // sharing.heads, _box_keys(t, tile)
        schedule = forward_schedule(call, t, head_rows, sharing.heads)
        self._grid = PersistentGrid(call, schedule.blocks * sharing.parts, walk_keys=True)
        self._parts = lay_out_parts(call, sharing.parts)
        self._merges = sharing.parts > 1
        self._mask_map = map_masks(call, t, head_rows, tile.keys, reads=PACKED_KEYS)
        self._q_map = map_encoder(t.q, head_rows)
        self._k_map, self._v_map = map_encoder(t.k, box_keys), map_encoder(t.v[..., :width], box_keys)
        self._bias_map = bias_encoder(t.bias, tile.queries) if tile.stages_bias else None
        head_shift = sharing.heads.bit_length() - 1
        self._pack = abi.packer("Sm90ForwardArguments", head_shift=head_shift, schedule=schedule.packed)

        shared_bytes = tile.shared_bytes(call.head_dim, width)
        staging = (FLOAT_BYTES if tile.float8_values else ELEMENT_BYTES) * tile.queries * round_up(width, 16)
        stages_output = shared_bytes + staging <= call.device.shared_memory
        defines = dict(
            (
                *variant_defines(call, t),
                *self._mask_map.defines,
                *role_defines(role, self.rounding),
            ),
            VALUE_DIM=width,
            SLICED=slices > 1,
            BLOCK_KEYS=tile.keys,
            BOX_KEYS=box_keys,
            PACK_GQA=sharing != ALONE,
            STAGES=tile.stages,
            QUERY_STAGES=tile.query_stages,
            STAGE_BIAS=tile.stages_bias,
            SHARED_EPILOGUE=stages_output,
            PRODUCER_REGISTERS=_PRODUCER_REGISTERS if box_keys else _COPIER_REGISTERS,
        )
        self.variants = self._mask_map.variants | {
            "forward": Variant(
                "sm90/forward.cu",
                (tile.groups + 1) * GROUP_THREADS,
                shared_bytes + stages_output * staging,
                tuple(defines.items()),
                starts_early=True,
                arch_specific=True,
            )
        }
        if sharing != ALONE:  # Even with one part, so that a growing cache never stops to compile.
            self.variants["merge"] = merge_variant(call, variant_defines(call, t))

    def run(
        self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes, eight_bit: bytes = b""
    ) -> None:
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        _scratch, split = self._parts.allocate()
        for column in self._columns:
            counter = self._grid.new_counter()
            arguments = self._pack(
                q=self._q_map(tensors.q.data_ptr()),
                k=self._k_map(tensors.k.data_ptr()),
                v=self._v_map(tensors.v.data_ptr() + ELEMENT_BYTES * column),
                bias=self._bias_map(address(tensors.bias)) if self._bias_map else b"",
                params=params,
                outputs=outputs,
                split=split,
                map=tile_map,
                counter=address(counter),
                eight_bit=eight_bit,
                first_column=column,
            )
            loaded["forward"].launch(self._grid.blocks, arguments)
        if self._merges:
            loaded["merge"].launch(self._parts.merge_blocks, abi.SplitArguments(params, outputs, split))
