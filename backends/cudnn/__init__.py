"""`cudnn`: cuDNN's fused attention, through the graph API of nvidia-cudnn-frontend or else through torch.

A cuDNN plan fixes every size and stride, and is slow to build. So calls that differ only in sizes and strides
(a family) get a budget of a few exact plans. Once that is spent, the automatic choice takes another backend,
and a forced call has its lengths padded to powers of two (a bucket).
"""

from collections.abc import Callable

import torch

from .._core import Backend, Call, Device, Plan, Support, Tensors
from .._known_faults import CUDNN, known_faults
from .._safeguards import safeguarded, trimmed
from . import library, limits, problem, through_torch
from .cache import EXACT_PLANS_PER_FAMILY, PlanCache
from .plans import DensePlan, PackedPlan
from .problem import Problem

_SUPPORT = Support(
    devices=("cuda",),
    min_arch=80,
    dtypes=(torch.float16, torch.bfloat16),
    max_head_dim=256,
    features=(
        *("causal", "window", "offset", "empty_rows", "mask", "bias", "bias_grad", "sinks", "dropout"),
        *("kv_lens", "packed", "gqa", "value_dim", "lse", "deterministic"),
    ),
    backward=True,
    backward_reads_output=True,
    head_dim_multiple=problem.HEAD_DIM_MULTIPLE,
    alignment=problem.ALIGNMENT,
)
_UNPLANNED = "can't build a plan during CUDA graph capture; run the call once before capturing"


class CudnnBackend(Backend):
    name = "cudnn"

    def __init__(self) -> None:
        self.plans = PlanCache()

    def support(self, device: Device) -> Support:
        return _SUPPORT

    def unavailable(self, device: Device) -> str | None:
        return library.load().problem

    def declines(self, call: Call, tensors: Tensors) -> list[str]:
        call, tensors = trimmed(call, tensors)
        version = library.load().version
        reasons = known_faults(CUDNN, version, call) + limits.reasons(call, tensors, version)
        if reasons or 0 in (call.batch, tensors.q.numel(), tensors.k.numel()):
            return reasons
        if library.load().through_torch:
            exact = problem.exact(call, tensors)
            capturing = call.device.ordinal is not None and torch.cuda.is_current_stream_capturing()
            unplanned = capturing and not self.plans.was_granted(exact)
            return through_torch.declines(call, exact) or ([_UNPLANNED] if unplanned else [])
        wanted = _choose(call, tensors, self.plans.affords)
        reasons = limits.oversized(wanted)
        if reasons or call.device.ordinal is None or wanted in self.plans:
            return reasons
        if torch.cuda.is_current_stream_capturing():
            return [_UNPLANNED]
        refusal = self.plans.refusal(wanted)
        return [f"cuDNN has no kernel for it ({refusal})"] if refusal else []

    def avoids(self, call: Call, tensors: Tensors) -> list[str]:
        if not _choose(*trimmed(call, tensors), self.plans.affords).padded:
            return []
        if call.dropout_p:
            return ["would have to pad a dropout call's lengths to powers of two"]
        return [f"has spent its {EXACT_PLANS_PER_FAMILY} plans for such calls on other sizes"]

    def prepare(self, call: Call, tensors: Tensors) -> Plan:
        return safeguarded(call, tensors, self._prepare)

    def _prepare(self, call: Call, tensors: Tensors) -> Plan:
        wanted = _choose(call, tensors, self.plans.grant)
        if library.load().through_torch:  # It can't pad, so a forced call gets a plan beyond the budget.
            return through_torch.TorchPlan(call, tensors)
        plan = PackedPlan if wanted.family.packed else DensePlan
        return plan(call, wanted, self.plans.get(wanted))


def _choose(call: Call, t: Tensors, affords: Callable[[Problem], bool]) -> Problem:
    if t.cu_seqlens_q is not None:
        return problem.packed(call, t)
    if call.training and call.kv_len == 1:  # cuDNN has no backward pass for a single key.
        return problem.padded(call, t)
    exact = problem.exact(call, t)
    if call.dropout_p:
        # The dropout mask depends on the plan's sizes, and checkpointing must draw the same mask again.
        # So the choice can't depend on how much of the budget is left.
        fits = all(length == problem.bucket(length) for length in (call.q_len, call.kv_len))
    else:
        fits = affords(exact)
    return exact if fits else problem.padded(call, t)


BACKEND = CudnnBackend()
