"""Dense calls, through one of xformers' AttentionBias classes or else an additive tensor."""

from typing import Any

from torch import Tensor

from .. import _torch_kernels as kernels
from .._core import Call, Gradients, Tensors
from . import library
from .operators import OperatorPlan


def _structured_mask(call: Call) -> Any:
    masks = library.load().attn_bias
    if "window" in call.features:
        return masks.LocalAttentionFromBottomRightMask(*kernels.window(call))
    if call.right is None:
        return None
    return masks.LowerTriangularMask() if call.q_offset == 0 else masks.LowerTriangularFromBottomRightMask()


class DensePlan(OperatorPlan):
    def __init__(self, call: Call, tensors: Tensors, flash: bool) -> None:
        super().__init__(call, flash)
        self._additive = not flash and kernels.needs_additive(call)
        self._mask = None if self._additive else _structured_mask(call)
        self._check(tensors, self._mask)

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        call = self._call
        mask = kernels.additive_mask(call, tensors) if self._additive else self._mask
        out, lse = self._forward(tensors, mask)
        if lse is not None and not self._flash:
            lse = lse[:, :, : call.q_len]
        elif lse is not None and "lse" in call.features:
            lse = kernels.mended_lse(call, out, lse)
        return out, lse, None

    def gradients(self, tensors: Tensors, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
        call, mask = self._call, self._mask
        if self._additive:
            mask = kernels.additive_mask(call, tensors).detach().requires_grad_("bias_grad" in call.features)
        return self._backward(tensors, mask, out, lse, d_out)
