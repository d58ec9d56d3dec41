"""The scratch space in which a split-KV kernel leaves its parts, and the kernel that merges them."""

import math

import torch
from torch import Tensor

from .._core import Blank, Call
from ..jit.compiler import Defines, Variant
from . import abi
from .functions import NO_FUNCTIONS
from .params import ceil_div

RAGGED = frozenset({"kv_lens", "kv_starts", "q_offsets", "packed"})
FLOAT_BYTES = 4

_THREADS, _RUN_COLUMNS, _MOST_SHARERS = 128, 4, 16
_SOFTMAX_BYTES = _COUNTER_BYTES = 8
# A thread's runs of columns, and the parts that it loads at once.
_NARROW, _WIDE = (1, 8), (4, 4)
_WIDE_FROM_ELEMENTS = 3900  # Of the output, for each multiprocessor.


def _piece(call: Call) -> tuple[int, int]:
    is_large = math.prod(call.out_shape) >= _WIDE_FROM_ELEMENTS * call.device.multiprocessors
    return _WIDE if is_large and call.value_dim % (2 * _WIDE[0] * _RUN_COLUMNS) == 0 else _NARROW


def merge_variant(call: Call, defines: Defines, prefixed: bool = False) -> Variant:
    runs = _piece(call)[0]
    defines = (*defines, *NO_FUNCTIONS, ("PREFIXED", prefixed), ("COMBINE_RUNS", runs))
    shared_bytes = _THREADS * (1 + runs) * _RUN_COLUMNS * FLOAT_BYTES
    return Variant("attention/combine.cu", _THREADS, shared_bytes, defines, starts_early=True)


def fold_variant(defines: Defines) -> Variant:
    return Variant("wide/fold.cu", _THREADS, 0, (*defines, *NO_FUNCTIONS), starts_early=True)


def own_items(call: Call, blocks: int, balanced: bool) -> int:
    """Return how many items have slots, beside those of a shared prefix."""
    return blocks + call.batch if balanced else blocks * call.batch


class Parts:
    def __init__(self, scratch: Blank | None, pack: abi.Packer, merge_blocks: int) -> None:
        self._scratch, self._pack, self._whole = scratch, pack, (None, pack(workspace=0))
        self.merge_blocks = merge_blocks  # 0 if no merge is needed.

    def allocate(self) -> tuple[Tensor | None, bytes]:
        """Return scratch space, to keep until the launches, and the `Split`."""
        if self._scratch is None:
            return self._whole
        scratch = self._scratch.new()
        return scratch, self._pack(scratch.data_ptr())


def lay_out_parts(
    call: Call,
    blocks: int,
    *,
    balanced: bool = False,
    fused_combine: bool = False,
    streams: int = 0,
    min_keys: int = 0,
    switch_keys: int = 0,
    prefix_parts: int = 0,
    in_order: bool = False,
) -> Parts:
    """Most arguments are fields of `Split`. With `in_order`, one thread joins all parts of a piece."""
    rows = call.q_len * call.heads // call.kv_heads
    slots = (own_items(call, blocks, balanced) + prefix_parts * call.batch) * call.kv_heads * rows
    softmaxes_at = slots * call.value_dim * FLOAT_BYTES
    counters_at = softmaxes_at + slots * _SOFTMAX_BYTES
    size = counters_at + call.batch * streams * _COUNTER_BYTES
    splits = balanced or blocks > 1 or prefix_parts > 0

    sharers = merge_blocks = 0
    # The merge also writes the zeros of tokens that belong to no sequence.
    if not fused_combine and (splits or "packed" in call.features):
        usual_parts = 1 if in_order else max(blocks // call.batch + 1 if balanced else blocks, prefix_parts)
        runs, at_once = _NARROW if in_order else _piece(call)
        sharers = min(1 << ((usual_parts - 1) // at_once).bit_length(), _MOST_SHARERS)
        merge_blocks = ceil_div(math.prod(call.out_shape) // (runs * _RUN_COLUMNS) * sharers, _THREADS)
    pack = abi.packer(
        "Split",
        softmaxes_at=softmaxes_at,
        counters_at=counters_at,
        num_splits=blocks,
        min_keys=min_keys,
        switch_keys=switch_keys,
        rows=rows,
        row_tiles=streams,
        stream_k=balanced,
        has_bounds=not RAGGED.isdisjoint(call.features),
        fused_combine=fused_combine,
        combine_threads=sharers,
    )
    scratch = Blank((size // FLOAT_BYTES,), (1,), torch.float32, call.torch_device) if splits else None
    return Parts(scratch, pack, merge_blocks)
