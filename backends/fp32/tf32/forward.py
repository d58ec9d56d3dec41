"""The forward pass on tensor cores."""

from ..._core import Call, Tensors
from ...jit.compiler import Variant
from ...kernels import abi
from ...kernels.combine import lay_out_parts, merge_variant
from ...kernels.mask_map import map_masks
from ...kernels.params import variant_defines
from ...kernels.passes import ForwardPass, Kernels
from ...kernels.schedule import query_schedule
from ...kernels.split import MAX_QUERIES
from . import tiles


class Tf32Forward(ForwardPass):
    def __init__(self, call: Call, t: Tensors) -> None:
        self._tile = tile = tiles.forward_tile(call)
        self._schedule = query_schedule(call, t, tile.queries)
        self._mask_map = map_masks(call, t, tile.queries, tile.keys)
        self._key_parts = parts = tiles.key_parts(call, tile, self._schedule.blocks)
        self._blocks = parts * self._schedule.blocks
        self._parts = lay_out_parts(call, parts, fused_combine=parts == 1)
        common = variant_defines(call, t)
        defines = (
            *common,
            *self._mask_map.defines,
            ("BLOCK_QUERIES", tile.queries),
            ("BLOCK_KEYS", tile.keys),
            ("KEY_WARPS", tile.key_warps),
            ("BLOCKS_PER_SM", tile.resident),
        )
        shared_bytes = tile.shared_bytes(call)
        self.variants = self._mask_map.variants | {
            "forward": Variant("tf32/forward.cu", 32 * tile.warps, shared_bytes, defines, starts_early=True)
        }
        if parts > 1 or call.q_len <= MAX_QUERIES:  # A growing cache must never stop to compile.
            self.variants["merge"] = merge_variant(call, common)

    def resized(self, call: Call, tensors: Tensors) -> ForwardPass | None:
        if call.q_len > MAX_QUERIES or self._mask_map.variants:
            return None
        is_same = tiles.key_parts(call, self._tile, self._schedule.blocks) == self._key_parts
        return self if is_same else Tf32Forward(call, tensors)

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        _scratch, split = self._parts.allocate()
        common = abi.SplitArguments(params, outputs, split)
        loaded["forward"].launch(
            self._blocks, abi.Tf32ForwardArguments(common, tile_map, self._schedule.packed)
        )
        if self._parts.merge_blocks:
            loaded["merge"].launch(self._parts.merge_blocks, common)
