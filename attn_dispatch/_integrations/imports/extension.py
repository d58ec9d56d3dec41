"""flash_attn_2_cuda: the functions of flash-attn's compiled module, which some programs call directly."""

from typing import Any

import torch
from torch import Tensor

from ... import compat
from ..._contract.errors import UnsupportedError
from . import passes


def _scale(q: Tensor, scale: float | None, gen: torch.Generator | None) -> float:
    if gen is not None:
        raise UnsupportedError("flash_attn_2_cuda: attn_dispatch does not serve the argument 'gen'")
    return q.shape[-1] ** -0.5 if scale is None else scale


def _into(out: Tensor | None, results: Any) -> list[Tensor]:
    return [results[0] if out is None else out.copy_(results[0]), *results[1:]]


def _buffers(*pairs: tuple[Tensor, Tensor | None]) -> list[Tensor]:
    return [torch.empty_like(tensor) if given is None else given for tensor, given in pairs]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> list[Tensor]:
    scores = p_dropout, _scale(q, softmax_scale, gen), is_causal, window_size_left, window_size_right, softcap
    return _into(out, passes.flash_attn_forward(q, k, v, *scores, alibi_slopes, return_softmax))


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> list[Tensor]:
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = p_dropout, _scale(q, softmax_scale, gen), is_causal, window_size_left, window_size_right, softcap
    rest = alibi_slopes, return_softmax, block_table, leftpad_k, seqused_k, zero_tensors
    return _into(out, passes.flash_attn_varlen_forward(q, k, v, *(packing + scores + rest)))


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> list[Tensor]:
    dq, dk, dv = _buffers((q, dq), (k, dk), (v, dv))
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    scores = p_dropout, _scale(q, softmax_scale, gen), is_causal, window_size_left, window_size_right, softcap
    return [dq, dk, dv, passes.flash_attn_backward(*tensors, *scores, alibi_slopes, deterministic, rng_state)]


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> list[Tensor]:
    dq, dk, dv = _buffers((q, dq), (k, dk), (v, dv))
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = p_dropout, _scale(q, softmax_scale, gen), is_causal, window_size_left, window_size_right, softcap
    rest = alibi_slopes, deterministic, rng_state, zero_tensors
    return [dq, dk, dv, passes.flash_attn_varlen_backward(*(tensors + packing + scores + rest))]


def fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    is_rotary_interleaved: bool = False,
    num_splits: int = 1,
) -> list[Tensor]:
    tensors = (
        q,
        kcache,
        vcache,
        k,
        v,
        rotary_cos,
        rotary_sin,
        seqlens_k,
        cache_batch_idx,
        leftpad_k,
        block_table,
    )
    scores = softmax_scale, is_causal, (window_size_left, window_size_right), softcap
    rest = is_rotary_interleaved, alibi_slopes, num_splits, True
    return _into(out, compat.flash_attn_with_kvcache(*tensors, *scores, *rest))
