"""Half-precision training on the CPU, computed in float32.

A backward pass that takes delta = rowsum(dO * O) from the rounded output gives an inaccurate dQ where keys
have a large part in common. So the forward pass saves the next eight bits of each element of the output.
"""

import math

import torch
from torch import Tensor

from .._core import STATISTICS, Call, Gradients, Plan, Tensors, saved_form


class WidenedPlan(Plan):
    """Runs `inner`, which is a plan for the same call in float32."""

    saves_rounding_error = True

    def __init__(self, call: Call, inner: Plan) -> None:
        self._dtype, self._inner = call.dtype, inner
        self._form = saved_form(call.out_shape[:3], call.value_dim, call.dtype)
        # Of the float32 bits that rounding drops, this many lie below the eight that are saved.
        self._shift = int(math.log2(torch.finfo(call.dtype).eps / torch.finfo(torch.float32).eps)) - 8

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        exact, lse, _ = self._inner.forward(_in_float32(tensors))
        out, saved = exact.to(self._dtype), exact.new_empty_strided(*self._form).zero_()
        # Floats of one sign are ordered as their bits are, so this difference counts float32's last places.
        error = exact.view(torch.int32).sub_(out.float().view(torch.int32))
        _errors_in(saved, out.shape[3]).copy_(error.bitwise_right_shift_(self._shift).clamp_(-128, 127))
        return out, lse, saved

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        assert saved is not None
        exact = out.float()
        exact.view(torch.int32).add_(_errors_in(saved, out.shape[3]), alpha=1 << self._shift)
        grads = self._inner.backward(_in_float32(tensors), exact, lse, None, d_out, d_lse)
        return Gradients(*(grad.to(self._dtype) for grad in grads[:3]))


def _in_float32(t: Tensors) -> Tensors:
    return t._replace(q=t.q.float(), k=t.k.float(), v=t.v.float())


def _errors_in(saved: Tensor, value_dim: int) -> Tensor:
    """View the saved tensor's spare planes as one int8 for each element of the output."""
    by_head = saved[STATISTICS:].permute(1, 2, 0, 3).flatten(2)
    by_head = by_head if by_head.stride(2) == 1 else by_head.contiguous()
    return torch.unflatten(by_head.view(torch.int8), 2, (saved.shape[3], -1))[..., :value_dim]
