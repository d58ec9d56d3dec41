"""The host's side of split-KV kernels (csrc/split/): how many blocks, their scratch space, and the merge."""

import struct

from attn_dispatch._arguments import Tensors
from attn_dispatch._call import Call

from .kernels import Defines, Variant
from .params import ceil_div
from .passes import Kernels

MAX_QUERIES = 16

_SPLIT = struct.Struct("3Q4i")
_MERGE_THREADS = 128
_PARTIAL_ROW_BYTES = 32
# Every block reads all sequences' lengths. Past this many that costs more than balance gains.
_MAX_BALANCED_SEQUENCES = 1024
_MOST_PARTS = 4096
_RAGGED = frozenset({"kv_lens", "kv_starts", "q_offsets", "packed"})


class SplitForward:
    """A forward pass that runs `kernel`, which takes `SplitArguments`, and then merges the parts if need be.

    A block has `tile_rows` rows, `resident` blocks fit on a multiprocessor, and a part is worth a block from
    `least_keys` keys on. `defines` are the call's `variant_defines`.
    """

    def __init__(
        self,
        call: Call,
        t: Tensors,
        kernel: Variant,
        defines: Defines,
        *,
        tile_rows: int,
        resident: int,
        least_keys: int,
    ) -> None:
        # Both kernels are loaded at every length, so that a growing cache never stops to compile.
        merge = Variant(
            "split/merge.cu", _MERGE_THREADS, _MERGE_THREADS * _PARTIAL_ROW_BYTES, defines, starts_early=True
        )
        self.variants = {"split": kernel, "merge": merge}
        rows = call.q_len * call.heads // call.kv_heads
        streams = call.kv_heads * ceil_div(rows, tile_rows)
        keys = call.kv_len
        if call.left is not None and call.right is not None:
            keys = min(keys, call.left + call.right + call.q_len)
        most = max(keys // least_keys, 1)
        wave = max(call.device.multiprocessors * resident // streams, 1)
        balanced = (
            most > 1 and 1 < call.batch <= _MAX_BALANCED_SEQUENCES and not _RAGGED.isdisjoint(call.features)
        )
        if balanced:
            parts = min(wave, most * call.batch, _MOST_PARTS)
            items = parts + call.batch
        else:
            parts = min(max(wave // call.batch, 1), most)
            items = parts * call.batch
        self._blocks = items * streams
        self._sizes = (parts, least_keys, rows, streams)

        # In floats: the partial outputs, their softmaxes, and each sequence's items.
        slots = items * call.kv_heads * rows if balanced or parts > 1 else 0
        self._softmaxes_at = slots * call.value_dim
        self._items_at = self._softmaxes_at + 2 * slots if balanced else None
        floats = self._softmaxes_at + 2 * slots + (2 * call.batch if balanced else 0)
        self._scratch = 4 * floats // t.q.element_size()
        # The merge also writes the zeros of tokens that belong to no sequence.
        self._merge_blocks = t.q.numel() // call.head_dim if slots or "packed" in call.features else 0
        self._without_scratch = _SPLIT.pack(0, 0, 0, *self._sizes)

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        split = self._without_scratch
        if self._scratch:
            scratch = tensors.q.new_empty(self._scratch)  # In q's dtype, which saves parsing arguments.
            start = scratch.data_ptr()
            items = 0 if self._items_at is None else start + 4 * self._items_at
            split = _SPLIT.pack(start, start + 4 * self._softmaxes_at, items, *self._sizes)
        arguments = params + outputs + split
        loaded["split"].launch(self._blocks, arguments)
        if self._merge_blocks:
            loaded["merge"].launch(self._merge_blocks, arguments)
