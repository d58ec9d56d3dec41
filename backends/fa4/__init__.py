"""`fa4`: an installed FlashAttention-4, which has kernels for the tensor cores of data-centre Blackwell."""

from collections.abc import Hashable

import torch

from .._core import Backend, Call, Device, Plan, Support, Tensors
from .._packing import FLASH_TILE, too_much_padding
from .._safeguards import safeguarded, trimmed
from .._torch_kernels import against_sizes
from . import library
from .plan import Fa4Plan, band

_SUPPORT = Support(
    devices=("cuda",),
    min_arch=90,
    dtypes=(torch.float16, torch.bfloat16),
    max_head_dim=256,
    features=(
        *("causal", "window", "offset", "empty_rows", "softcap", "sinks", "kv_lens", "packed"),
        *("gqa", "value_dim", "lse", "lse_grad", "deterministic"),
    ),
    backward=True,
    backward_reads_output=True,
    flash_attention=True,
    head_dim_multiple=32,
    alignment=16,
)
# From sm_120 on it has only mma.sync kernels, which gain nothing over those of `flash`.
_ARCHITECTURES = range(90, 120)
_LATENT_PREFILL = (192, 128)
# It compiles other kernels for sequences that fit in one or two tiles. None of those is longer than this.
_LONGEST_SPECIAL = 512
_UNCOMPILED = "can't compile during CUDA graph capture; run the call once before capturing"


def _variant(call: Call) -> Hashable:
    lengths = (min(length, _LONGEST_SPECIAL).bit_length() for length in (call.q_len, call.kv_len))
    return call.kind, call.heads // call.kv_heads, call.softcap, *lengths


def _against_head_dims(call: Call) -> list[str]:
    dims = tuple(dim + -dim % _SUPPORT.head_dim_multiple for dim in (call.head_dim, call.value_dim))
    if dims == _LATENT_PREFILL:
        return []
    if call.device.real_arch >= 100 and max(dims) > 128:
        return ["takes head dims up to 128 on Blackwell, or 192 with values of 128"]
    if dims[1] > dims[0]:  # It stages the output in the queries' shared memory, and would overrun that.
        return ["takes no value head dim over the head dim"]
    if call.training and dims[0] != dims[1]:
        return ["trains only equal head dims, or 192 with values of 128"]
    return []


class Fa4Backend(Backend):
    name = "fa4"

    def __init__(self) -> None:
        self._compiled: set[Hashable] = set()

    def support(self, device: Device) -> Support:
        return _SUPPORT

    def unavailable(self, device: Device) -> str | None:
        if device.real_arch not in _ARCHITECTURES:
            return f"is for Hopper and data-centre Blackwell, not sm_{device.real_arch}"
        return library.load().problem

    def declines(self, call: Call, tensors: Tensors) -> list[str]:
        call, tensors = trimmed(call, tensors)
        reasons = against_sizes(call, tensors) + _against_head_dims(call)
        if call.training:
            reasons += too_much_padding(call, tensors, FLASH_TILE)
        if band(call) is None:
            reasons.append("aligns queries with the last key, and this band can't be put that way")
        if {"kv_lens", "packed"} <= call.features:
            reasons.append("takes kv_lens or packed sequences, but not both")
        if call.training and {"sinks", "packed"} <= call.features:
            reasons.append("would count tokens outside the packed sequences in the sinks' gradient")
        capturing = call.device.ordinal is not None and torch.cuda.is_current_stream_capturing()
        if capturing and not reasons and _variant(call) not in self._compiled:
            reasons.append(_UNCOMPILED)
        return reasons

    def avoids(self, call: Call, tensors: Tensors) -> list[str]:
        if call.training and call.softcap:
            return ["would give an inaccurate dQ under softcap if the keys have a large mean"]
        return []

    def prepare(self, call: Call, tensors: Tensors) -> Plan:
        return safeguarded(call, tensors, self._prepare)

    def _prepare(self, call: Call, tensors: Tensors) -> Plan:
        plan, variant = Fa4Plan(call), _variant(call)
        if variant not in self._compiled:
            # It compiles at a first launch, and a failure must come while another backend can step in.
            out, lse, _ = plan.forward(tensors)
            if call.training and lse is not None:
                plan.backward(tensors, out, lse, None, out, lse if "lse_grad" in call.features else None)
            self._compiled.add(variant)
        return plan


BACKEND = Fa4Backend()
