"""The forward pass on tensor cores."""

from collections.abc import Iterator

from ..._core import Call, KernelConfig, Tensors
from ...jit.compiler import Variant
from ...kernels import abi
from ...kernels.family import GENERAL, Forward, Kernels, Shapes
from ...kernels.mask_map import map_masks
from ...kernels.params import MAX_DECODED_QUERIES, tile_defines, variant_defines
from ...kernels.schedule import query_schedule, query_tiles
from ...kernels.split_kv import Partials, Split, combine_runs, combine_variant, keys_in_reach
from . import tiles

_FEWEST_SPLIT_KEYS = 256  # Fewer don't repay the combine kernel.


class Tf32Forward(Forward):
    name = "tf32/forward"
    features = GENERAL
    limits = staticmethod(tiles.limits)

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        for tile in tiles.forward_tiles(call):
            blocks = call.batch * call.heads * query_tiles(call, tile.queries)
            room = (
                0 if "packed" in call.features else tile.blocks_per_sm * call.device.multiprocessors // blocks
            )
            count = min(room, keys_in_reach(call, tile.queries) // _FEWEST_SPLIT_KEYS) or 1
            for runs in combine_runs(call):
                yield KernelConfig(cls.name, tile, Split(count, fused_combine=count == 1, combine_runs=runs))

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        _, tile, split = config
        self._schedule = query_schedule(call, t, tile.queries)
        self._mask_map = map_masks(call, t, tile.queries, tile.keys)
        self._blocks, self._partials = split.num_splits * self._schedule.blocks, Partials(call, split)
        common = variant_defines(call, t)
        defines = (*common, *self._mask_map.defines, *tile_defines(tile))
        shared_bytes = tile.shared_bytes(call)
        self.variants = self._mask_map.variants | {
            "forward": Variant("tf32/forward.cu", 32 * tile.warps, shared_bytes, defines, starts_early=True)
        }
        if (
            split.num_splits > 1 or call.q_len <= MAX_DECODED_QUERIES
        ):  # A growing cache never stops to compile.
            self.variants["combine"] = combine_variant(split, common)

    def run(self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, outputs: bytes) -> None:
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        _workspace, split = self._partials.allocate()
        common = abi.SplitArguments(params, outputs, split)
        loaded["forward"].launch(
            self._blocks, abi.Tf32ForwardArguments(common, tile_map, self._schedule.packed)
        )
        self._partials.combine(loaded, common)
