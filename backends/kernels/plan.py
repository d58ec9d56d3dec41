"""A plan made of our own kernels: a forward pass and perhaps a backward one, compiled together."""

import math

import torch
from torch import Tensor

from .._core import (
    STATISTICS,
    Blank,
    Call,
    DirectPlan,
    Gradients,
    Tensors,
    get_config,
    saved_form,
    with_strides,
)
from ..jit import compiler
from . import abi
from .params import input_packer, pack_problem, problem_packer, size_refusals
from .passes import BackwardPass, ForwardPass, Results

_pack_params, _pack_outputs, _pack_saved = map(abi.positional, ("Params", "Outputs", "Saved"))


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
        self._saved = None
        if backward:
            shape, self._saved_strides = saved_form(rows, call.value_dim, call.dtype)
            self._saved, self._planes = Blank(shape, self._saved_strides, torch.float32, device), shape[0]
            self._has_residuals = backward.reads_output and self._planes > STATISTICS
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
            lse = saved = None
            outputs = _pack_outputs(out.data_ptr(), 0, b"", self._out_strides)
        else:
            lse, saved = self._lse.new(), self._saved.new() if self._saved else None
            packed = (
                b"" if saved is None else _pack_saved(saved.data_ptr(), self._planes, self._has_residuals)
            )
            outputs = _pack_outputs(out.data_ptr(), lse.data_ptr(), packed, self._out_strides)
        params = _pack_params(self._pack_inputs(tensors), self._problem)
        self._forward.run(self._kernels, tensors, params, outputs)
        return lse, saved

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        out = self._call.new_output()
        return out, *self.write(tensors, out)

    def unrounded(self, out: Tensor, saved: Tensor) -> Tensor:
        if not self._has_residuals:
            return out.float()
        # As in csrc/attention/saved.cuh.
        words = saved.permute(1, 2, 0, 3)[:, :, STATISTICS:].reshape(*out.shape[:3], -1)
        residuals = words.view(torch.int8).unflatten(3, (-1, 4, 4, 2)).transpose(4, 5).flatten(3)
        shift, bits = 6 if out.dtype == torch.float16 else 9, out.float().view(torch.int32)
        steps = (residuals[..., : out.shape[3]] - (bits >> shift)).to(torch.int8).int()
        return (bits + ((2 * steps + 1) << (shift - 1))).view(torch.float32).masked_fill(out == 0, 0)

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
        if saved is None:  # The LSE comes from elsewhere. A row with no keys has -inf there.
            saved = torch.stack([torch.zeros_like(lse), (lse / math.log(2)).masked_fill(lse == -math.inf, 0)])
        if saved.shape[0] == self._planes:
            saved = with_strides(saved, self._saved_strides)
            packed = _pack_saved(saved.data_ptr(), self._planes, self._has_residuals)
        else:
            saved = saved.permute(1, 2, 0, 3).contiguous()
            packed = _pack_saved(saved.data_ptr(), STATISTICS, False)
        d_lse = None if d_lse is None else d_lse.contiguous()
        results = Results(out, lse.contiguous(), packed, d_out, d_lse)
        params = _pack_params(self._pack_inputs(tensors), self._problem)
        return self._backward.run(self._kernels, tensors, params, results)
