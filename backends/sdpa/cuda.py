"""torch's FlashAttention-2 and memory-efficient CUDA kernels. The `cudnn` backend covers its third."""

import functools

import torch
from torch import Tensor

from attn_dispatch._arguments import Gradients, Tensors
from attn_dispatch._backend import Plan, Support
from attn_dispatch._call import Call
from attn_dispatch._device import Device

aten = torch.ops.aten

_MAX_GRID_AXIS = 65535
_MAX_OFFSET = 2**31 - 1
# The memory-efficient kernel's mask types, and the multiple to which it pads the LSE.
_NO_MASK, _TOP_LEFT, _BOTTOM_RIGHT = 0, 1, 2
_LSE_PADDING = 32


@functools.cache
def support(device: Device) -> Support:
    return Support(
        dtypes=(torch.float16, torch.float32, *([torch.bfloat16] if device.arch >= 80 else [])),
        features=("causal", "offset", "gqa", "value_dim", "lse"),
        backward=True,
        head_dim_multiple=8,
        alignment=16,
    )


def _is_bottom_right(call: Call) -> bool:
    return call.q_offset == call.kv_len - call.q_len


def _flash_serves(call: Call) -> bool:
    # torch itself keeps GPUs with under 160 KB of shared memory from training on wider heads.
    widest = 192 if call.training and call.device.shared_memory < 160 * 1024 else 256
    return (
        call.allow_flash
        and torch.backends.cuda.is_flash_attention_available()
        and call.device.arch >= 80
        and call.dtype != torch.float32
        and call.head_dim == call.value_dim <= widest
        and (call.right is None or _is_bottom_right(call))
    )


def declines(call: Call) -> list[str]:
    reasons = []
    if call.right == 0 and call.q_offset != 0 and not _is_bottom_right(call):
        reasons.append("aligns causal attention with the first or the last key only")
    if max(call.batch, call.heads) > _MAX_GRID_AXIS:
        reasons.append(f"takes at most {_MAX_GRID_AXIS} rows in a batch, and as many heads")
    if (
        call.batch * call.heads * max(call.q_len, call.kv_len) * max(call.head_dim, call.value_dim)
        > _MAX_OFFSET
    ):
        reasons.append("indexes some tensors with 32 bits, too few for these")
    if "gqa" in call.features and not _flash_serves(call):
        reasons.append("would have to repeat K and V for grouped heads")
    return reasons


def prepare(call: Call) -> Plan:
    return _FlashPlan(call) if _flash_serves(call) else _EfficientPlan(call)


def _unused_rng_state() -> tuple[Tensor, Tensor]:
    return torch.empty((), dtype=torch.int64, device="cpu"), torch.empty((), dtype=torch.int64, device="cpu")


class _FlashPlan(Plan):
    def __init__(self, call: Call) -> None:
        self._call = call
        self._causal = call.right == 0  # At this level, aligned with the last key.

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        out, lse, *_ = torch._scaled_dot_product_flash_attention(
            *tensors[:3], 0.0, self._causal, scale=self._call.scale
        )
        return out, lse, None

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        call = self._call
        rng_state = torch.empty(2, dtype=torch.uint64, device=out.device)
        grads = aten._scaled_dot_product_flash_attention_backward(
            *(d_out, *tensors[:3], out, lse.contiguous()),
            *(None, None, call.q_len, call.kv_len, 0.0, self._causal, rng_state, rng_state),
            scale=call.scale,
        )
        return Gradients(*grads)


class _EfficientPlan(Plan):
    def __init__(self, call: Call) -> None:
        self._call = call
        self._mask_type = (
            _NO_MASK if call.right is None else _TOP_LEFT if call.q_offset == 0 else _BOTTOM_RIGHT
        )

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        call = self._call
        out, lse, *_ = aten._efficient_attention_forward(
            *(tensor.transpose(1, 2) for tensor in tensors[:3]),
            *(None, None, None, None, None, 0.0, self._mask_type, call.needs_lse),
            scale=call.scale,
        )
        return out.transpose(1, 2), lse[:, :, : call.q_len] if call.needs_lse else None, None

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        call = self._call
        padded_lse = torch.nn.functional.pad(
            lse, (0, -call.q_len % _LSE_PADDING), value=torch.inf
        ).contiguous()
        grads = aten._efficient_attention_backward(
            *(tensor.transpose(1, 2) for tensor in (d_out, *tensors[:3])),
            *(None, out.transpose(1, 2).contiguous(), None, None, call.q_len, call.kv_len, padded_lse),
            *(0.0, *_unused_rng_state(), self._mask_type, False),
            scale=call.scale,
        )
        return Gradients(*(grad.transpose(1, 2) for grad in grads[:3]))
