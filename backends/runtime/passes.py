"""A plan made of our own kernels: a forward pass and perhaps a backward one, compiled together."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from attn_dispatch._arguments import Gradients, Tensors
from attn_dispatch._backend import Plan
from attn_dispatch._call import Call

from . import kernels
from .driver import Kernel
from .kernels import Variant
from .params import ForwardOutputs, input_packer, pack_problem

# A pass names each kernel that it needs, and gets them loaded under the same names.
Kernels = Mapping[str, Kernel]


class ForwardPass(Protocol):
    variants: dict[str, Variant]

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        """Launch, given the packed `Params` and `Outputs`."""


class BackwardPass(Protocol):
    variants: dict[str, Variant]

    def run(
        self,
        loaded: Kernels,
        tensors: Tensors,
        params: bytes,
        results: Sequence[Tensor],
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        """Launch, given the packed `Params` and forward's output, LSE and statistics."""


class KernelPlan(Plan):
    def __init__(
        self, backend: str, call: Call, tensors: Tensors, forward: ForwardPass, backward: BackwardPass | None
    ) -> None:
        self._forward, self._backward = forward, backward
        self._problem = pack_problem(call, tensors)
        self._outputs = ForwardOutputs(call, tensors.q)
        self._pack_inputs = input_packer(tuple([i for i, t in enumerate(tensors) if t is not None]))
        variants = forward.variants | backward.variants if backward else forward.variants
        self._kernels = dict(
            zip(variants, kernels.load(backend, call.device, [*variants.values()]), strict=True)
        )

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        results, outputs = self._outputs.allocate(tensors.q)
        self._forward.run(self._kernels, tensors, self._pack_inputs(tensors) + self._problem, outputs)
        return results

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        assert self._backward is not None
        assert saved is not None
        params = self._pack_inputs(tensors) + self._problem
        results = (out, lse.contiguous(), saved.contiguous())
        return self._backward.run(
            self._kernels, tensors, params, results, d_out, None if d_lse is None else d_lse.contiguous()
        )
