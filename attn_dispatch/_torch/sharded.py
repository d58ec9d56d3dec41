"""attention() on DTensors. Rows and heads are independent, so each rank attends to its own shard.

Importing this module is slow, so it waits until a DTensor comes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._contract.arguments import AXES, Options, Tensors
from .._contract.errors import UnsupportedError
from .._contract.layout import dense_strides
from .._contract.validation import reject

Axes = dict[str, int]  # Where a tensor has its "batch" and its "heads", if it differs along them.

_OF_KEYS = ("k", "v", "k_scale", "v_scale")
_BY_KEY_HEAD = (*_OF_KEYS, *(name for name, axes in AXES.items() if "Hkv" in axes))
_CUTS = {"B": "batch", "H": "heads", "Hkv": "heads"}


def on_shards(
    attend: Callable[[Tensors, Options], Sequence[Tensor]], t: Tensors, options: Options
) -> list[Tensor]:
    """Return the output, and the LSE if it was asked for, sharded as q is. The other tensors follow q."""
    if not isinstance(t.q, DTensor):
        reject("q", "a plain tensor", "a DTensor, since another argument is one")
    if options.score_mod or options.mask_mod:  # They would get each shard's own `b` and `h`.
        raise UnsupportedError(
            "score_mod and mask_mod take no DTensors; call attention() on the local shards"
        )
    axes = _axes(t, options)
    sharding = _Sharding(t.q, axes["q"])
    heads, kv_heads = t.q.shape[axes["q"]["heads"]], t.k.shape[axes["k"]["heads"]]
    head_shard, head_shards = sharding.position("heads")
    if heads % head_shards:
        reject("q", f"{heads} heads", f"a multiple of the {head_shards} shards")

    def local(name: str, x: Tensor | None) -> Any:
        if x is None or name == "out":
            return None
        if name == "seed":  # A mask is drawn from local coordinates, and would repeat in every shard.
            return x + sharding.position("batch", "heads")[0]
        own = {cut: axis for cut, axis in axes[name].items() if -axis <= x.dim() and x.shape[axis] != 1}
        if name in _BY_KEY_HEAD and "heads" in own and kv_heads % head_shards:  # Ranks share a key head.
            axis, copies = own.pop("heads"), math.lcm(kv_heads, head_shards) // kv_heads
            share = kv_heads * copies // head_shards
            mine = (torch.arange(share, device=x.device) + head_shard * share) // copies
            return sharding.local(name, x, own).index_select(axis, mine)
        return sharding.local(name, x, own)

    out, lse, *_ = attend(Tensors(*[local(name, getattr(t, name)) for name in Tensors._fields]), options)
    results = [(out, axes["q"]), (lse, axes["lse"])] if options.return_lse else [(out, axes["q"])]
    return [sharding.whole(*result) for result in results]


def _axes(t: Tensors, options: Options) -> dict[str, Axes]:
    """Axes count from the end, as in broadcasting."""
    packed = t.cu_seqlens_q is not None
    dense = {"batch": -4, "heads": -2 if options.layout == "bshd" else -3}
    keys = {"heads": -2} if t.cu_seqlens_k is not None else dense
    return {
        "q": {"heads": -2} if packed else dense,
        "lse": {"heads": -2} if packed else {"batch": -3, "heads": -2},
        **dict.fromkeys(_OF_KEYS, keys if t.block_table is None else {"heads": keys["heads"]}),
        **{
            name: {_CUTS[axis]: place - len(axes) for place, axis in enumerate(axes) if axis in _CUTS}
            for name, axes in AXES.items()
        },
    }


class _Sharding:
    """What each dimension of the mesh cuts, according to q: "batch", "heads" or nothing."""

    def __init__(self, q: DTensor, axes: Axes) -> None:
        self._mesh, self._sizes = q.device_mesh, {cut: q.shape[axis] for cut, axis in axes.items()}
        self._cuts: list[str | None] = []
        for placement in q.placements:
            found = [cut for cut, axis in axes.items() if placement == Shard(axis + q.dim())]
            if not (found or placement.is_replicate() or placement.is_partial()):
                expected = f"one that is sharded over {' or '.join(axes)}"
                reject(
                    "q", placement, f"{expected} (context_parallel_attention() takes shards of the length)"
                )
            self._cuts.append(found[0] if found and self._sizes[found[0]] != 1 else None)

    def position(self, *cuts: str) -> tuple[int, int]:
        """Return this rank's number among the shards that these cuts make, and how many there are."""
        number, count = 0, 1
        for dim, cut in enumerate(self._cuts):
            if cut in cuts:
                number = number * self._mesh.size(dim) + self._mesh.get_local_rank(dim)
                count *= self._mesh.size(dim)
        return number, count

    def local(self, name: str, x: Any, axes: Axes) -> Tensor:
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self._mesh, [Replicate()] * self._mesh.ndim)
        if x.device_mesh != self._mesh:
            reject(name, f"one on {x.device_mesh}", f"a DTensor on q's mesh, {self._mesh}")
        x = x.redistribute(self._mesh, self._placements(x, axes, Replicate()))
        shard: Tensor = x.to_local(grad_placements=self._placements(x, axes, Partial()))
        return shard

    def whole(self, x: Tensor, axes: Axes) -> Tensor:
        shape = list(x.shape)
        for cut, axis in axes.items():
            shape[axis] = self._sizes[cut]
        placements = self._placements(x, axes, Replicate())
        return DTensor.from_local(
            x, self._mesh, placements, shape=torch.Size(shape), stride=dense_strides(x, shape)
        )

    def _placements(self, x: Tensor, axes: Axes, shared: Placement) -> list[Placement]:
        """`shared` is for a cut that the tensor does not have, so that several shards read all of it."""
        return [
            Replicate() if cut is None else Shard(axes[cut] + x.dim()) if cut in axes else shared
            for cut in self._cuts
        ]
