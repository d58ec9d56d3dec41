"""SageAttention's functions. They permit 8-bit products, unless the user has set `precision` to "exact"."""

from typing import Any

import torch
from torch import Tensor

from .._contract.errors import UnsupportedError
from .._contract.validation import reject
from ._autocast import attend_as_original
from ._flash_attn import add_packing, described

_LAYOUTS = {"HND": "bhsd", "NHD": "bshd"}
# These steer SageAttention's rounding, or allow what is always allowed here.
_WITHOUT_EFFECT = frozenset(
    {"smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend", "enable_gqa"}
)


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """Attention on (batch, heads, length, dim) tensors or, for "NHD", (batch, length, heads, dim) ones.

    With `return_lse`, return the output and the LSE (batch, heads, length). Programs put this function in the
    place of torch's SDPA, so `attn_mask`, `dropout_p`, `scale` and `is_causal` mean what they do there.
    """
    if not isinstance(tensor_layout, str) or tensor_layout not in _LAYOUTS:
        reject("tensor_layout", repr(tensor_layout), "'HND' or 'NHD'")
    options = _options(is_causal, sm_scale, kwargs)
    options.update(layout=_LAYOUTS[tensor_layout], return_lse=return_lse)
    results = attend_as_original(q, k, v, options)
    return (results[0].contiguous(), results[1]) if return_lse else results.contiguous()


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """sageattn on packed (tokens, heads, dim) tensors."""
    options = _options(is_causal, sm_scale, kwargs)
    add_packing(options, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out: Tensor = attend_as_original(q, k, v, options)
    return out.contiguous()


def sageattn_by_kernel(q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", **kwargs: Any) -> Any:
    """Any function that names one of SageAttention's kernels. Each orders its later arguments differently."""
    return sageattn(q, k, v, tensor_layout, **kwargs)


def _options(is_causal: bool, sm_scale: float | None, others: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": "top_left" if is_causal else False, "scale": sm_scale}
    options["_prefers_8bit"] = True
    for name, value in others.items():
        if value is None or name in _WITHOUT_EFFECT:
            continue
        if name == "attn_mask":
            if not isinstance(value, Tensor) or value.dim() > 4:
                reject(name, described(value), "a tensor that broadcasts to (batch, heads, queries, keys)")
            options["mask" if value.dtype == torch.bool else "bias"] = value[(None,) * (4 - value.dim())]
        elif name == "scale" and sm_scale is not None:
            reject(name, value, "None with sm_scale")
        elif name in ("scale", "dropout_p"):
            options[name] = value
        else:
            raise UnsupportedError(f"sageattn: attn_dispatch does not serve the argument {name!r}")
    return options
