"""Tile shapes for the wide kernels.

The number of keys plays no part, so that a growing cache never stops to compile.
"""

from typing import NamedTuple

from ..._core import Call, Tensors
from ...jit.tensor_map import PANEL_COLUMNS
from ...kernels.combine import FLOAT_BYTES
from ...kernels.params import round_up
from ..sizes import ELEMENT_BYTES, blocks_that_fit
from .prefix import shares_prefix

_WARP_ROWS = 16
_LINE_BYTES, _MATRIX_BYTES = 128, 32  # What eight lanes copy of a row, and what ldmatrix takes of it.
_WARPS_WITH_ALL_REGISTERS = 8  # On a multiprocessor.

# By a block's rows: the most columns of Q and of the output that a warp of mma.cu holds.
SLICE_COLUMNS = {16: (144, 128), 32: (144, 128), 64: (288, 256)}
# Under `batch_invariant` a warp holds its output twice. The results' bits depend on these and the next.
INVARIANT_SLICE_COLUMNS, STRETCH_KEYS = (144, 128), 512
# Keys in a tile, and the fewest stages with which they are worth it. The first that fits is used.
MMA_RINGS = [(32, 3), (16, 3), (16, 2)]
# Before those, for four warps or more with narrow slices of half-precision keys.
LONG_RING = (64, 2)
WGMMA_RINGS = [(64, 2), (32, 2)]
# All stages but one are in flight, and about 128 KB on each multiprocessor reach memory's speed.
BYTES_IN_FLIGHT, MOST_STAGES = 144 * 1024, 8
WGMMA_ROWS, _WGMMA_WARPS = 64, 8


class WideTile(NamedTuple):
    source: str
    rows: int
    warps: int
    keys: int
    stages: int
    resident: int  # Blocks on a multiprocessor.
    shared_bytes: int


def rows_sharing_keys(call: Call) -> int:
    """Return how many rows could share one read of a key."""
    if shares_prefix(call):  # Whatever the batch, so that one kernel serves all.
        return max(SLICE_COLUMNS)
    return call.heads // call.kv_heads * (1 if "kv_indices" in call.features else call.q_len)


def mma_tile(call: Call, t: Tensors, latent: bool) -> WideTile:
    wanted = rows_sharing_keys(call)
    rows = next((rows for rows in SLICE_COLUMNS if wanted <= rows), max(SLICE_COLUMNS))
    if "batch_invariant" not in call.features:
        slices = _slices(call, *SLICE_COLUMNS[rows])
        is_narrow = slices >= _slices(call, *min(SLICE_COLUMNS.values())) and t.k_scale is None
        is_long = is_narrow and rows // _WARP_ROWS * slices >= 4
        return _mma_tile(call, t, latent, rows, slices, [LONG_RING] * is_long + MMA_RINGS)
    # The slices and a tile's keys decide the order of the sums. So all calls take those of the largest tile.
    slices = _slices(call, *INVARIANT_SLICE_COLUMNS)
    most_rows = min(max(SLICE_COLUMNS), _WARPS_WITH_ALL_REGISTERS // slices * _WARP_ROWS)
    keys = _mma_tile(call, t, False, most_rows, slices, MMA_RINGS).keys
    return _mma_tile(call, t, latent, min(rows, most_rows), slices, [r for r in MMA_RINGS if r[0] == keys])


def _slices(call: Call, depth: int, columns: int) -> int:
    return next(n for n in (1, 2, 4, 8) if call.head_dim <= n * depth and call.value_dim <= n * columns)


def _mma_tile(
    call: Call, t: Tensors, latent: bool, rows: int, slices: int, rings: list[tuple[int, int]]
) -> WideTile:
    warps = rows // _WARP_ROWS * slices
    key_bytes, value_bytes = (
        round_up(round_up(dim * t.k.element_size(), slices * _MATRIX_BYTES), _LINE_BYTES)
        for dim in (call.head_dim, call.value_dim)
    )
    row_bytes = key_bytes + (0 if latent else value_bytes) + _note_bytes(t)
    partial_scores = warps * _WARP_ROWS * FLOAT_BYTES if slices > 1 else 0
    tiles = (
        _with_ring(
            call,
            WideTile("wide/mma.cu", rows, warps, keys, stages, resident, keys * partial_scores),
            row_bytes,
        )
        for keys, stages in rings
        for resident in range(_WARPS_WITH_ALL_REGISTERS // warps, 0, -1)
    )
    return next(tile for tile in tiles if tile)


def wgmma_tile(call: Call, t: Tensors, latent: bool) -> WideTile:
    depth, columns = round_up(call.head_dim, PANEL_COLUMNS), round_up(call.value_dim, 2 * PANEL_COLUMNS)
    row_bytes = ELEMENT_BYTES * (max(depth, columns) if latent else depth + columns) + _note_bytes(t)

    def beside_ring(keys: int) -> int:
        """Q, the weights, and a factor for each of the four lanes of a row."""
        return WGMMA_ROWS * (ELEMENT_BYTES * (depth + keys) + 4 * FLOAT_BYTES)

    tiles = (
        _with_ring(
            call,
            WideTile("wide/wgmma.cu", WGMMA_ROWS, _WGMMA_WARPS, keys, stages, 1, beside_ring(keys)),
            row_bytes,
        )
        for keys, stages in WGMMA_RINGS
    )
    return next(tile for tile in tiles if tile)


def _note_bytes(t: Tensors) -> int:
    """Return what shared memory holds of a key beside its rows: its index, and its scales."""
    return FLOAT_BYTES * sum(x is not None for x in (t.kv_indices, t.k_scale, t.v_scale))


def _with_ring(call: Call, least: WideTile, row_bytes: int) -> WideTile | None:
    """Add the ring to a tile's shared memory, with more stages if they fit and are of use."""
    stage = least.keys * row_bytes
    useful = min(1 + BYTES_IN_FLIGHT // (stage * least.resident), MOST_STAGES)
    for stages in range(max(useful, least.stages), least.stages - 1, -1):
        shared_bytes = least.shared_bytes + stages * stage
        if blocks_that_fit(shared_bytes, call) >= least.resident:
            return least._replace(stages=stages, shared_bytes=shared_bytes)
    return None
