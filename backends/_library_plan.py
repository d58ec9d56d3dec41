"""What the plans for other libraries' kernels have in common."""

from abc import abstractmethod

from torch import Tensor

from ._core import Call, Gradients, Plan, Tensors


class LibraryPlan(Plan):
    """Its forward pass saves nothing but the output and the LSE, and the LSE gets no gradient."""

    def __init__(self, call: Call) -> None:
        self._call = call

    @abstractmethod
    def gradients(self, tensors: Tensors, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients: ...

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        return self.gradients(tensors, out, lse, d_out)
