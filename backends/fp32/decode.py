"""The forward pass for few queries (csrc/fp32/decode.cu)."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core import Call, KernelConfig, Tensors
from ..jit.compiler import Variant
from ..kernels.family import BOUNDS, CACHES, GENERAL
from ..kernels.occupancy import FLOAT_BYTES
from ..kernels.params import round_up, tile_defines, variant_defines
from ..kernels.split_kv import Geometry, Partials, SplitForward, combine_variant, splits

_WARP_SIZE, _WARPS = 32, 4
_FEWEST_TEAM_LANES = 8
_LANE_BYTES = 64  # Of K, and again of V, that a lane has on their way from memory.


class DecodeTile(NamedTuple):
    """The sizes of csrc/fp32/decode_team.cuh."""

    rows: int
    team_lanes: int
    team_keys: int
    piece_bytes: int
    blocks_per_sm: int

    @property
    def geometry(self) -> Geometry:
        step = self.team_keys * _WARP_SIZE // self.team_lanes
        return Geometry(self.rows, 1, self.blocks_per_sm, step, 4 * _WARPS * step)


def _may_stream_k(call: Call) -> bool:
    return call.batch > 1 and not BOUNDS.isdisjoint(call.features)


def _tile(call: Call, element_bytes: int) -> DecodeTile:
    width = _power_of_two(max(call.head_dim, call.value_dim))
    # A lane keeps `rows * columns` floats of q, and as many of the output.
    columns = max(width // _WARP_SIZE, 8)
    rows = min(_power_of_two(call.q_len * call.group), 64 // columns)
    lanes = max(width // columns, _FEWEST_TEAM_LANES)
    keys = min(_LANE_BYTES // (columns * element_bytes), 32 // rows)
    # Without dp4a, the planes of q take a register for each byte. A loop over sequences takes some too.
    unpacks = "int8" in call.features and call.device.arch < 61
    blocks = 3 if rows * columns <= 32 and not unpacks and not _may_stream_k(call) else 2
    return DecodeTile(rows, lanes, keys, min(columns * element_bytes, 16), blocks)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Fp32Decode(SplitForward):
    name = "fp32/decode"
    features = GENERAL - {"dropout"} | CACHES

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        return "sums the scores in another order than the backward pass" if call.training else None

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        tile = _tile(call, t.k.element_size())
        for split in splits(call, tile.geometry, may_stream_k=_may_stream_k(call)):
            yield KernelConfig(cls.name, tile, split)

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        _, tile, split = config
        shared = variant_defines(call, t)
        own = (*tile_defines(tile), ("MAY_STREAM_K", _may_stream_k(call)))
        size = _WARPS * round_up(FLOAT_BYTES * tile.rows * (call.value_dim + 2), 16)
        main = Variant("fp32/decode.cu", _WARP_SIZE * _WARPS, size, shared + own)
        self.variants = {"split": main, "combine": combine_variant(split, shared)}
        self.partials = Partials(call, split, tile.geometry)
