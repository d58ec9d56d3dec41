"""`xformers`: xformers' memory-efficient attention, pinned to its FlashAttention-2 or its CUTLASS operators.

Dropout is left to other backends: these operators draw a seed of their own.
"""

from .. import _torch_kernels as kernels
from .._core import Backend, Call, Device, Plan, Support, Tensors
from .._packing import FLASH_TILE, too_much_padding
from .._safeguards import safeguarded, trimmed
from . import library
from .dense import DensePlan
from .packed import PackedPlan

# For each packed sequence, CUTLASS keeps `max_seqlen_q` rows of the LSE and of dQ, in tiles of this many.
_CUTLASS_TILE = 64


def _uses_flash(call: Call) -> bool:
    # xformers' packed masks have no window that looks ahead.
    has_mask_class = "packed" not in call.features or "window" not in call.features or call.right == 0
    return kernels.flash_serves(call) and has_mask_class


class XformersBackend(Backend):
    name = "xformers"

    def support(self, device: Device) -> Support:
        return kernels.support(device.arch, "packed", devices=("cuda",), min_arch=60)

    def unavailable(self, device: Device) -> str | None:
        return library.load().problem

    def declines(self, call: Call, tensors: Tensors) -> list[str]:
        call, tensors = trimmed(call, tensors)
        reasons = kernels.against_both(call, tensors)
        if _uses_flash(call):
            return reasons + (too_much_padding(call, tensors, FLASH_TILE) if call.training else [])
        newest = library.load().cutlass.FwOp.CUDA_MAXIMUM_COMPUTE_CAPABILITY
        if newest and divmod(call.device.real_arch, 10) > newest:
            reasons.append(f"needs its CUTLASS operator for this, which ends at sm_{newest[0]}{newest[1]}")
        if "packed" in call.features:
            if call.needs_lse:
                reasons += too_much_padding(call, tensors, call.q_len + -call.q_len % _CUTLASS_TILE)
            if "window" in call.features:
                reasons.append("has a window over packed sequences only in causal FlashAttention")
            elif call.right == 0 and call.q_offset not in (None, 0):
                reasons.append("aligns packed queries with the first or the last key only")
        return reasons + kernels.against_efficient(call, tensors)

    def prepare(self, call: Call, tensors: Tensors) -> Plan:
        return safeguarded(call, tensors, _prepare)


def _prepare(call: Call, tensors: Tensors) -> Plan:
    plan = PackedPlan if "packed" in call.features else DensePlan
    return plan(call, tensors, _uses_flash(call))


BACKEND = XformersBackend()
