"""A call in FlashAttention-4's terms. Lengths and boundaries never leave the GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import Call, Gradients, Plan, Tensors
from .._packing import locate, safe_bounds
from .._spans import padding_of
from . import library


def band(call: Call) -> tuple[int | None, int | None] | None:
    """Return the call's window for bottom-right alignment, or None if it can't be expressed that way.

    Another q_offset shifts both sides of the window, and the kernels take no negative side.
    """
    if call.q_offset is None or (call.left is None and call.right is None):
        ahead = 0
    elif call.features & {"packed", "kv_lens"}:
        return None
    else:
        ahead = call.q_offset - (call.kv_len - call.q_len)
    widest = call.q_len + call.kv_len  # The sides are ints of 32 bits.
    left = None if call.left is None else min(call.left - ahead, widest)
    right = None if call.right is None else min(call.right + ahead, widest)
    return None if min(left or 0, right or 0) < 0 else (left, right)


class _Rows(NamedTuple):
    """Marks the idle tokens. The kernels leave their results unwritten, and multiply their values by 0."""

    arguments: dict[str, Any]
    idle_queries: Tensor | None = None  # Both broadcast to (batch, head, length, dim).
    idle_keys: Tensor | None = None


class Fa4Plan(Plan):
    def __init__(self, call: Call) -> None:
        sides = band(call)
        assert sides is not None
        self._call, self._packed = call, "packed" in call.features
        self._options = {
            "softmax_scale": call.scale,
            "softcap": call.softcap,
            "window_size_left": sides[0],
            "window_size_right": sides[1],
        }

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        call, rows = self._call, self._rows(tensors)
        out, lse = call.new_output(), call.new_lse() if call.needs_lse else None
        with torch.cuda.device_of(out):
            library.load().forward(
                *self._inputs(tensors, rows),
                out=self._by_token(out),
                lse=self._statistics(lse),
                learnable_sink=_sinks(tensors),
                **rows.arguments,
                **self._options,
            )
        if rows.idle_queries is not None:
            out.masked_fill_(rows.idle_queries, 0)
            if lse is not None:
                alone = -torch.inf if tensors.sinks is None else tensors.sinks.float()[:, None]
                lse = torch.where(rows.idle_queries[..., 0], alone, lse)
        if tensors.sinks is not None:  # Under a NaN sink the kernel gives a finite, unnormalised output.
            out.masked_fill_(tensors.sinks.isnan()[:, None, None], torch.nan)
        if lse is not None and "lse" in call.features:  # The kernel's LSE hides a NaN among the scores.
            lse.masked_fill_(out[..., 0].isnan(), torch.nan)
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
        rows = self._rows(tensors)
        with torch.cuda.device_of(out):
            grads = library.load().backward(
                *self._inputs(tensors, rows),
                self._by_token(out),
                self._by_token(_without(d_out, rows.idle_queries)),
                self._statistics(lse),
                dlse=self._statistics(d_lse),
                learnable_sink=_sinks(tensors),
                deterministic="deterministic" in self._call.features,
                **rows.arguments,
                **self._options,
            )
        d_q, d_k, d_v = ((grad[None] if self._packed else grad).transpose(1, 2) for grad in grads[:3])
        for grad, idle in ((d_q, rows.idle_queries), (d_k, rows.idle_keys), (d_v, rows.idle_keys)):
            if idle is not None:
                grad.masked_fill_(idle, 0)
        return Gradients(d_q, d_k, d_v, None, *grads[3:])

    def _rows(self, t: Tensors) -> _Rows:
        call = self._call
        if self._packed:
            q_bounds, k_bounds = safe_bounds(call, t)
            arguments = {"cu_seqlens_q": q_bounds.int(), "cu_seqlens_k": k_bounds.int()}
            return _Rows(
                arguments | {"max_seqlen_q": call.q_len, "max_seqlen_k": call.kv_len},
                locate(q_bounds, k_bounds, t.q.shape[2]).idle[:, None],
                locate(k_bounds, q_bounds, t.k.shape[2]).idle[:, None],
            )
        if t.kv_lens is None or (padding := padding_of(call, t)) is None:
            return _Rows({})
        return _Rows({"seqused_k": t.kv_lens.long().clamp(0, call.kv_len).int()}, None, padding.mT)

    def _inputs(self, t: Tensors, rows: _Rows) -> list[Tensor]:
        idle = rows.idle_keys
        if self._packed and idle is not None:
            k, v = _kept_apart(t.k, t.v, idle)
        else:
            k, v = _without(t.k, idle), _without(t.v, idle)
        return [self._by_token(x) for x in (_without(t.q, rows.idle_queries), k, v)]

    def _by_token(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().transpose(1, 2)
        return tensor[0] if self._packed else tensor

    def _statistics(self, tensor: Tensor | None) -> Tensor | None:
        return tensor[0] if self._packed and tensor is not None else tensor


def _without(tensor: Tensor, idle: Tensor | None) -> Tensor:
    return tensor if idle is None else tensor.masked_fill(idle, 0)


def _kept_apart(k: Tensor, v: Tensor, idle: Tensor) -> tuple[Tensor, Tensor]:
    """Clear idle tokens, and move a NaN or an infinity among a token's values to its key.

    A tile that runs on into the next sequence masks the scores there, but multiplies the values by 0.
    """
    replaced = idle | ~torch.linalg.vector_norm(v, torch.inf, dim=-1, keepdim=True).isfinite()
    return torch.where(replaced, torch.where(idle, 0, torch.nan).to(k.dtype), k), v.masked_fill(replaced, 0)


def _sinks(t: Tensors) -> Tensor | None:
    return None if t.sinks is None else t.sinks.detach().float().contiguous()
