"""`sdpa`: torch's own fused kernels, for the calls on which they meet the contract.

On CPUs and NVIDIA GPUs they are called as aten operators, so torch's global kernel switches neither affect
them nor get changed. Dropout is left to other backends: these kernels draw a seed of their own.
"""

import dataclasses

import torch

from .._core import Backend, Call, Device, Plan, Support, Tensors
from .._safeguards import safeguarded, trimmed
from . import cpu, cuda, other
from .widened import WidenedPlan


class SdpaBackend(Backend):
    name = "sdpa"

    def support(self, device: Device) -> Support:
        if device.type == "cuda":
            return cuda.support(device)
        return cpu.SUPPORT if device.type == "cpu" else other.support(device)

    def declines(self, call: Call, tensors: Tensors) -> list[str]:
        if call.device.type == "cuda":
            return cuda.declines(*trimmed(call, tensors))
        return cpu.declines(call) if call.device.type == "cpu" else other.declines(call, tensors)

    def avoids(self, call: Call, tensors: Tensors) -> list[str]:
        return cuda.avoids(call) if call.device.type == "cuda" else []

    def prepare(self, call: Call, tensors: Tensors) -> Plan:
        trains_in_half = call.training and call.dtype.itemsize == 2
        if call.device.type == "cpu" and trains_in_half and not call.options.given_results:
            in_float32 = dataclasses.replace(call, dtype=torch.float32)
            return WidenedPlan(call, safeguarded(in_float32, tensors, _prepare))
        return safeguarded(call, tensors, _prepare)


def _prepare(call: Call, tensors: Tensors) -> Plan:
    if call.device.type == "cuda":
        return cuda.prepare(call)
    return cpu.prepare(call) if call.device.type == "cpu" else other.prepare(call)


BACKEND = SdpaBackend()
