"""`flash`: our own FlashAttention kernels, for NVIDIA GPUs from sm_80 on."""

import dataclasses

import torch

from attn_dispatch._arguments import Tensors
from attn_dispatch._backend import Backend, Plan, Support
from attn_dispatch._call import FEATURES, Call
from attn_dispatch._device import Device

from ..runtime import kernels, params
from ..runtime.merge import RAGGED
from ..runtime.passes import BackwardPass, ForwardPass, KernelPlan
from ..runtime.split import MAX_QUERIES
from . import decode, few_queries, hopper
from .backward import Backward
from .forward import Forward
from .hopper_forward import MAX_HEAD_DIM, HopperForward
from .tiles import WIDEST_HEAD

_SUPPORT = Support(
    devices=("cuda",),
    min_arch=80,
    dtypes=(torch.float16, torch.bfloat16),
    max_head_dim=WIDEST_HEAD,
    features=frozenset(FEATURES),
    backward=True,
    alignment=16,
)
_HOPPER_SUPPORT = dataclasses.replace(_SUPPORT, max_head_dim=MAX_HEAD_DIM)


class FlashBackend(Backend):
    name = "flash"

    def support(self, device: Device) -> Support:
        return _HOPPER_SUPPORT if device.arch == device.real_arch == 90 else _SUPPORT

    def unavailable(self, device: Device) -> str | None:
        return kernels.unavailable(device)

    def declines(self, call: Call, tensors: Tensors) -> list[str]:
        if max(call.head_dim, call.value_dim) > WIDEST_HEAD and (
            call.training or not hopper.serves(call, tensors)
        ):
            return [
                f"takes head dims over {WIDEST_HEAD} only in inference, with neither pages nor 8-bit values"
            ]
        return params.size_refusals(call, tensors)

    def passes(self, call: Call, tensors: Tensors) -> tuple[ForwardPass, BackwardPass | None]:
        return _forward_pass(call, tensors), Backward(call, tensors) if call.training else None

    def prepare(self, call: Call, tensors: Tensors) -> Plan:
        return KernelPlan(self.name, call, tensors, *self.passes(call, tensors))


def _forward_pass(call: Call, tensors: Tensors) -> ForwardPass:
    on_hopper = hopper.serves(call, tensors)
    if decode.serves(call):
        outgrown = on_hopper and _outgrows_decoding(call, tensors)
        return HopperForward(call, tensors) if outgrown else decode.decode_pass(call, tensors)
    if on_hopper and (not hopper.is_too_short(call) or few_queries.share_work(call, tensors).heads > 1):
        return HopperForward(call, tensors)
    return Forward(call, tensors)


def _outgrows_decoding(call: Call, tensors: Tensors) -> bool:
    """Tell whether Hopper's forward pass is faster for a call that the decoding kernel would take."""
    if call.q_len > MAX_QUERIES:
        return "packed" not in call.features
    # Either is bound by its reads of the keys. Only the decoding kernel balances rows of unequal length.
    hopper_reads = few_queries.tiles_of_group(call, few_queries.share_work(call, tensors).heads)
    return hopper_reads < decode.tiles_of_group(call) and RAGGED.isdisjoint(call.features)


BACKEND = FlashBackend()
