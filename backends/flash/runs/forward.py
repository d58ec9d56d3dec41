"""The forward pass for runs on Hopper (csrc/sm90/forward_runs.cu).

It has no counterpart on mma.sync. On an H100, one gained a fifth over the wide kernel's gather where
neighbouring queries agree, and lost 35% to 70% where they don't.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..._core import Call, KernelConfig, Tensors
from ...jit.compiler import Variant
from ...kernels import abi
from ...kernels.family import Forward, Kernels, Shapes
from ...kernels.params import round_up, variant_defines
from ..head_dims import widest
from ..sm90 import launch
from ..sm90.launch import GROUP_ROWS, GROUP_THREADS, row_bytes
from . import unions

_PRODUCER_REGISTERS, _MOST_STAGES = 40, 8


class RunTile(NamedTuple):
    groups: int  # Consumer warpgroups.
    keys: int
    holds_queries: bool  # In registers.


def _tiles(call: Call) -> list[RunTile]:
    if widest(call) > 128:
        return [RunTile(2, 64, False)]
    two, three = RunTile(2, 128, True), RunTile(3, 64, False)
    # Consumers can skip only whole tiles of keys. Where they can, a third gains 16% on scattered runs (H100).
    fills_three = unions.tile_queries(call, 3 * GROUP_ROWS) > unions.tile_queries(call, 2 * GROUP_ROWS)
    return [three, two] if fills_three and call.options.index_block >= three.keys else [two, three]


class RunForward(Forward):
    name = "sm90/forward_runs"
    features = unions.FEATURES | {"paged"}

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        return unions.limits(call, t) or launch.limits(call, t)

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        return (KernelConfig(cls.name, tile) for tile in _tiles(call))

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        tile, rows = config.tile, config.tile.groups * GROUP_ROWS
        self._unions = unions.Unions(call, t, rows)
        self._blocks = min(self._unions.tiles, call.device.multiprocessors)
        queries = 0 if tile.holds_queries else rows * row_bytes(call.head_dim)
        # Beside K and V, a stage has four barriers, four words, and a bit for each query and key.
        control = 48 + round_up(unions.tile_queries(call, rows) * tile.keys // 8, 16)
        stage = tile.keys * (row_bytes(call.head_dim) + row_bytes(call.value_dim)) + control
        stages = min((call.device.shared_memory - queries) // stage, _MOST_STAGES)
        defines = (
            *variant_defines(call, t),
            *self._unions.defines,
            ("TILE_KEYS", tile.keys),
            ("STAGES", stages),
            ("HOLDS_QUERIES", tile.holds_queries),
            ("PRODUCER_REGISTERS", _PRODUCER_REGISTERS),
        )
        threads, size = (tile.groups + 1) * GROUP_THREADS, queries + stages * stage
        main = Variant(f"{self.name}.cu", threads, size, defines, starts_early=True, arch_specific=True)
        self.variants = {"unite": self._unions.variant, "forward": main}

    def run(self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, outputs: bytes) -> None:
        _workspace, united = self._unions.run(loaded, "unite", tensors, params)
        loaded["forward"].launch(self._blocks, abi.RunForwardArguments(params, outputs, united))
