"""A plan made of our own kernels: a forward pass and perhaps a backward one, compiled together."""

import torch
from torch import Tensor

from .._core import Blank, Call, DirectPlan, Gradients, Tensors, get_config
from ..jit import compiler
from . import abi
from .params import address, input_packer, pack_problem, problem_packer, size_refusals
from .passes import BackwardPass, ForwardPass, Results

_pack_params, _pack_outputs = abi.positional("Params"), abi.positional("Outputs")


class KernelPlan(DirectPlan):
    def __init__(
        self, backend: str, call: Call, tensors: Tensors, forward: ForwardPass, backward: BackwardPass | None
    ) -> None:
        self._call, self._forward, self._backward = call, forward, backward
        self.backward_reads_output = backward is None or backward.reads_output
        self._pack_inputs, self._pack_problem = input_packer(tensors), problem_packer(call, tensors)
        self._problem = pack_problem(self._pack_problem, call, tensors)
        self._out_strides = self._packed(call.out_strides)
        rows, device = call.out_shape[:3], call.torch_device
        self._lse = Blank.contiguous(rows, torch.float32, device) if call.needs_lse else None
        self._statistics = Blank.contiguous((2, *rows), torch.float32, device) if call.training else None
        variants = forward.variants | backward.variants if backward else forward.variants
        loaded = compiler.load(backend, call.device, [*variants.values()], get_config().cache_dir)
        self._kernels = dict(zip(variants, loaded, strict=True))

    def into(self, strides: tuple[int, ...]) -> DirectPlan:
        return self._but(_out_strides=self._packed(strides))

    def resized(self, call: Call, tensors: Tensors) -> DirectPlan | None:
        if self._backward or size_refusals(call, tensors):
            return None
        forward = self._forward.resized(call, tensors)
        problem = pack_problem(self._pack_problem, call, tensors)
        return self._but(_call=call, _forward=forward, _problem=problem) if forward else None

    def _but(self, **changes: object) -> "KernelPlan":
        plan = object.__new__(type(self))  # copy.copy takes several times as long.
        plan.__dict__ = self.__dict__ | changes
        return plan

    def _packed(self, strides: tuple[int, ...]) -> bytes:
        batch, head, row, _ = strides
        return abi.Strides(batch if self._call.out_shape[0] > 1 else 0, head, row)

    def write(self, tensors: Tensors, out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if self._lse is None:
            lse = statistics = None
            outputs = _pack_outputs(out.data_ptr(), 0, 0, self._out_strides)
        else:
            lse, statistics = self._lse.new(), self._statistics.new() if self._statistics else None
            outputs = _pack_outputs(out.data_ptr(), lse.data_ptr(), address(statistics), self._out_strides)
        params = _pack_params(self._pack_inputs(tensors), self._problem)
        self._forward.run(self._kernels, tensors, params, outputs)
        return lse, statistics

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        out = self._call.new_output()
        return out, *self.write(tensors, out)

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
        d_lse = None if d_lse is None else d_lse.contiguous()
        results = Results(out, lse.contiguous(), saved.contiguous(), d_out, d_lse)
        params = _pack_params(self._pack_inputs(tensors), self._problem)
        return self._backward.run(self._kernels, tensors, params, results)
