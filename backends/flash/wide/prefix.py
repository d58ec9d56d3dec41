"""A decoding step whose rows begin with the same pages, which a tile of several sequences then reads once."""

import dataclasses

from ..._core import Call, Tensors
from ...kernels import abi
from ...kernels.combine import lay_out_parts, own_items
from ...kernels.mask_map import MASKS
from ...kernels.params import ceil_div
from ...kernels.passes import ForwardPass, Kernels
from ...kernels.split import GAP, SplitKernel, share_keys

# From arithmetic, not from timing. A tile must hold at least four sequences. And the keys that each
# multiprocessor is spared must take longer than a second wave of blocks and the merge.
LEAST_SEQUENCES, MOST_ROWS, LEAST_SPARED_KEYS = 4, 16, 768
# With these, rows see different parts of the prefix, or must sum it as they would alone.
_UNSHARED = MASKS | frozenset({"kv_starts", "kv_indices", "batch_invariant"})


def shares_prefix(call: Call) -> bool:
    spared = (call.batch - 1) * call.kv_heads * call.shared_prefix
    return (
        spared > 0
        and spared >= LEAST_SPARED_KEYS * call.device.multiprocessors
        and call.batch >= LEAST_SEQUENCES
        and call.q_len * call.heads // call.kv_heads <= MOST_ROWS
        and call.left is None
        and call.device.arch >= 80
        and _UNSHARED.isdisjoint(call.features)
    )


class PrefixForward(ForwardPass):
    """One launch has a wave of blocks for the rows' own keys and one for the prefix. The merge joins both."""

    def __init__(self, call: Call, t: Tensors, kernel: SplitKernel) -> None:
        self.variants = {"split": kernel.variant, "merge": kernel.merge}
        streams = call.kv_heads  # A sequence's rows fit in one tile.
        behind = dataclasses.replace(call, kv_len=call.kv_len - call.shared_prefix)
        blocks, balanced = share_keys(behind, t, kernel, streams)
        own_blocks = streams * (blocks if balanced else blocks * call.batch)

        rows = t.q.shape[0] * t.q.shape[2] * call.heads // call.kv_heads
        tiles = call.kv_heads * ceil_div(rows, kernel.rows)
        slots = call.device.multiprocessors * kernel.resident
        parts = min(slots // tiles, call.shared_prefix // kernel.min_keys) or 1
        self._blocks = own_blocks + tiles * parts
        self._parts = lay_out_parts(
            call,
            blocks,
            balanced=balanced,
            streams=streams,
            min_keys=kernel.min_keys,
            switch_keys=GAP * kernel.min_keys,
            prefix_parts=parts,
        )
        self._pack = abi.packer(
            "PrefixArguments",
            keys=call.shared_prefix,
            num_splits=parts,
            first_item=own_items(call, blocks, balanced),
            first_block=own_blocks,
        )

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        _scratch, split = self._parts.allocate()
        arguments = self._pack(abi.SplitArguments(params, outputs, split))
        loaded["split"].launch(self._blocks, arguments)
        loaded["merge"].launch(self._parts.merge_blocks, arguments)
