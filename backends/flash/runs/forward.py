"""The forward passes for runs: csrc/runs/forward.cu on mma.sync, and csrc/sm90/forward_runs.cu."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._core import Call, KernelConfig, Tensors
from ...jit.compiler import Defines, Variant
from ...kernels import abi
from ...kernels.family import Forward, Kernels, Shapes
from ...kernels.occupancy import blocks_by_memory, blocks_by_registers
from ...kernels.params import round_up, variant_defines
from ..head_dims import widest
from ..sm90 import launch
from ..sm90.launch import GROUP_ROWS, GROUP_THREADS, row_bytes
from . import unions

_WARP_ROWS, _MOST_STAGES = 16, 8
_PRODUCER_REGISTERS, _BARRIER_BYTES = 40, 32


class _RunForward(Forward):
    features = unions.FEATURES | {"paged"}
    _blocks: int

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        return unions.limits(call, t)

    def lay_out(self, call: Call, t: Tensors, rows: int, keys: int, copiers: int) -> tuple[Defines, int]:
        """Set up the unions. Return the shared macros, and the bytes of a stage of K, V and their bits."""
        self._unions = unions.Unions(call, t, rows)
        self.variants = {"unite": self._unions.variant}
        visibility = round_up(4 * copiers + unions.tile_queries(call, rows) * keys // 8, 16)
        own = ("TILE_KEYS", keys), ("COPIER_WARPS", copiers)
        stage = keys * (row_bytes(call.head_dim) + row_bytes(call.value_dim)) + visibility
        return (*variant_defines(call, t), *self._unions.defines, *own), stage

    def run(self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, outputs: bytes) -> None:
        _workspace, united = self._unions.run(loaded, "unite", tensors, params)
        loaded["forward"].launch(self._blocks, abi.RunForwardArguments(params, outputs, united))


class MmaTile(NamedTuple):
    warps: int
    keys: int


class MmaRunForward(_RunForward):
    name = "runs/forward"

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        tiles = [MmaTile(8, 32)] if widest(call) > 128 else [MmaTile(8, 64), MmaTile(4, 32)]
        return (KernelConfig(cls.name, tile) for tile in tiles)

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        warps, keys = config.tile
        defines, stage = self.lay_out(call, t, warps * _WARP_ROWS, keys, min(warps, keys // 8))
        self._blocks, resident = self._unions.tiles, blocks_by_registers(warps)
        fitting = (
            n for n in range(_MOST_STAGES, 2, -1) if blocks_by_memory(call.device, n * stage) >= resident
        )
        stages = next(fitting, 2)
        defines = (*defines, ("STAGES", stages), ("BLOCKS_PER_SM", resident))
        self.variants["forward"] = Variant(f"{self.name}.cu", 32 * warps, stages * stage, defines)


class Sm90Tile(NamedTuple):
    groups: int  # Consumer warpgroups.
    keys: int
    holds_queries: bool  # In registers.
    overlaps: bool = False


def _sm90_tiles(call: Call) -> list[Sm90Tile]:
    if widest(call) > 128:
        return [Sm90Tile(2, 64, False), Sm90Tile(2, 32, False)]
    two = [Sm90Tile(2, 128, True), Sm90Tile(2, 64, True), Sm90Tile(2, 128, False)]
    three = [Sm90Tile(3, 64 if widest(call) > 64 else 128, False)]
    # Consumers can skip only whole tiles of keys, so with shorter runs a third would mostly add to the waste.
    return three + two if call.options.index_block >= 64 else two + three


class Sm90RunForward(_RunForward):
    name = "sm90/forward_runs"

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        return super().limits(call, t) or launch.limits(call, t)

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        return (
            KernelConfig(cls.name, tile)
            for own in _sm90_tiles(call)
            for tile in (own, own._replace(overlaps=True))
        )

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        tile, rows = config.tile, config.tile.groups * GROUP_ROWS
        defines, stage = self.lay_out(call, t, rows, tile.keys, GROUP_THREADS // 32)
        self._blocks = min(self._unions.tiles, call.device.multiprocessors)
        queries = 0 if tile.holds_queries else rows * row_bytes(call.head_dim)
        stages = min((call.device.shared_memory - queries) // (stage + _BARRIER_BYTES), _MOST_STAGES)
        defines = (
            *defines,
            ("STAGES", stages),
            ("HOLDS_QUERIES", tile.holds_queries),
            ("OVERLAPS", tile.overlaps),
            ("PRODUCER_REGISTERS", _PRODUCER_REGISTERS),
        )
        threads, size = (tile.groups + 1) * GROUP_THREADS, queries + stages * (stage + _BARRIER_BYTES)
        self.variants["forward"] = Variant(
            f"{self.name}.cu", threads, size, defines, starts_early=True, arch_specific=True
        )
