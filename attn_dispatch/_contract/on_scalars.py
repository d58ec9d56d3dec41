"""For the reference: calls a user's own score_mod or mask_mod on each score, with no tracing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")


def on_each_score(
    function: Callable[..., Any], scores: Tensor, visible: Tensor, first_row: int, positions: Tensor
) -> Tensor:
    """Return `function(score, b, h, p, j)` for scores (B, H, Sq, Sk) at positions (B or 1, 1, Sq, 1)."""
    if not scores.numel():
        return scores
    b, h, _, j = (torch.arange(size, device=scores.device) for size in scores.shape)

    def on_one(score: Tensor, seen: Tensor, *indices: Tensor) -> Tensor:
        with _Wide(scores.dtype, seen) as mode:
            result = mode.latest(function(score, *indices))
        return torch.as_tensor(result, dtype=scores.dtype if isinstance(result, float) else None).to(j.device)

    mapped: Any = on_one
    for axes in ((None, None, None, 0), (None, None, 0, None), (None, 0, None, None), (0, None, 0, None)):
        mapped = torch.vmap(mapped, (0, 0, *axes))
    p = positions[:, 0, :, 0].expand(len(b), -1)
    result: Tensor = mapped(scores, visible.expand(scores.shape), b + first_row, h, p, j)
    return result


class _Wide(TorchFunctionMode):
    """Gives operations the contract's types, clamps indices, and lets no gradient leave a hidden score.

    Operations get copies of their operands, so one that works in place is noted and followed here.
    """

    def __init__(self, dtype: torch.dtype, seen: Tensor) -> None:
        super().__init__()
        self._dtype, self._seen = dtype, seen
        self._overwritten: dict[Tensor, Tensor] = {}

    def latest(self, x: Any) -> Any:
        return self._overwritten.get(x, x) if isinstance(x, Tensor) else x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        original, args = args[:1], tree_map(self.latest, args)
        given, name = (args, tree_map(self.latest, kwargs or {})), function.__name__
        if not any(
            isinstance(x, Tensor) and torch._C._functorch.is_batchedtensor(x) for x in tree_leaves(given)
        ):
            return function(*args, **given[1])
        if name == "__getitem__":
            return self._widened(_element(*args))
        args, kwargs = tree_map_only(Tensor, self._operand, given)
        if name.startswith(("clamp", "clip")) and not name.endswith("_") and args[0].is_floating_point():
            return _clamp(*args[:1], *[None] * (name == "clamp_max"), *args[1:], **kwargs)
        result = function(*args, **kwargs)
        if args and result is args[0] and result.dtype == original[0].dtype:  # In place, or a needless cast.
            if name.endswith("_"):
                self._overwritten[original[0]] = result
            return original[0]
        is_narrow = isinstance(result, Tensor) and result.is_floating_point() and result.dtype != self._dtype
        if is_narrow and name not in _CASTS and "dtype" not in kwargs:  # It has torch's default dtype.
            kind = float if name == "where" else Tensor
            args = tree_map(
                lambda x: torch.as_tensor(x, dtype=self._dtype) if isinstance(x, kind) else x, args
            )
            result = function(*args, **kwargs)
        return self._widened(result) if isinstance(result, Tensor) else result

    def _operand(self, x: Tensor) -> Tensor:
        x = self._widened(x)
        is_trained = x.is_floating_point() and torch.is_grad_enabled()
        return torch.where(self._seen, x, x.detach()) if is_trained else x.clone()

    def _widened(self, x: Tensor) -> Tensor:
        return x if x.dtype == torch.bool else x.to(self._dtype if x.is_floating_point() else torch.int64)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """At a bound, the gradient goes to `x` alone. torch's releases differ in that."""
    x = x if min is None else torch.where((x >= min) | x.isnan(), x, min)
    return x if max is None else torch.where((x <= max) | x.isnan(), x, max)


def _element(table: Tensor, index: Any) -> Tensor:
    given = list(index) if isinstance(index, tuple) else [index]
    if dots := [place for place, each in enumerate(given) if each is Ellipsis]:
        given[dots[0] : dots[0] + 1] = [slice(None)] * (table.dim() + 1 - len(given))
    table = table[tuple(each if isinstance(each, slice) else slice(None) for each in given)]

    def inside(index: Any, size: int) -> Tensor:
        i = torch.as_tensor(index, device=table.device)
        return torch.where(i < 0, i + size, i).clamp(0, size - 1)

    indices = [
        None if isinstance(i, slice) else inside(i, n) for i, n in zip(given, table.shape, strict=False)
    ]
    element: Tensor = torch.ops.aten.index(table, indices) if any(i is not None for i in indices) else table
    return element
