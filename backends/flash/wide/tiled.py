"""A pass in which each tile of rows has a block, or several if the tiles are too few to fill the GPU."""

from torch import Tensor

from ..._core import Call, Tensors
from ...kernels import abi
from ...kernels.combine import FLOAT_BYTES, lay_out_parts
from ...kernels.params import DTYPE_CODES, address, ceil_div, score_strides
from ...kernels.passes import ForwardPass, Kernels
from ...kernels.split import MAX_QUERIES, SplitKernel, keys_in_reach
from .tiles import STRETCH_KEYS

# Under `batch_invariant`, so many waves of blocks even out rows of unequal length.
_WAVES = 4
# Every row has slots for the most parts of any, and packed sequences for the most queries of any.
_MOST_SAVED_BYTES = 256 * 2**20


class TiledForward(ForwardPass):
    def __init__(self, call: Call, t: Tensors, kernel: SplitKernel) -> None:
        self.variants = {"split": kernel.variant, "merge": kernel.merge}
        self._kernel, self._invariant = kernel, "batch_invariant" in call.features
        tiles = _tiles(call, t, kernel.rows)
        all_tiles = t.q.shape[0] * call.kv_heads * tiles
        self._sharing = parts, sharers = self._share(call, t, all_tiles)
        self._all_tiles, self._blocks = all_tiles, all_tiles * sharers
        # With one part, the kernel itself writes the zeros of tokens that belong to no sequence.
        self._parts = lay_out_parts(call, parts, fused_combine=parts == 1, in_order=self._invariant)
        self._pack = abi.packer("TiledArguments", tiles=tiles, blocks_per_tile=sharers)
        self._pack_lists = _lists_packer(t.kv_indices)

    def _share(self, call: Call, t: Tensors, tiles: int) -> tuple[int, int]:
        """Return the parts that a row has slots for, and how many blocks share a tile's."""
        slots = call.device.multiprocessors * self._kernel.resident
        keys = keys_in_reach(call, call.q_len) if t.kv_indices is None else t.kv_indices.shape[3]
        most_parts = _MOST_SAVED_BYTES // (
            call.batch * call.heads * call.q_len * call.value_dim * FLOAT_BYTES
        )
        if not self._invariant:
            parts = min(slots // tiles, keys // self._kernel.min_keys, most_parts) or 1
            return parts, parts
        begins_inside_one = t.kv_indices is None and keys < call.kv_len
        stretches = ceil_div(keys, STRETCH_KEYS) + begins_inside_one
        if stretches > most_parts or (call.q_len > MAX_QUERIES and 2 * tiles > slots):
            return 1, 1
        return stretches, min(stretches, ceil_div(_WAVES * slots, tiles))

    def resized(self, call: Call, tensors: Tensors) -> ForwardPass | None:
        if call.q_len > MAX_QUERIES:
            return None
        is_same = self._share(call, tensors, self._all_tiles) == self._sharing
        return self if is_same else TiledForward(call, tensors, self._kernel)

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        _scratch, split = self._parts.allocate()
        common = abi.SplitArguments(params, outputs, split)
        arguments = self._pack(common, self._pack_lists(address(tensors.kv_indices)))
        loaded["split"].launch(self._blocks, arguments)
        if self._parts.merge_blocks:
            loaded["merge"].launch(self._parts.merge_blocks, arguments if self._invariant else common)


def _tiles(call: Call, t: Tensors, tile_rows: int) -> int:
    """Return the tiles of one key head, in one row of the batch or in all packed sequences."""
    tokens, group = t.q.shape[2], call.heads // call.kv_heads
    if t.kv_indices is not None:
        return tokens * ceil_div(group, tile_rows)
    if "packed" in call.features:
        return tokens * group // tile_rows + call.batch + 2
    return ceil_div(tokens * group, tile_rows)


def _lists_packer(indices: Tensor | None) -> abi.Packer:
    length, dtype = (0, 0) if indices is None else (indices.shape[3], DTYPE_CODES[indices.dtype])
    return abi.packer("KeyLists", strides=score_strides(indices), length=length, dtype=dtype)
