"""The size of a block, and how many there are."""

import enum
from typing import NamedTuple

from torch import Tensor

from ..._core import Call, Tensors
from ...jit.compiler import Defines, Variant
from ...kernels.params import ceil_div, round_up, variant_defines
from ..sizes import ELEMENT_BYTES, ROW_TERM_BYTES, blocks_that_fit

# A kernel is compiled for one of these, and pads its queries and keys to it.
LENGTHS = (16, 32, 64, 80, 128, 144, 208)
_WARP_ROWS = 16
DEPTH_MULTIPLE = 16
_CHUNK_BYTES = 16
_QUERY_TERM_BYTES = 16
RAGGED = frozenset({"kv_lens", "kv_starts", "q_offsets"})
# A multiprocessor has four schedulers, each with so many registers for a lane of all its warps.
_SCHEDULERS, _LANE_REGISTERS, _MOST_REGISTERS = 4, 512, 256
# What a thread needs beside its scores, for addresses and for the operands of a product.
_FORWARD_REGISTERS, _BACKWARD_REGISTERS, _BY_KEYS_REGISTERS = 64, 72, 32


class BiasPlanes(enum.IntEnum):
    """As BiasGradient::Planes in csrc/short/bias_gradient.cuh."""

    NONE = 0
    BY_ITEM = 1
    BY_BLOCK = 2


class Block(NamedTuple):
    warps: int
    stages: int
    shared_bytes: int
    resident: int  # On a multiprocessor. 0 if it does not fit.

    def variant(self, source: str, call: Call, t: Tensors, own: Defines = ()) -> Variant:
        ragged = not RAGGED.isdisjoint(call.features)
        defines = (
            *variant_defines(call, t),
            ("MAY_HAVE_BOUNDS", ragged),
            ("STAGES", self.stages),
            ("BLOCKS_PER_SM", self.resident),
            *own,
        )
        return Variant(source, 32 * self.warps, self.shared_bytes, defines, starts_early=True)

    def grid(self, call: Call, t: Tensors) -> int:
        """Return the size of the grid. Under a bias that the batch shares, a block stays on one head."""
        room = self.resident * call.device.multiprocessors
        if t.bias is not None and (t.bias.shape[0] == 1 or t.bias.stride(0) == 0):
            return call.heads * _evened(call.batch, max(room // call.heads, 1))
        return _evened(call.batch * call.heads, room)


def _evened(items: int, room: int) -> int:
    """Return the fewest blocks that take no more turns than `room` blocks would."""
    return ceil_div(items, ceil_div(items, room))


def padded_length(call: Call) -> int:
    return next(length for length in LENGTHS if length >= max(call.q_len, call.kv_len))


def bias_planes(call: Call, t: Tensors) -> BiasPlanes:
    if t.bias is None or "bias_grad" not in call.features:
        return BiasPlanes.NONE
    whole = t.bias.shape == (call.batch, call.heads, call.q_len, call.kv_len)
    return BiasPlanes.BY_ITEM if whole else BiasPlanes.BY_BLOCK


def forward_block(call: Call, t: Tensors) -> Block:
    length, (depth, value_depth) = padded_length(call), _depths(call)
    stage = ELEMENT_BYTES * length * (2 * depth + value_depth)
    return _fit(call, t, stage, 0, _FORWARD_REGISTERS + length // 2)


def backward_block(call: Call, t: Tensors) -> Block:
    length = padded_length(call)
    stage = length * (2 * ELEMENT_BYTES * sum(_depths(call)) + _QUERY_TERM_BYTES)
    score_tiles = 2 + (bias_planes(call, t) == BiasPlanes.BY_BLOCK) + (call.softcap > 0)
    registers = _BACKWARD_REGISTERS + score_tiles * length // 2
    return _fit(call, t, stage, 2 * ELEMENT_BYTES * length**2, registers)


def by_keys_block(call: Call) -> Block:
    length, (depth, value_depth) = padded_length(call), _depths(call)
    size = length * (ELEMENT_BYTES * (3 * depth + 2 * value_depth + length) + ROW_TERM_BYTES)
    warps = length // _WARP_ROWS
    registers = _BY_KEYS_REGISTERS + 3 * (depth + value_depth) // 4
    return Block(warps, 1, size, min(_blocks_with(registers, warps), blocks_that_fit(size, call)))


def _blocks_with(registers: int, warps: int) -> int:
    return _SCHEDULERS * (_LANE_REGISTERS // min(registers, _MOST_REGISTERS)) // warps


def _fit(call: Call, t: Tensors, stage_bytes: int, own_bytes: int, registers: int) -> Block:
    length = padded_length(call)
    warps = length // _WARP_ROWS
    fixed_bytes = own_bytes + _plane_bytes(length, t.bias) + _plane_bytes(length, t.mask)
    block_slots = 32 if call.device.real_arch in (80, 90, 100) else 16
    most = min(max(_blocks_with(registers, warps), 1), block_slots)
    single, double = (
        Block(warps, stages, size, min(most, blocks_that_fit(size, call)))
        for stages, size in ((1, fixed_bytes + stage_bytes), (2, fixed_bytes + 2 * stage_bytes))
    )
    return double if double.resident else single


def _depths(call: Call) -> tuple[int, int]:
    return round_up(call.head_dim, DEPTH_MULTIPLE), round_up(call.value_dim, DEPTH_MULTIPLE)


def _plane_bytes(length: int, tensor: Tensor | None) -> int:
    """As StagedRows::kBytes in csrc/short/staged_mod.cuh."""
    if tensor is None:
        return 0
    return length * _CHUNK_BYTES * ((length * tensor.element_size() // _CHUNK_BYTES + 1) | 1)
