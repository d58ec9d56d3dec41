"""Joins attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .._contract.call import accumulator_dtype
from .._contract.kinds import FLOAT_DTYPES
from .._contract.validation import reject


def merge_attention(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    layout: Literal["bhsd", "bshd"] = "bhsd",
) -> tuple[Tensor, Tensor]:
    """Return the `(out, lse)` that one attention() call over all the parts' keys would. Differentiable.

    Give sinks to one part only. Where a part's LSE is -inf, its output is not read.

    Args:
        outs: Each part's output, in `layout` or packed as (tokens, heads, dim); or one stack of them.
        lses: Each part's LSE, (B, H, Sq) or packed (H, tokens); or one stack of them.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    _check(outs, lses, layout)
    stacked = torch.stack(lses).to(accumulator_dtype(outs[0].dtype))
    # The shift cancels, so it needs no gradient. Rows with no key get a harmless one, not -inf - -inf.
    peak = stacked.detach().amax(0)
    empty = peak == -torch.inf
    peak = peak.masked_fill(empty, 0)
    weights = (stacked - peak).exp()
    total = weights.sum(0).masked_fill(empty, 1)
    weights = weights / total
    if outs[0].dim() == 3 or layout == "bshd":
        weights = weights.transpose(-1, -2)
    merged, *terms = (
        torch.where(weight == 0, 0, out) * weight
        for out, weight in zip(outs, weights[..., None])  # noqa: B905
    )
    for term in terms:
        merged = merged + term
    return merged.to(outs[0].dtype), (peak + total.log()).masked_fill(empty, -torch.inf)


def _parts(name: str, parts: object) -> list[Tensor]:
    if isinstance(parts, Tensor) and parts.dim() > 0:
        parts = parts.unbind()
    if not isinstance(parts, (list, tuple)):
        reject(name, type(parts).__name__, "a list or tuple of tensors")
    if not parts:
        reject(name, "none", "at least one part")
    for index, part in enumerate(parts):
        if not isinstance(part, Tensor):
            reject(f"{name}[{index}]", type(part).__name__, "a tensor")
        if part.dtype not in FLOAT_DTYPES:
            reject(f"{name}[{index}]", part.dtype, "float16, bfloat16, float32 or float64")
    return list(parts)


def _check(outs: list[Tensor], lses: list[Tensor], layout: str) -> None:
    if layout not in ("bhsd", "bshd"):
        reject("layout", repr(layout), "'bhsd' or 'bshd'")
    if len(lses) != len(outs):
        reject("lses", len(lses), f"one for each of the {len(outs)} outputs")
    first = outs[0]
    if first.dim() not in (3, 4):
        reject("outs[0]", f"shape {tuple(first.shape)}", "rank 4, or rank 3 for packed sequences")
    rows = tuple(first.shape[:-1])
    if first.dim() == 3 or layout == "bshd":
        rows = (*rows[:-2], rows[-1], rows[-2])
    for index, (out, lse) in enumerate(zip(outs, lses)):  # noqa: B905 (older Dynamo has no strict zip)
        if out.shape != first.shape:
            reject(f"outs[{index}]", f"shape {tuple(out.shape)}", f"outs[0]'s shape, {tuple(first.shape)}")
        if out.dtype != first.dtype:
            reject(f"outs[{index}]", out.dtype, f"outs[0]'s dtype, {first.dtype}")
        if lse.shape != rows:
            reject(f"lses[{index}]", f"shape {tuple(lse.shape)}", f"shape {rows} (layout is {layout!r})")
        for name, part in (("outs", out), ("lses", lse)):
            if part.device != first.device:
                reject(f"{name}[{index}]", f"one on {part.device}", f"a tensor on {first.device}")
