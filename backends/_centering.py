"""Gives another library's half-precision backward pass the keys less their mean, which keeps dQ accurate.

`key_mean` explains why. The LSE is shifted as the scores are, so the gradients' true values stay the same.
"""

import torch
from torch import Tensor

from ._core import Call, Gradients, Plan, Tensors, empty_dense, key_mean, unexpanded
from ._packing import unseen_keys
from ._spans import padding_of

# A larger shift would cancel too many of the LSE's 24 bits.
_LARGEST_SHIFT = 2**12


def can_center(call: Call) -> bool:
    """Softcap is not invariant to a shift. Rows of dS don't sum to zero if the output covers more keys."""
    return call.training and call.dtype.itemsize == 2 and not call.softcap and not call.options.given_results


class CenteredPlan(Plan):
    def __init__(self, call: Call, inner: Plan) -> None:
        self._call, self._inner = call, inner

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self._inner.forward(tensors)

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        call, t = self._call, tensors
        mean = key_mean(t.k, _unseen(call, t)).to(call.dtype).float()
        # Both factors are half-precision values, so TF32 would not round them.
        q = t.q.to(torch.float32, memory_format=torch.contiguous_format)
        shift = (q.view(*t.k.shape[:2], -1, q.shape[3]) @ mean.mT).mul_(call.scale).nan_to_num_(0, 0, 0)
        del q
        is_safe = torch.linalg.vector_norm(shift, torch.inf, dim=2, keepdim=True) < _LARGEST_SHIFT
        mean, shift = mean.mul_(is_safe), shift.mul_(is_safe).view(lse.shape)
        t = t._replace(k=torch.sub(t.k, mean.to(call.dtype), out=empty_dense(t.k)))
        grads = self._inner.backward(t, out, lse - shift, saved, d_out, d_lse)

        # With sinks or a gradient of the LSE, a row of dS has a true sum, which dQ needs times the mean.
        keyless, row_sums = lse == -torch.inf, d_lse
        if t.sinks is not None:
            minus_delta = -(d_out.float() * out).sum(-1)
            share = (t.sinks.float()[:, None] - lse).exp_().masked_fill_(keyless, 0)
            d_sinks = share.mul_(minus_delta if d_lse is None else minus_delta + d_lse)
            row_sums = -d_sinks if d_lse is None else d_lse - d_sinks
            grads = grads._replace(sinks=d_sinks.sum((0, 2)))  # The kernel's came from the shifted LSE.
        if row_sums is not None:
            by_head = mean.repeat_interleave(call.heads // call.kv_heads, 1)
            grads.q.addcmul_(row_sums.masked_fill(keyless, 0)[..., None], by_head, value=call.scale)
        return grads


def _unseen(call: Call, t: Tensors) -> Tensor | None:
    """Return which keys no query of their row sees, as (B or 1, 1, Sk, 1). They may hold anything."""
    if "packed" in call.features:
        return unseen_keys(call, t).view(1, 1, -1, 1)
    unseen = padding_of(call, t)
    if t.mask is not None:
        masked = unexpanded(t.mask).view(torch.uint8).amax((1, 2), keepdim=True) == 0
        unseen = masked.expand(-1, -1, -1, call.kv_len) if unseen is None else unseen | masked
    return None if unseen is None else unseen.mT
