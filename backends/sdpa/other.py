"""torch's public SDPA, for ROCm, XPU, MPS and other devices whose private operators we do not call.

It returns no LSE and has no separate backward operator, so a backward pass recomputes it under autograd.
"""

import functools

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .. import _additive
from .._core import Call, Device, Gradients, Plan, Support, Tensors, own_autograd
from .._library_plan import LibraryPlan
from .._spans import PER_ROW
from .padded import MaskedPlan

# Not torch.nn.functional's name for it, which a program may have pointed back at this library.
_sdpa = torch._C._nn.scaled_dot_product_attention

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MASKED = ("window", "offset", "empty_rows", "mask", "bias", *PER_ROW)
# On these, torch tells whether it has a fused kernel for a call. Apple's has no backward pass.
_ANSWERING = ("hip", "xpu")


@functools.cache
def support(device: Device) -> Support:
    if device.type in _ANSWERING:
        return Support(dtypes=_DTYPES, features=("causal", "gqa", "value_dim", *_MASKED), backward=True)
    return Support(dtypes=_DTYPES, features=("causal", "gqa", *(_MASKED if device.type == "mps" else ())))


def declines(call: Call, t: Tensors) -> list[str]:
    if call.device.type in _ANSWERING and not _is_fused(call):
        return ["torch has no fused kernel for it on this device"]
    return _additive.too_wide(call, t)


def prepare(call: Call) -> Plan:
    return _TorchPlan(call) if call.features.isdisjoint(_MASKED) else MaskedPlan(call, _TorchPlan)


def _is_fused(call: Call) -> bool:
    def rows(width: int, grad: bool) -> Tensor:
        return torch.empty(1, 1, 16, width, dtype=call.dtype, device=call.torch_device, requires_grad=grad)

    q, v = rows(call.head_dim, call.training), rows(call.value_dim, call.training)
    mask = None if call.features.isdisjoint(_MASKED) else rows(16, False)
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(q, q, v, mask, is_causal=mask is None and call.right == 0)
    return SDPBackend(choice) != SDPBackend.MATH


class _TorchPlan(LibraryPlan):
    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        unused_lse = self._call.new_lse().zero_() if self._call.training else None
        return self._attend(tensors), unused_lse, None

    def gradients(self, tensors: Tensors, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
        with own_autograd():
            q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
            again = self._attend(tensors._replace(q=q, k=k, v=v))
            return Gradients(*torch.autograd.grad(again, (q, k, v), d_out))

    def _attend(self, t: Tensors) -> Tensor:
        call, (q, k, v), additive, keyless = self._call, t[:3], None, None
        if t.mask is not None or t.bias is not None:
            with torch.no_grad():
                additive = _additive.build(call, t, _additive.shape(call, t), call.dtype)
            # Kernels differ in what they give a query that sees no key, so they never meet one.
            keyless = additive.amax(3, keepdim=True) == -torch.inf
            additive = additive.masked_fill(keyless, 0)
        # Not all of these kernels support GQA. With a single query, a group's heads can pass as queries.
        group = call.heads // call.kv_heads
        if call.q_len == 1 and call.right is None and (additive is None or additive.shape[1] == 1):
            q = q.reshape(-1, call.kv_heads, group, call.head_dim)
        elif group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        out = _sdpa(q, k, v, additive, is_causal=call.right == 0, scale=call.scale).reshape(call.out_shape)
        return out if keyless is None else out.masked_fill(keyless, 0)
