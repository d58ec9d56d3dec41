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
from ..runtime.tensor_map import SWIZZLE_ROWS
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
            call.training or not hopper.serves(call, tensors) or hopper.copies_rows(tensors)
        ):
            return [
                f"takes head dims over {WIDEST_HEAD} only in inference, with no 8-bit values, "
                f"and no page size but a multiple of {SWIZZLE_ROWS}"
            ]
        return params.size_refusals(call, tensors)

    def passes(self, call: Call, tensors: Tensors) -> tuple[ForwardPass, BackwardPass | None]:
        return _forward_pass(call, tensors), Backward(call, tensors) if call.training else None

    def prepare(self, call: Call, tensors: Tensors) -> Plan:
        return KernelPlan(self.name, call, tensors, *self.passes(call, tensors))


def _forward_pass(call: Call, tensors: Tensors) -> ForwardPass:
    if hopper.serves(call, tensors):
        sharing = few_queries.share_work(call, tensors)
        if _is_faster_on_hopper(call, tensors, sharing.heads):
            return HopperForward(call, tensors, sharing)
    return decode.decode_pass(call, tensors) if decode.serves(call) else Forward(call, tensors)


def _is_faster_on_hopper(call: Call, tensors: Tensors, tile_heads: int) -> bool:
    if not decode.serves(call):
        return tile_heads > 1 or not hopper.is_too_short(call)
    decode_reads, copies_rows = call.batch * decode.tiles_of_group(call), hopper.copies_rows(tensors)
    if call.q_len > MAX_QUERIES:
        return decode_reads > call.batch or not copies_rows
    # Either is bound by its reads of the keys. Only the decoding kernel balances rows of unequal length.
    hopper_reads = few_queries.tiles_of_key_head(call, tile_heads)
    return hopper_reads < decode_reads and RAGGED.isdisjoint(call.features) and not copies_rows


BACKEND = FlashBackend()
