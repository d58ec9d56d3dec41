"""The launch that writes new tokens into a cache."""

import torch
from torch import Tensor

from .._core import Append, AppendPlan, Blank, Device, Step, capacity_of, get_config, is_aligned, is_per_token
from ..jit import compiler
from . import abi
from .params import DTYPE_CODES, MAX_BLOCKS, MAX_LENGTH, address, ceil_div, row_strides, typed_strides

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_WARPS = 4
_WIDE_RUN = 4  # Elements that a lane moves at once, where alignment allows.


def _rows(t: Append) -> list[Tensor]:
    return [x for x in (t.k_cache, t.v_cache, t.k, t.v, t.q) if x is not None]


def _items(t: Append) -> int:
    return sum(x.shape[:3].numel() for x in (t.k, t.v, t.q) if x is not None)


def serves(t: Append) -> bool:
    """A Step comes unvalidated. What is wrong with it is left for torch's operations to name."""
    floats = [x for x in (t.k, t.v, t.q, t.cos, t.sin, t.k_scale, t.v_scale) if x is not None]
    return (
        all(x.stride(3) == 1 and x.dtype != torch.float64 for x in _rows(t))
        and all(x.dtype in _FLOATS for x in floats)
        and all(x is None or x.device == t.k.device for x in t)
        and (t.k_cache.dtype, t.k_cache.shape[:3]) == (t.v_cache.dtype, t.v_cache.shape[:3])
        and (t.q is None or (t.q.dtype, t.q.shape[3]) == (t.k.dtype, t.k.shape[3]))
        and 0 < capacity_of(t) <= MAX_LENGTH
        and _items(t) < MAX_BLOCKS // 2
    )


def variant(t: Append) -> compiler.Variant:
    wide = all(x.shape[3] % _WIDE_RUN == 0 and is_aligned(x, _WIDE_RUN * x.itemsize) for x in _rows(t))
    defines = {
        "DTYPE": DTYPE_CODES[t.k.dtype],
        "KV_DTYPE": DTYPE_CODES[t.k_cache.dtype],
        "RUN": _WIDE_RUN if wide else 1,
    }
    return compiler.Variant("cache/append.cu", 32 * _WARPS, 0, tuple(defines.items()))


def _side(source: Tensor | None, target: Tensor | None, scales: Tensor | None = None) -> bytes:
    if source is None or target is None:
        return b""
    return abi.AppendSide(
        source=row_strides(source),
        target=row_strides(target),
        scales=row_strides(scales),
        items=source.shape[:3].numel(),
        heads=source.shape[1],
        tokens=source.shape[2],
        dim=source.shape[3],
        scale_dtype=0 if scales is None else DTYPE_CODES[scales.dtype],
        writes_scales=scales is not None and is_per_token(scales, target),
    )


class KernelAppend(AppendPlan):
    def __init__(self, backend: str, device: Device, t: Append, step: Step | None) -> None:
        if t.is_latent:  # The values get no warps. Those of the keys write their scales.
            t = t._replace(v=t.v[:0])
        batch, where = t.k.shape[0] if t.cu_seqlens is None else len(t.cu_seqlens) - 1, t.k.device
        self._lengths = Blank.contiguous((2, batch), torch.int64, where) if step else None
        self._q = None if t.q is None else Blank.contiguous(t.q.transpose(1, 2).shape, t.q.dtype, where)
        self._blocks = ceil_div(_items(t) + (batch if step else 0), _WARPS) if batch else 0
        self._problem = abi.AppendProblem(
            k=_side(t.k, t.k_cache, t.k_scale),
            v=_side(t.v, t.v_cache, t.v_scale),
            q=_side(t.q, self._q.meta().transpose(1, 2) if self._q else None),
            **{
                name: typed_strides(getattr(t, name))
                for name in ("kv_lens", "block_table", "cu_seqlens", "cos", "sin")
            },
            batch=batch,
            pages=t.k_cache.shape[0],
            page_size=t.k_cache.shape[2],
            capacity=capacity_of(t),
            positions=capacity_of(t) if t.cos is None else len(t.cos),
            pairs=0 if t.cos is None else t.cos.shape[1],
            step_queries=step.q_len if step else 0,
            interleaved=bool(step and step.interleaved),
            queries_advance=bool(step and step.queries_advance),
        )
        (self._kernel,) = compiler.load(backend, device, [variant(t)], get_config().cache_dir)

    def run(self, tensors: Append, length: int) -> tuple[Tensor | None, Tensor | None]:
        q, lengths = self._q.new() if self._q else None, self._lengths.new() if self._lengths else None
        if self._blocks:
            addresses = map(address, (*tensors, q, lengths))
            self._kernel.launch(self._blocks, abi.AppendArguments(*addresses, length, self._problem))
        return q, lengths
