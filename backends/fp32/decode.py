"""The forward pass for few queries."""

from typing import NamedTuple

from .._core import Call, Tensors
from ..jit.compiler import Variant
from ..kernels.combine import RAGGED, merge_variant
from ..kernels.params import round_up, variant_defines
from ..kernels.split import MAX_QUERIES, SplitForward, SplitKernel

_WARP_SIZE = 32
_FEWEST_TEAM_LANES = 8
# Of K, and again of V, that a lane has on their way from memory.
_LANE_BYTES = 64


class DecodeTile(NamedTuple):
    """The sizes of csrc/fp32/decode_team.cuh."""

    rows: int
    team_lanes: int
    team_keys: int
    piece_bytes: int
    warps: int = 4
    resident: int = 2


def objection(call: Call, t: Tensors) -> str | None:
    if call.training or call.dropout_p:
        return "sums the scores in another order than the backward pass, and has no dropout"
    return f"is for up to {MAX_QUERIES} queries" if call.q_len > MAX_QUERIES else None


def _may_balance(call: Call) -> bool:
    return call.batch > 1 and not RAGGED.isdisjoint(call.features)


def decode_tile(call: Call, element_bytes: int) -> DecodeTile:
    width = _power_of_two(max(call.head_dim, call.value_dim))
    # A lane keeps `rows * columns` floats of q, and as many of the output.
    columns = max(width // _WARP_SIZE, 8)
    rows = min(_power_of_two(call.q_len * call.heads // call.kv_heads), 64 // columns)
    lanes = max(width // columns, _FEWEST_TEAM_LANES)
    keys = min(_LANE_BYTES // (columns * element_bytes), 32 // rows)
    # Without dp4a, the planes of q take a register for each byte. A loop over sequences takes some too.
    unpacks = "int8" in call.features and call.device.arch < 61
    resident = 3 if rows * columns <= 32 and not unpacks and not _may_balance(call) else 2
    return DecodeTile(rows, lanes, keys, min(columns * element_bytes, 16), resident=resident)


def decode_pass(call: Call, t: Tensors) -> SplitForward:
    tile = decode_tile(call, t.k.element_size())
    defines = variant_defines(call, t)
    own = (
        ("BLOCK_ROWS", tile.rows),
        ("MAY_STREAM_K", _may_balance(call)),
        ("TEAM_LANES", tile.team_lanes),
        ("TEAM_KEYS", tile.team_keys),
        ("PIECE_BYTES", tile.piece_bytes),
        ("BLOCKS_PER_SM", tile.resident),
    )
    shared_bytes = tile.warps * round_up(4 * tile.rows * (call.value_dim + 2), 16)
    variant = Variant("fp32/decode.cu", _WARP_SIZE * tile.warps, shared_bytes, defines + own)
    step = tile.team_keys * _WARP_SIZE // tile.team_lanes
    kernel = SplitKernel(
        variant,
        merge_variant(call, defines),
        rows=tile.rows,
        heads=1,
        resident=tile.resident,
        grain=step,
        min_keys=4 * tile.warps * step,
        may_balance=_may_balance(call),
    )
    return SplitForward(call, t, kernel)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
