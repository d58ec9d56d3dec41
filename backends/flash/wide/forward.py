"""The wide kernels' variants, and the choice between reading the values apart or with the keys."""

from collections.abc import Callable

from ..._core import Call, Tensors
from ...jit.compiler import Variant
from ...kernels.combine import fold_variant, merge_variant
from ...kernels.params import broadcast_strides, variant_defines
from ...kernels.passes import LATENT, ForwardPass, Kernels
from ...kernels.split import MAX_QUERIES, SplitForward, SplitKernel
from ..sizes import WIDEST_HEAD
from .prefix import PrefixForward, shares_prefix
from .tiled import TiledForward
from .tiles import STRETCH_KEYS, WideTile

TileChoice = Callable[[Call, Tensors, bool], WideTile]

# A part's results are float32, so saving them takes about as long as reading two keys for each row.
_LEAST_KEYS_FOR_ROW, _LEAST_KEYS = 2, 64
# In the order of csrc/wide/item.cuh's Sharing.
_SHARINGS = (SplitForward, TiledForward, PrefixForward)


def wide_pass(choose: TileChoice, call: Call, t: Tensors) -> ForwardPass:
    apart = _pass(choose(call, t, False), call, t, latent=False)
    if call.training or call.head_dim <= WIDEST_HEAD or call.value_dim > call.head_dim:
        return apart
    return LatentOrApart(_pass(choose(call, t, True), call, t, latent=True), apart, t)


def _sharing(call: Call) -> Callable[[Call, Tensors, SplitKernel], ForwardPass]:
    if call.q_len > MAX_QUERIES or not call.features.isdisjoint({"kv_indices", "batch_invariant"}):
        return TiledForward
    return PrefixForward if shares_prefix(call) else SplitForward


def _pass(tile: WideTile, call: Call, t: Tensors, latent: bool) -> ForwardPass:
    sharing, invariant = _sharing(call), "batch_invariant" in call.features
    shared = variant_defines(call, t)
    walk = (("LISTED", t.kv_indices is not None), ("STRETCH_KEYS", STRETCH_KEYS * invariant))
    own = {
        "BLOCK_ROWS": tile.rows,
        "TILE_KEYS": tile.keys,
        "STAGES": tile.stages,
        "BLOCKS_PER_SM": tile.resident,
        "WORK_DIVISION": _SHARINGS.index(sharing),
        "LATENT": latent,
    }
    variant = Variant(
        tile.source,
        32 * tile.warps,
        tile.shared_bytes,
        (*shared, *walk, *own.items()),
        starts_early=True,
        arch_specific="wgmma" in tile.source,
    )
    merge = (
        fold_variant((*shared, *walk)) if invariant else merge_variant(call, shared, sharing is PrefixForward)
    )
    min_keys = max(_LEAST_KEYS_FOR_ROW * tile.rows, _LEAST_KEYS)
    kernel = SplitKernel(
        variant, merge, tile.rows, 1, tile.resident, tile.keys, min_keys, may_fuse_merge=False
    )
    return sharing(call, t, kernel)


class LatentOrApart(ForwardPass):
    """Reads the values with the keys, if they are the keys' first columns.

    A plan is kept by shapes and strides, and tensors that have those may or may not share their memory. So
    both kernels are loaded, and each run compares the addresses.
    """

    def __init__(self, latent: ForwardPass, apart: ForwardPass, t: Tensors) -> None:
        self._latent, self._apart = latent, apart
        self._has_same_strides = broadcast_strides(t.k)[:3] == broadcast_strides(t.v)[:3]
        self.variants = apart.variants | {LATENT: latent.variants["split"]}

    def resized(self, call: Call, tensors: Tensors) -> ForwardPass | None:
        latent, apart = self._latent.resized(call, tensors), self._apart.resized(call, tensors)
        return LatentOrApart(latent, apart, tensors) if latent and apart else None

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        if self._has_same_strides and tensors.k.data_ptr() == tensors.v.data_ptr():
            self._latent.run({"split": loaded[LATENT], "merge": loaded["merge"]}, tensors, params, outputs)
        else:
            self._apart.run(loaded, tensors, params, outputs)
