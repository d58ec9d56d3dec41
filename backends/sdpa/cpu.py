"""torch's fused CPU kernel. What it lacks in masking is folded into its one additive mask."""

import math

import torch
from torch import Tensor

from attn_dispatch._arguments import Gradients, Tensors
from attn_dispatch._backend import Plan, Support
from attn_dispatch._call import Call
from attn_dispatch._layout import unexpanded

from .._known_faults import CPU_KERNEL, TORCH_VERSION, known_faults

SUPPORT = Support(
    features=("causal", "window", "offset", "empty_rows", "mask", "bias", "gqa", "lse", "deterministic"),
    backward=True,
    alignment=1,
)

# An additive mask is quadratic in length, so only one of bounded size is built.
_MAX_MASK_ELEMENTS = 2**24


def _is_plain_causal(call: Call) -> bool:
    return call.left is None and call.right == 0 and call.q_offset == 0


def _needs_band(call: Call) -> bool:
    return (call.left is not None or call.right is not None) and not _is_plain_causal(call)


def declines(call: Call, t: Tensors) -> list[str]:
    shapes = [unexpanded(tensor).shape for tensor in (t.mask, t.bias) if tensor is not None]
    if _needs_band(call):
        shapes.append(torch.Size((1, 1, call.q_len, call.kv_len)))
    reasons = known_faults(CPU_KERNEL, TORCH_VERSION, call)
    if shapes and math.prod(torch.broadcast_shapes(*shapes)) > _MAX_MASK_ELEMENTS:
        reasons.append(f"would need an additive mask of over {_MAX_MASK_ELEMENTS} elements")
    if "lse" in call.features and call.features & {"mask", "bias", "empty_rows"}:
        reasons.append("gives a query that sees no key an LSE of 0")
    if call.training and "bias" in call.features:
        reasons.append("loses the gradient of a row whose bias is finfo.min throughout")
    return reasons


class CpuPlan(Plan):
    def __init__(self, call: Call) -> None:
        self._call = call
        self._causal = _is_plain_causal(call)

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            *tensors[:3], 0.0, self._causal, attn_mask=self._additive_mask(tensors), scale=self._call.scale
        )
        return out, lse, None

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        # The kernel sums gradients in the tensors' own dtype, and the contract asks for float32.
        call, wide = self._call, self._call.accumulator_dtype
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(tensor.to(wide) for tensor in (d_out, *tensors[:3], out)),
            lse,
            0.0,
            self._causal,
            attn_mask=self._additive_mask(tensors),
            scale=call.scale,
        )
        return Gradients(*(grad.to(call.dtype) for grad in grads))

    def _additive_mask(self, t: Tensors) -> Tensor | None:
        call = self._call
        visible = None if t.mask is None else unexpanded(t.mask)
        if _needs_band(call):
            assert call.q_offset is not None
            keys, queries = (torch.arange(size, device="cpu") for size in (call.kv_len, call.q_len))
            ahead = (keys - queries[:, None] - call.q_offset)[None, None]
            low, high = None if call.left is None else -call.left, call.right
            band = ahead == ahead.clamp(low, high)
            visible = band if visible is None else visible & band
        if t.bias is not None:
            additive = unexpanded(t.bias).to(call.accumulator_dtype)
        elif visible is not None:
            additive = torch.zeros((), dtype=call.accumulator_dtype, device="cpu")
        else:
            return None
        if visible is not None:
            additive = torch.where(visible, additive, -torch.inf)
        return additive.expand(-1, -1, -1, call.kv_len).contiguous()
