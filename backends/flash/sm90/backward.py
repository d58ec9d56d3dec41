"""The main kernel of the backward pass on Hopper."""

from typing import NamedTuple

from torch import Tensor

from ..._core import Call, Tensors
from ...jit.compiler import Defines, Variant
from ...jit.tensor_map import map_encoder
from ...kernels import abi
from ...kernels.mask_map import MASKS, hides_only_keys
from ...kernels.params import address
from ...kernels.passes import Kernels
from ..sizes import ROW_TERM_BYTES
from .bias_stage import bias_encoder, can_stage
from .launch import CONTROL_BYTES, GROUP_ROWS, GROUP_THREADS, PersistentGrid, row_bytes
from .schedules import backward_schedule

_GROUPS = 2
_PRODUCER_REGISTERS = 24
# These keep more values of each score alive than a tile of 128 queries has registers for.
_REGISTER_HUNGRY = MASKS | {"softcap", "bias", "score_mod", "dropout"}


class HopperBackwardTile(NamedTuple):
    queries: int
    sharers: int = 1
    stages: int = 2
    key_stages: int = 2
    defers: bool = True

    @property
    def keys(self) -> int:
        return _GROUPS * GROUP_ROWS // self.sharers


def hopper_backward_tile(call: Call, t: Tensors) -> HopperBackwardTile:
    widest = max(call.head_dim, call.value_dim)
    if widest <= 64:
        hungry = call.features & (_REGISTER_HUNGRY - MASKS if hides_only_keys(call, t) else _REGISTER_HUNGRY)
        return HopperBackwardTile(64, stages=3) if hungry else HopperBackwardTile(128, defers=False)
    return (
        HopperBackwardTile(64, key_stages=1)
        if widest <= 128
        else HopperBackwardTile(64, sharers=2, key_stages=1, defers=False)
    )


class Sm90KeyPass:
    def __init__(self, call: Call, t: Tensors) -> None:
        self._call = call
        self._tile = tile = hopper_backward_tile(call, t)
        self.queries, self.keys = tile.queries, tile.keys
        self.schedule = backward_schedule(call, t, tile.keys)
        self.takes_turns = "deterministic" in call.features
        self._grid = PersistentGrid(call, self.schedule.blocks)
        self._q_map = map_encoder(t.q, tile.queries)
        self._k_map, self._v_map = map_encoder(t.k, tile.keys), map_encoder(t.v, tile.keys)
        stages_bias = tile.sharers == 1 and can_stage(t.bias)
        self._bias_map = bias_encoder(t.bias, tile.queries) if stages_bias else None
        # A group's share of a head dim must not start inside one panel and end in the next.
        self.depth_multiple = 64 if max(call.head_dim, call.value_dim) <= 64 else 128

    def variants(self, shared: Defines) -> dict[str, Variant]:
        call, tile = self._call, self._tile
        row = row_bytes(call.head_dim) + row_bytes(call.value_dim)
        bias_row = row_bytes(tile.keys) if self._bias_map else 0
        shared_bytes = (
            tile.key_stages * tile.keys * row
            + tile.stages * tile.queries * (row + bias_row + ROW_TERM_BYTES)
            + (2 + tile.defers) * tile.sharers * tile.keys * row_bytes(tile.queries)
            + CONTROL_BYTES
        )
        defines = (
            *shared,
            ("HEAD_DIM_SPLITS", tile.sharers),
            ("STAGES", tile.stages),
            ("KEY_STAGES", tile.key_stages),
            ("STAGE_BIAS", self._bias_map is not None),
            ("DEFER_DQ", tile.defers),
            ("PRODUCER_REGISTERS", _PRODUCER_REGISTERS),
        )
        threads = (_GROUPS + 1) * GROUP_THREADS
        variant = Variant(
            "sm90/backward.cu", threads, shared_bytes, defines, starts_early=True, arch_specific=True
        )
        return {"backward": variant}

    def launch(self, loaded: Kernels, t: Tensors, d_out: Tensor, arguments: bytes) -> None:
        # The turns have a counter of their own.
        counter = None if self.takes_turns else self._grid.new_counter()
        arguments = abi.Sm90BackwardArguments(
            q=self._q_map(t.q.data_ptr()),
            k=self._k_map(t.k.data_ptr()),
            v=self._v_map(t.v.data_ptr()),
            d_out=map_encoder(d_out, self.queries)(d_out.data_ptr()),
            bias=self._bias_map(address(t.bias)) if self._bias_map else b"",
            backward=arguments,
            counter=address(counter),
        )
        loaded["backward"].launch(self._grid.blocks, arguments)
