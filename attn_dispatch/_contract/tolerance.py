"""How far from float64 a result may be. It must pass two tests.

- Each row, such as one query's output or one key's gradient, is within what rounding leaves in that row, or
  within a multiple of plain PyTorch's error there. This sees a small error in small rows.
- The tensor's largest error is within a multiple of plain PyTorch's largest, plus rounding. This bounds the
  rows whose scores are so large that the first test allows anything. It is not for 8-bit products.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .noise import Precision
from .reference import DIFFERENTIABLE, Arguments, Results, reference, run

# How many times the error of plain PyTorch in the same dtype a result may have.
OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3
# The noise counts an epsilon for each rounding, whose real deviation is about a fifth of that.
_NOISE_FACTOR = 1.25
_LARGEST_REAL_SCORE = 1000


class Verdict(NamedTuple):
    error: float
    allowed: float
    row: tuple[int, ...] = ()  # Empty for the tensor as a whole.

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        where = f" in row {self.row}" if self.row else ""
        return f"off by {self.error:.3g}{where}, allowed {self.allowed:.3g}"


def judge(
    actual: Results,
    arguments: Arguments,
    d_out: Tensor | None = None,
    d_lse: Tensor | None = None,
    in_8_bits: bool = False,
    latent: bool = False,
) -> dict[str, Verdict]:
    """Return each result's error against float64 beside what is allowed, where it does worst.

    With `latent`, the values are the keys' first columns, and the keys' gradient includes theirs.
    """
    dtype = arguments["q"].dtype

    def computed(compute: torch.dtype, d_out: Tensor | None, d_lse: Tensor | None, **extra: Any) -> Results:
        leaves = {
            name: (x.double() if compute == torch.float64 else x).detach().requires_grad_()
            for name in DIFFERENTIABLE
            if (x := arguments.get(name)) is not None and x.requires_grad
        }
        if latent:
            leaves["v"] = leaves["k"][..., : arguments["v"].shape[-1]]
        return run(lambda **given: reference(compute, **given), arguments | leaves | extra, d_out, d_lse)

    exact, plain = computed(torch.float64, d_out, d_lse), computed(dtype, d_out, d_lse)
    precision = Precision.of(
        dtype, arguments.get("k_scale") is not None, arguments.get("softcap") or 0, in_8_bits
    )
    variance = computed(torch.float64, d_out, d_lse, finish=precision.variances)
    drift: Results = {}
    if d_out is not None:
        # Every fused backward pass reads the rounded output. An error in a row's sum of out * d_out acts
        # exactly as a gradient of its LSE does.
        shift = (exact["out"] * d_out).norm(dim=-1) * _rounding(dtype)
        swapped = "cu_seqlens_q" in arguments or arguments.get("layout") == "bshd"
        drift = computed(torch.float64, torch.zeros_like(d_out), shift.mT if swapped else shift)

    rounding = _rounding(dtype)
    if dtype.itemsize > 2:
        # A score's last bit is a relative error in its exponential. Rows that a bias masks don't count.
        rounding += torch.finfo(dtype).eps * _largest(exact["lse"][exact["lse"].abs() < _LARGEST_REAL_SCORE])

    verdicts = {}
    for name, result in actual.items():
        if result.shape != exact[name].shape:
            verdicts[name] = Verdict(torch.inf, 0)
            continue
        factor = GRADIENT_FACTOR if name.startswith("d_") else OUTPUT_FACTOR
        errors, size = _errors(result, exact[name]), exact[name].nan_to_num(posinf=0, neginf=0)
        excused = factor * _errors(plain[name], exact[name]).nan_to_num(nan=0, posinf=torch.inf)
        allowed = _largest(excused) + _largest(size) * max(rounding, _rounding(result.dtype))
        allowed += _underflow(result.dtype) + (_largest(drift[name]) if name.startswith("d_") else 0)
        whole = Verdict(_largest(errors), allowed)

        stored = (size * torch.finfo(result.dtype).eps) ** 2 + _underflow(result.dtype) ** 2
        noise = _NOISE_FACTOR * (variance[name] + stored).sqrt()
        if name not in ("lse", "d_sinks"):  # Those have one number for each row.
            errors, noise, excused = (x.norm(dim=-1) for x in (errors, noise, excused))
        row = _worst_row(errors, torch.maximum(noise, excused))
        is_worse = row.error * whole.allowed <= whole.error * row.allowed
        verdicts[name] = whole if is_worse and not in_8_bits else row
    return verdicts


def _worst_row(errors: Tensor, allowed: Tensor) -> Verdict:
    if not errors.numel():
        return Verdict(0, 1)
    # argmax takes NaN for the largest.
    index = np.unravel_index(int((errors / allowed).argmax()), errors.shape)
    row = tuple(int(i) for i in index)
    return Verdict(float(errors[row]), float(allowed[row]), row)


def _rounding(dtype: torch.dtype) -> float:
    # Half-precision results are rounded once, from float32. Wider ones also carry the error of their own
    # sums and exponentials, whose order and method differ from plain PyTorch's.
    return torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 32)


def _underflow(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, 1e-37)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _errors(result: Tensor, exact: Tensor) -> Tensor:
    """Return the differences: 0 between equal infinities, and NaN, which passes nothing, for NaN."""
    return torch.where(result == exact, 0, result.double() - exact).abs()
