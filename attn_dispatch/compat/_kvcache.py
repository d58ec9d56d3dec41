"""flash-attn 2's decoding function: rotate, append to the cache, attend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._api import attention
from .._contract.append import Append, Step
from .._contract.arguments import BOTTOM_RIGHT_WISH, INVARIANCE_WISH
from .._contract.call import accumulator_dtype
from .._contract.kinds import INDEX_DTYPES
from .._contract.loose import as_int
from .._contract.validation import reject
from .._execution.append import find_plan, may_read_indices, pages_of, run_plan, write_tokens
from ._flash_attn import described, returns_tensor_by_default, score_options


@torch.no_grad()
@returns_tensor_by_default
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
    A row whose pages, or whose `cache_batch_idx`, are negative is padding: it writes nothing and gets zeros.
    `num_splits=1` asks for the same bits in any batch, as the `batch_invariant` setting does.
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 4:
            reject(name, described(tensor), "rank 4, (batch, length, heads, dim)")
    batch, cache_seqlens = q.shape[0], as_int("cache_seqlens", cache_seqlens)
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
    else:
        _require_indices("block_table", block_table, q)
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])

    added = _new_tokens(k, v, k_cache, v_cache, q)
    if k is not None and cache_seqlens is None:
        reject("cache_seqlens", None, "the cache's lengths, since k and v are to be appended")
    lengths = capacity if cache_seqlens is None and block_table is not None else cache_seqlens
    if lengths is not None and not isinstance(lengths, int):
        lengths = _per_row("cache_seqlens", lengths, q)
    # Without causality or a window, flash-attn puts every query at the first new position.
    step = Step(q.shape[1], bool(rotary_interleaved), bool(causal) or any(side >= 0 for side in window_size))
    new = (k_cache.new_empty(batch, 0, *k_cache.shape[2:]),) * 2 if k is None or v is None else (k, v)
    t = Append(k_cache, v_cache, *new, lengths if isinstance(lengths, Tensor) else None, block_table)
    if rotary_cos is not None or rotary_sin is not None:
        if k is None or lengths is None:
            reject("rotary_cos", "a tensor", "None without new k and v to rotate")
        cos, sin = checked_tables(rotary_cos, rotary_sin, q)
        t = t._replace(q=q, cos=cos, sin=sin)

    q_offset = None
    if lengths is not None:
        _check_index_values(t, step, lengths, "block_table" if cache_batch_idx is None else "cache_batch_idx")
        length = lengths if isinstance(lengths, int) else 0
        if (added or block_table is not None) and (plan := find_plan(t, "bshd", step)):
            rotated_q, results = run_plan(plan, t, length)
            assert results is not None
            q, (lengths, q_offset) = q if rotated_q is None else rotated_q, results.unbind()
        else:
            q, lengths, q_offset = _step_in_torch(t, step, q, _lengths_before(t, length))
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options[BOTTOM_RIGHT_WISH] = True
    if num_splits == 1:
        options[INVARIANCE_WISH] = True
    return attention(
        q,
        k_cache,
        v_cache,
        # A row's keys end at its first token without a page. Its queries keep their positions.
        q_offset=q_offset if block_table is not None and added > 1 else None,
        kv_starts=cache_leftpad,
        kv_lens=lengths,
        block_table=block_table,
        return_lse=return_softmax_lse,
        **options,
    )


def _per_row(name: str, tensor: object, q: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.shape != q.shape[:1]:
        reject(name, described(tensor), f"shape ({q.shape[0]},)")
    _require_indices(name, tensor, q)
    return tensor


def _require_indices(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.dtype not in INDEX_DTYPES or tensor.device != q.device:
        reject(name, f"{tensor.dtype} on {tensor.device}", f"int32 or int64 on {q.device}")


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


def _is_readable(tensor: Tensor) -> bool:
    """Tell whether reading needs no wait for the device, or `check_inputs` allows one."""
    return (tensor.is_cpu and not torch.compiler.is_compiling()) or may_read_indices(tensor)


def _check_index_values(t: Append, step: Step, lengths: int | Tensor, table_name: str) -> None:
    readable, added = _is_readable(t.k_cache), t.k.shape[1]
    if not (readable or isinstance(lengths, int)):
        return
    before = _lengths_before(t, lengths if isinstance(lengths, int) else 0) if readable else None
    known = [lengths] if isinstance(lengths, int) else _lengths_before(t, 0).tolist()
    t = t.canonical("bshd")
    _check_lengths(known, added, t.capacity, "slots in the cache")
    if t.cos is not None:
        rotated_tokens = max(added, step.q_len if step.queries_advance else 1)
        _check_lengths(known, rotated_tokens, t.cos.shape[0], "rows of rotary_cos")
    if before is not None and t.block_table is not None and t.capacity:
        pool = t.k_cache.shape[0]
        for page in pages_of(t, *_places(before, added)).flatten().tolist():
            if page >= pool:
                reject(table_name, page, f"indices below the cache's {pool}, or negative ones for padding")


def _check_lengths(lengths: list[int], added: int, limit: int, what: str) -> None:
    for value in lengths:
        if not 0 <= value <= limit - added:
            reject("cache_seqlens", value, f"0 to {limit - added}, for {added} new tokens and {limit} {what}")


def _lengths_before(t: Append, length: int) -> Tensor:
    lengths = torch.full(t.k.shape[:1], length, device=t.k.device) if t.kv_lens is None else t.kv_lens
    return lengths if t.block_table is None else lengths.masked_fill((t.block_table < 0).all(1), 0)


def _places(before: Tensor, added: int) -> tuple[Tensor, Tensor]:
    rows = torch.arange(before.shape[0], device=before.device)[:, None]
    return rows.expand(-1, added), _positions(before, added)


def _step_in_torch(t: Append, step: Step, q: Tensor, before: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Do what csrc/cache/append.cu does. Return q, kv_lens and q_offset."""
    added = t.k.shape[1]
    if t.cos is not None and t.sin is not None:
        steps = step.q_len if step.queries_advance else 1
        q = rotated(q, t.cos, t.sin, _positions(before, steps), step.interleaved)
        t = t._replace(k=rotated(t.k, t.cos, t.sin, _positions(before, added), step.interleaved))
    t = t.canonical("bshd")
    if added == 0 or t.capacity == 0:
        return q, before, None
    rows, positions = _places(before, added)
    limit = t.capacity if t.cos is None else min(t.capacity, t.cos.shape[0])
    write_tokens(t, rows, positions, (before[:, None] >= 0) & (positions < limit))
    with_pages = (pages_of(t, rows, positions) >= 0).cumprod(1).sum(1, dtype=before.dtype)
    return q, before + with_pages, before + (added - step.q_len)


def checked_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(cos, Tensor) or cos.dim() != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > q.shape[3]:
        reject("rotary_cos", described(cos), f"shape (positions, at most {q.shape[3] // 2})")
    if not isinstance(sin, Tensor) or sin.shape != cos.shape:
        reject("rotary_sin", described(sin), f"rotary_cos's {described(cos)}")
    return cos, sin


def _positions(first: Tensor, count: int) -> Tensor:
    return first[:, None] + torch.arange(count, device=first.device)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half, positions = cos.shape[1], positions.clamp(0, cos.shape[0] - 1)
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin = (table[positions][:, :, None].to(accumulator_dtype(x.dtype)) for table in (cos, sin))
    real, imaginary = x[..., first], x[..., second]
    out = x.clone()
    out[..., first] = real * cos - imaginary * sin
    out[..., second] = real * sin + imaginary * cos
    return out
