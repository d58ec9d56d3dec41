"""One pair of xformers' operators, checked once and then applied without its per-call dispatch."""

from typing import Any

from torch import Tensor

from .. import _torch_kernels as kernels
from .._core import Call, Gradients, Tensors
from .._library_plan import LibraryPlan
from . import library


class OperatorPlan(LibraryPlan):
    def __init__(self, call: Call, flash: bool) -> None:
        super().__init__(call)
        self._flash = flash
        xformers = library.load()
        self._common = xformers.common
        module = xformers.flash if flash else xformers.cutlass
        self._forward_op, self._backward_op = module.FwOp, module.BwOp

    def _check(self, t: Tensors, mask: Any) -> None:
        """Raise if xformers itself refuses either pass."""
        inputs = self._common.Inputs(*(x.transpose(1, 2) for x in t[:3]), mask, scale=self._call.scale)
        for operator in (self._forward_op, self._backward_op)[: 1 + self._call.training]:
            if reasons := operator.not_supported_reasons(inputs):
                raise RuntimeError(f"xformers' {operator.NAME} refuses the call: {'; '.join(reasons)}")

    def _forward(self, t: Tensors, mask: Any) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the LSE in the operator's own form."""
        out, context = self._forward_op.apply(self._inputs(t, mask), self._call.needs_lse)
        return out.transpose(1, 2), None if context is None else context.lse

    def _backward(self, t: Tensors, mask: Any, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
        out = out.transpose(1, 2)
        context = self._common.Context(lse=lse.contiguous(), out=out if self._flash else out.contiguous())
        grads = self._backward_op.apply(context, self._inputs(t, mask), d_out.transpose(1, 2))
        return kernels.gradients(self._call, t, grads.dq, grads.dk, grads.dv, grads.db)

    def _inputs(self, t: Tensors, mask: Any) -> Any:
        # FlashAttention takes grouped heads as they are, in both passes.
        rows = [x.transpose(1, 2) for x in t[:3]] if self._flash else kernels.token_major(self._call, t)
        return self._common.Inputs(*rows, mask, scale=self._call.scale)
