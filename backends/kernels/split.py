"""The host's side of the decoding kernels (csrc/attention/split_kv.cuh): how blocks share the keys."""

from typing import NamedTuple

from .._core import Call, Tensors
from ..jit.compiler import Variant
from . import abi
from .combine import FLOAT_BYTES, RAGGED, lay_out_parts
from .mask_map import MASKS
from .params import ceil_div
from .passes import ForwardPass, Kernels

MAX_QUERIES = 16
_pack_arguments = abi.positional("SplitArguments")

# Every block reads all sequences' lengths. Past this many that costs more than balance gains.
_MAX_BALANCED_SEQUENCES = 1024
# In multiples of a kernel's `min_keys`: what it costs a block to go on to another sequence, and the longest
# share for which balancing can't pay, if lengths may differ and if they are equal.
GAP, _SHORT_RAGGED, _SHORT_EQUAL = 4, 8, 16
# Equal sequences that keep this much of the GPU busy need no balancing.
_WELL_FILLED = 0.85
# One block reads this much of the others' results about as fast as the merge kernel starts and does it.
_MOST_FUSED_BYTES = 64 * 1024
# A balanced sequence gets all blocks only if the others are nearly empty, which may take this much longer.
_RARE = 8


class SplitKernel(NamedTuple):
    """A kernel that takes `SplitArguments`."""

    variant: Variant
    merge: Variant
    rows: int  # Of each key head, in a block.
    heads: int  # Key heads in a block.
    resident: int  # Blocks on a multiprocessor.
    grain: int  # Parts begin on multiples of this many keys.
    min_keys: int  # A part is worth a block from this many keys on.
    may_balance: bool = True
    may_fuse_merge: bool = True


def keys_in_reach(call: Call, queries: int) -> int:
    """Return the most keys that so many neighbouring queries see."""
    if call.left is None or call.right is None:
        return call.kv_len
    return min(call.kv_len, call.left + call.right + queries)


def share_keys(call: Call, t: Tensors, kernel: SplitKernel, streams: int) -> tuple[int, bool]:
    """Return a stream's blocks, and whether they share all sequences rather than each having that many."""
    most = keys_in_reach(call, call.q_len) // kernel.min_keys or 1
    slots = call.device.multiprocessors * kernel.resident
    wave = slots // streams or 1
    each = min(wave // call.batch or 1, most)
    # The kernel multiplies positions on the line of all sequences by block numbers, in 32 bits.
    line = call.batch * (max(call.kv_len, t.k.shape[2]) + (GAP + 2) * kernel.min_keys) // kernel.grain
    if not (
        kernel.may_balance and 1 < call.batch <= _MAX_BALANCED_SEQUENCES and wave > 1 and line * wave < 2**32
    ):
        return each, False
    if not RAGGED.isdisjoint(call.features):
        balances = most > _SHORT_RAGGED * each
    else:
        blocks = each * call.batch * streams
        filled = blocks / (ceil_div(blocks, slots) * slots)
        balances = (
            filled < min(_WELL_FILLED, wave * streams / slots)
            and most * call.batch > _SHORT_EQUAL * wave
            and MASKS.isdisjoint(call.features)  # Only the GPU's own scheduler evens out hidden tiles.
        )
    return (min(wave, most * call.batch), True) if balances else (each, False)


class SplitForward(ForwardPass):
    """A forward pass that runs a split-KV kernel, then the merge if the parts are too large to fuse it."""

    def __init__(self, call: Call, t: Tensors, kernel: SplitKernel) -> None:
        # Both kernels are loaded at every length, so that a growing cache never stops to compile.
        self.variants = {"split": kernel.variant, "merge": kernel.merge}
        self._kernel = kernel
        rows = call.q_len * call.heads // call.kv_heads
        self._streams = streams = call.kv_heads // kernel.heads * ceil_div(rows, kernel.rows)
        self._sharing = blocks, balanced = share_keys(call, t, kernel, streams)
        self._blocks = streams * (blocks if balanced else blocks * call.batch)

        part_bytes = kernel.heads * min(rows, kernel.rows) * call.value_dim * FLOAT_BYTES
        limit = _MOST_FUSED_BYTES * (min(call.batch, _RARE) if balanced else 1)
        self._parts = lay_out_parts(
            call,
            blocks,
            balanced=balanced,
            fused_combine=kernel.may_fuse_merge
            and blocks * part_bytes <= limit
            and "packed" not in call.features,
            streams=streams,
            min_keys=kernel.min_keys,
            switch_keys=GAP * kernel.min_keys,
        )

    def resized(self, call: Call, tensors: Tensors) -> ForwardPass | None:
        if call.q_len > MAX_QUERIES:
            return None
        is_same = share_keys(call, tensors, self._kernel, self._streams) == self._sharing
        return self if is_same else SplitForward(call, tensors, self._kernel)

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        _scratch, split = self._parts.allocate()
        arguments = _pack_arguments(params, outputs, split)
        loaded["split"].launch(self._blocks, arguments)
        if self._parts.merge_blocks:
            loaded["merge"].launch(self._parts.merge_blocks, arguments)
