"""Autocast leaves flash-attn, xformers and SageAttention alone, so we cast only what they would reject."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._contract.autocast import any_autocast
from .._ops.attend import attend

HALVES = (torch.float16, torch.bfloat16)
WITH_FLOAT32 = (*HALVES, torch.float32)


def under_autocast(q: object) -> bool:
    return (
        (is_compiling() or any_autocast())
        and isinstance(q, Tensor)
        and not q.is_meta
        and torch.is_autocast_enabled(q.device.type)
    )


def cast(x: Any, dtype: torch.dtype) -> Any:
    """Cast a tensor of a dtype that autocast touches, and leave anything else for validation."""
    return x.to(dtype) if isinstance(x, Tensor) and x.dtype in WITH_FLOAT32 else x


def concatenated(parts: list[Tensor], axis: int) -> Tensor:
    """torch.cat, which under one half dtype's autocast refuses tensors of the other."""
    if not under_autocast(parts[0]):
        return torch.cat(parts, axis)
    with torch.autocast(parts[0].device.type, enabled=False):
        return torch.cat(parts, axis)


def acceptable(q: Tensor, k: Tensor, v: Tensor, accepted: tuple[torch.dtype, ...]) -> tuple[Tensor, ...]:
    """Under autocast, give the tensors one accepted dtype. One that some have already loses the least."""
    present = [d for d in WITH_FLOAT32 if any(isinstance(x, Tensor) and x.dtype == d for x in (q, k, v))]
    if len(present) == 1 and present[0] in accepted:
        return q, k, v
    halves = [dtype for dtype in present if dtype in HALVES]
    dtype = halves[0] if len(halves) == 1 else torch.get_autocast_dtype(q.device.type)
    return cast(q, dtype), cast(k, dtype), cast(v, dtype)


def attend_as_original(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], accepted: tuple[torch.dtype, ...] = HALVES
) -> Any:
    """attend(), for a library that takes q, k and v in any one of the `accepted` dtypes."""
    if under_autocast(q):
        device = q.device.type
        dtype = torch.get_autocast_dtype(device)
        if not all(isinstance(x, Tensor) and x.dtype == dtype for x in (q, k, v)):
            q, k, v = acceptable(q, k, v, accepted)
            with torch.autocast(device, enabled=False):
                return attend(q, k, v, options)
    return attend(q, k, v, options)
