"""flash-attn 2's decoding function: rotate, append to the cache, attend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._api import attention
from .._call import accumulator_dtype
from .._settings import get_config
from .._validate import INDEX_DTYPES, reject
from ._flash_attn import described, score_options


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Write `k` and `v` into the caches from `cache_seqlens` on, in place, and attend to them. No gradient.

    Tensors are (batch, length, heads, dim); with `block_table`, the caches' first axis counts pages.
    `rotary_cos` and `rotary_sin`, (positions, rotated dims / 2), rotate `q` and `k` first.
    `num_splits` is ignored: it only steers flash-attn's kernel.
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 4:
            reject(name, described(tensor), "rank 4, (batch, length, heads, dim)")
    batch = q.shape[0]
    if cache_batch_idx is not None:
        if block_table is not None:
            reject("cache_batch_idx", "a tensor", "None with block_table")
        # Each row of the cache is one large page, which saves gathering the rows.
        block_table = _per_row("cache_batch_idx", cache_batch_idx, q)[:, None]
    elif block_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        if k_cache.shape[0] != batch:
            reject("k_cache", described(k_cache), f"at least q's {batch} rows")
    elif not isinstance(block_table, Tensor) or block_table.dim() != 2 or block_table.shape[0] != batch:
        reject("block_table", described(block_table), f"shape ({batch}, pages per row)")
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])

    added = _new_tokens(k, v, k_cache, v_cache, q)
    if k is not None and cache_seqlens is None:
        reject("cache_seqlens", None, "the cache's lengths, since k and v are to be appended")
    lengths = capacity if cache_seqlens is None and block_table is not None else cache_seqlens
    if lengths is not None:
        lengths = _checked_lengths(lengths, added, capacity, q)
    if rotary_cos is not None or rotary_sin is not None:
        if k is None or lengths is None:
            reject("rotary_cos", "a tensor", "None without new k and v to rotate")
        cos, sin = _checked_tables(rotary_cos, rotary_sin, q)
        # Without causality or a window, flash-attn puts every query at the first new position.
        steps = q.shape[1] if causal or any(side >= 0 for side in window_size) else 1
        _check_lengths(cache_seqlens, max(added, steps), cos.shape[0], "rows of rotary_cos")
        q = _rotated(q, cos, sin, _positions(lengths, steps), rotary_interleaved)
        k = _rotated(k, cos, sin, _positions(lengths, added), rotary_interleaved)
    if k is not None and v is not None and lengths is not None:
        slots = _positions(lengths, added)
        if block_table is None:
            rows = torch.arange(batch, device=q.device)[:, None]
        else:
            rows, slots = block_table.gather(1, slots // k_cache.shape[1]), slots % k_cache.shape[1]
        k_cache[rows, slots] = k
        v_cache[rows, slots] = v
        lengths = lengths + added
    return attention(
        q,
        k_cache,
        v_cache,
        kv_starts=cache_leftpad,
        kv_lens=lengths,
        block_table=block_table,
        return_lse=return_softmax_lse,
        **score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )


def _per_row(name: str, tensor: object, q: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.shape != q.shape[:1]:
        reject(name, described(tensor), f"shape ({q.shape[0]},)")
    if tensor.dtype not in INDEX_DTYPES or tensor.device != q.device:
        reject(name, f"{tensor.dtype} on {tensor.device}", f"int32 or int64 on {q.device}")
    return tensor


def _new_tokens(k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, q: Tensor) -> int:
    """Check k and v before either cache is written, and return their length."""
    if k is None and v is None:
        return 0
    added = k.shape[1] if isinstance(k, Tensor) and k.dim() == 4 else 1
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (q.shape[0], added, *cache.shape[2:])
        if not isinstance(new, Tensor) or new.shape != shape:
            reject(name, described(new), f"shape {shape}")
        if new.dtype != cache.dtype or new.device != cache.device:
            reject(name, f"{new.dtype} on {new.device}", f"its cache's {cache.dtype} on {cache.device}")
    return added


def _checked_lengths(lengths: int | Tensor, added: int, capacity: int, q: Tensor) -> Tensor:
    tensor = torch.full(q.shape[:1], lengths, device=q.device) if isinstance(lengths, int) else lengths
    tensor = _per_row("cache_seqlens", tensor, q)
    _check_lengths(lengths, added, capacity, "slots in the cache")
    return tensor


def _check_lengths(lengths: int | Tensor | None, added: int, limit: int, what: str) -> None:
    """Check the values, where that needs no wait for the device or `check_inputs` allows one."""
    if lengths is None or torch.compiler.is_compiling():
        return
    if isinstance(lengths, Tensor):
        may_wait = (
            lengths.is_cuda and get_config().check_inputs and not torch.cuda.is_current_stream_capturing()
        )
        values = lengths.tolist() if lengths.is_cpu or may_wait else []
    else:
        values = [lengths]
    for value in values:
        if not 0 <= value <= limit - added:
            reject("cache_seqlens", value, f"0 to {limit - added}, for {added} new tokens and {limit} {what}")


def _checked_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(cos, Tensor) or cos.dim() != 2 or 2 * cos.shape[1] > q.shape[3]:
        reject("rotary_cos", described(cos), f"shape (positions, at most {q.shape[3] // 2})")
    if not isinstance(sin, Tensor) or sin.shape != cos.shape:
        reject("rotary_sin", described(sin), f"rotary_cos's {described(cos)}")
    return cos, sin


def _positions(first: Tensor, count: int) -> Tensor:
    return first[:, None] + torch.arange(count, device=first.device)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin = (table[positions][:, :, None].to(accumulator_dtype(x.dtype)) for table in (cos, sin))
    real, imaginary = x[..., first], x[..., second]
    rotated = x.clone()
    rotated[..., first] = real * cos - imaginary * sin
    rotated[..., second] = real * sin + imaginary * cos
    return rotated
