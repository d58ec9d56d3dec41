"""The size of a block, and how many there are."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ..._core import Call, KernelConfig, Tensors
from ...jit.compiler import Defines, Variant
from ...kernels.family import BASIC, BOUNDS, Family
from ...kernels.occupancy import blocks_by_memory, blocks_by_registers
from ...kernels.params import ceil_div, round_up, variant_defines
from ..head_dims import WIDEST_HEAD, widest

# A kernel is compiled for one of these, and pads its queries and keys to it.
LENGTHS = (16, 32, 64, 80, 128, 144, 208)
LONGEST_ROW = 128  # Of scores, that a warp holds in registers.
_WARP_ROWS, _CHUNK_BYTES = 16, 16


class ShortTile(NamedTuple):
    length: int
    stages: int
    blocks_per_sm: int


class Needs(NamedTuple):
    """What a block takes of an SM."""

    stage_bytes: int
    other_bytes: int
    registers: int


def padded_length(call: Call) -> int:
    return next(length for length in LENGTHS if length >= call.q_len and length >= call.kv_len)


def depths(call: Call) -> tuple[int, int]:
    return round_up(call.head_dim, 16), round_up(call.value_dim, 16)


def staged_bytes(t: Tensors, length: int) -> int:
    """Return the room for a head's mask and bias, as StagedRows::kBytes in csrc/short/staged_mod.cuh."""

    def plane(tensor: Tensor) -> int:
        return length * _CHUNK_BYTES * ((length * tensor.element_size() // _CHUNK_BYTES + 1) | 1)

    return sum(plane(tensor) for tensor in (t.mask, t.bias) if tensor is not None)


class Short(Family):
    """A persistent kernel whose block holds one head of one sequence after another."""

    features = BASIC | {"dropout"}
    longest = LONGEST_ROW
    stage_counts: tuple[int, ...] = (2, 1)
    needs: Callable[[Call, Tensors, int], Needs]

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        if call.q_len > cls.longest or call.kv_len > cls.longest or widest(call) > WIDEST_HEAD:
            return f"takes lengths up to {cls.longest} and head dims up to {WIDEST_HEAD}"
        return None if any(cls.candidates(call, t)) else "can't hold a sequence on one SM"

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        block_slots = 32 if call.device.real_arch in (80, 90, 100) else 16
        for length in LENGTHS[LENGTHS.index(padded_length(call)) : LENGTHS.index(cls.longest) + 1]:
            stage_bytes, other_bytes, registers = cls.needs(call, t, length)
            most = min(blocks_by_registers(length // _WARP_ROWS, registers), block_slots)
            for stages in cls.stage_counts:
                if blocks := min(most, blocks_by_memory(call.device, other_bytes + stages * stage_bytes)):
                    yield KernelConfig(cls.name, ShortTile(length, stages, blocks))

    def lay_out(self, call: Call, t: Tensors, tile: ShortTile, own: Defines = ()) -> Variant:
        """Set the number of blocks, and return the kernel."""
        self.blocks = grid(call, t, tile.blocks_per_sm * call.device.multiprocessors)
        needs = type(self).needs(call, t, tile.length)
        defines = (
            *variant_defines(call, t),
            ("MAY_HAVE_BOUNDS", not BOUNDS.isdisjoint(call.features)),
            ("STAGES", tile.stages),
            ("BLOCKS_PER_SM", tile.blocks_per_sm),
            *own,
        )
        size = needs.other_bytes + tile.stages * needs.stage_bytes
        return Variant(f"{self.name}.cu", 32 * tile.length // _WARP_ROWS, size, defines, starts_early=True)


def grid(call: Call, t: Tensors, room: int) -> int:
    """Return the fewest blocks that take no more rounds than `room` blocks would."""
    # Under a bias that the batch shares, a block stays on one head.
    heads = call.heads if t.bias is not None and (t.bias.shape[0] == 1 or t.bias.stride(0) == 0) else 1
    groups = call.batch * call.heads // heads
    return heads * ceil_div(groups, ceil_div(groups, max(room // heads, 1)))
