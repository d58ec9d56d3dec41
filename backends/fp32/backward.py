"""The backward pass over tiles of keys, with the kernels before and after its main one."""

from collections.abc import Iterator

from .._core import Call, Gradients, KernelConfig, Tensors
from ..kernels import abi, functions
from ..kernels.family import GENERAL, Backward, Kernels, Results, Shapes
from ..kernels.gradients import EVEN_WAVES, BackwardLayout, BiasGradient, group_splits
from ..kernels.mask_map import map_masks
from ..kernels.params import DTYPE_CODES, for_width, round_up, variant_defines
from ..kernels.schedule import key_schedule
from .tiles import BACKWARD, COLUMN_MULTIPLE, Tile, query_panel


class Fp32Backward(Backward):
    name = "fp32/backward"
    features = GENERAL

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        tile = for_width(BACKWARD, max(call.head_dim, call.value_dim))
        for split in group_splits(call, tile.owned, EVEN_WAVES * tile.blocks_per_sm):
            yield KernelConfig(cls.name, tile, split)

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        tile = config.tile
        self._deterministic = "deterministic" in call.features
        self._depth = round_up(call.head_dim, COLUMN_MULTIPLE)
        by_key = key_schedule(call, tile.owned, config.split.group_splits)
        self._layout = BackwardLayout(call, t, tile.walked, by_key, self._depth)
        self._mask_map = map_masks(call, t, tile.walked, tile.owned)

        shared = (
            *variant_defines(call, t),
            *self._mask_map.defines,
            *functions.backward_defines(call, t),
            ("BLOCK_QUERIES", tile.walked),
            ("BLOCK_KEYS", tile.owned),
        )
        main = (*shared, ("ATOMIC_DQ", not self._deterministic))
        widths = (call.head_dim, call.value_dim, query_panel(tile, call.head_dim))
        self.variants = self._mask_map.variants | {
            **self._layout.variants(shared),
            "backward": tile.variant("backward", main, *widths),
        }
        # The kernels that own queries see the same tiles from the other side.
        turned = Tile(tile.walked, tile.owned, warps=4)
        if self._deterministic:
            self.variants["queries"] = turned.variant("backward_queries", shared, call.head_dim)
        self._bias = None
        if t.bias is not None and "bias_grad" in call.features:
            self._bias = BiasGradient(call, t.bias, tile.walked, tile.owned)
            defines = (*shared, ("BIAS_GRADIENT_DTYPE", DTYPE_CODES[self._bias.dtype]))
            self.variants["bias"] = turned.variant("backward_bias", defines)

    def run(
        self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, results: Results
    ) -> Gradients:
        by_query, by_key, lse = self._layout.by_query, self._layout.by_key, results.lse
        d_q_sums = None if self._deterministic else lse.new_zeros((*lse.shape, self._depth))
        buffers = self._layout.allocate(tensors, shapes, results, d_q_sums)
        _kinds, tile_map = self._mask_map.run(loaded, tensors, params)
        owning_queries = abi.BackwardArguments(params, buffers.packed, tile_map, by_query.packed)
        owning_keys = abi.BackwardArguments(params, buffers.packed, tile_map, by_key.packed)
        loaded["prepare"].launch(by_query.blocks, owning_queries)
        loaded["backward"].launch(by_key.blocks, owning_keys)
        if d_q_sums is None:
            loaded["queries"].launch(by_query.blocks, owning_queries)
        else:
            # Undoes the order of columns in which the kernel's atomic adds are contiguous.
            buffers.d_q.unflatten(3, (-1, 8, 4)).copy_(d_q_sums.unflatten(3, (-1, 4, 8)).mT)
        del d_q_sums

        d_bias = self._bias.run(loaded, owning_queries) if self._bias else None
        grads = self._layout.gradients(loaded, shapes, buffers, d_bias)
        return grads._replace(q=grads.q[..., : tensors.q.shape[3]])
