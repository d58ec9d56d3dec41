"""Packed calls, through xformers' block-diagonal masks. Their boundaries never leave the GPU."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch_kernels as kernels
from .._core import Call, Gradients, Tensors
from .._packing import locate, safe_bounds
from . import library
from .operators import OperatorPlan


class PackedPlan(OperatorPlan):
    def __init__(self, call: Call, tensors: Tensors, flash: bool) -> None:
        super().__init__(call, flash)
        # With max_seqlen_q of 1, FlashAttention assumes that every sequence has exactly one query.
        self._longest = max(call.q_len, 2) if flash else call.q_len, call.kv_len
        self._check(tensors, self._mask(*self._boundaries(tensors)))

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        q_bounds, k_bounds = self._boundaries(tensors)
        out, lse = self._forward(tensors, self._mask(q_bounds, k_bounds))
        queries = locate(q_bounds, k_bounds, out.shape[2])
        if lse is not None:
            if not self._flash:
                lse = lse[queries.sequence, :, queries.position].T[None]
            if "lse" in self._call.features:
                lse = kernels.mended_lse(self._call, out, lse).masked_fill_(queries.idle, -torch.inf)
        return out.masked_fill_(queries.idle[:, None], 0), lse, None

    def gradients(self, tensors: Tensors, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
        q_bounds, k_bounds = self._boundaries(tensors)
        if not self._flash:
            lse = self._lse_by_sequence(lse, q_bounds)
        grads = self._backward(tensors, self._mask(q_bounds, k_bounds), out, lse, d_out)
        grads.q.masked_fill_(locate(q_bounds, k_bounds, out.shape[2]).idle[:, None], 0)
        idle_keys = locate(k_bounds, q_bounds, tensors.k.shape[2]).idle[:, None]
        return Gradients(grads.q, grads.k.masked_fill_(idle_keys, 0), grads.v.masked_fill_(idle_keys, 0))

    def _lse_by_sequence(self, lse: Tensor, bounds: Tensor) -> Tensor:
        """Return the LSE as CUTLASS keeps it: (sequence, head, position), padded with +inf."""
        width = self._longest[0] + -self._longest[0] % kernels.LSE_PADDING
        tokens = bounds[:-1, None] + torch.arange(width, device=lse.device)
        rows = lse[0][:, tokens.clamp(max=lse.shape[2] - 1)]
        return rows.masked_fill_(tokens >= bounds[1:, None], torch.inf).transpose(0, 1)

    def _boundaries(self, t: Tensors) -> tuple[Tensor, Tensor]:
        q_bounds, k_bounds = safe_bounds(self._call, t)
        if self._flash or "offset" not in self._call.features:
            return q_bounds, k_bounds
        # CUTLASS mishandles queries that come before the first key, so they become a sequence without keys.
        first_seeing = torch.maximum(q_bounds[:-1], q_bounds[1:] - k_bounds.diff())
        q_bounds, k_bounds = (bounds.repeat_interleave(2)[:-1] for bounds in (q_bounds, k_bounds))
        q_bounds[1::2] = first_seeing
        return q_bounds, k_bounds

    def _mask(self, q_bounds: Tensor, k_bounds: Tensor) -> Any:
        call, masks = self._call, library.load().attn_bias
        # The host's copy of the boundaries serves only xformers' own checks, so it stays empty.
        sides = [
            masks._SeqLenInfo(seqstart=bounds.int(), max_seqlen=longest, min_seqlen=0, seqstart_py=[])
            for bounds, longest in zip((q_bounds, k_bounds), self._longest, strict=True)
        ]
        if call.left is not None:
            size = kernels.window(call)[0] + 1
            return masks.BlockDiagonalCausalLocalAttentionFromBottomRightMask(*sides, _window_size=size)
        if call.right is None:
            return masks.BlockDiagonalMask(*sides)
        if call.q_offset == 0:
            return masks.BlockDiagonalCausalMask(*sides)
        return masks.BlockDiagonalCausalFromBottomRightMask(*sides)
