"""flash-attn 2's decoding function: rotate, append to the cache, attend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._contract.append import Append, Step, capacity_of
from .._contract.call import accumulator_dtype
from .._contract.kinds import INDEX_DTYPES
from .._contract.loose import as_int
from .._contract.validation import reject
from .._ops.append import find_plan, may_read_indices, pages_of, run_plan, write_tokens
from .._torch.library import define_operator
from .._torch.onnx import is_exporting_to_onnx
from ._autocast import attend_as_original, cast, concatenated, under_autocast
from ._flash_attn import described, returns_tensor_by_default, score_options

# The cosines, the sines, and the last two fields of a Step.
Rotary = tuple[Tensor | None, Tensor | None, bool, bool]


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
) -> Any:
    """Write `k` and `v` into the caches from `cache_seqlens` on, in place, and attend to them. No gradient.

    Tensors are (batch, length, heads, dim); with `block_table`, the caches' first axis counts pages.
    `rotary_cos` and `rotary_sin`, (positions, rotated dims / 2), rotate `q` and `k` first.
    A row whose pages, or whose `cache_batch_idx`, are negative is padding: it writes nothing and gets zeros.
    `num_splits=1` asks for the same bits in any batch, as the `batch_invariant` setting does.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["kv_starts"], options["return_lse"] = cache_leftpad, return_softmax_lse
    if num_splits == 1:
        options["_batch_invariant"] = True
    rotary = rotary_cos, rotary_sin, bool(rotary_interleaved), queries_advance(causal, window_size)
    q, k_cache, v_cache = append_step(
        q, k_cache, v_cache, k, v, cache_seqlens, cache_batch_idx, block_table, rotary, options
    )
    return attend_as_original(q, k_cache, v_cache, options)


def queries_advance(causal: bool, window: Sequence[int]) -> bool:
    """Without causality or a window, flash-attn rotates every query as if at the first new position."""
    return bool(causal) or any(side >= 0 for side in window)


def append_step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    block_table: Tensor | None,
    rotary: Rotary,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate and append. Return attention()'s q, k and v, and add the cache's arguments to `options`."""
    rotary_cos, rotary_sin, interleaved, advance = rotary
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 4:
            reject(name, described(tensor), "rank 4, (batch, length, heads, dim)")
    batch, cache_seqlens = q.shape[0], as_int("cache_seqlens", cache_seqlens)
    if cache_batch_idx is not None:
        if block_table is not None:
            reject("cache_batch_idx", "a tensor", "None with block_table")
        # Each row of the cache is one large page, which saves gathering the rows.
        block_table = per_row("cache_batch_idx", cache_batch_idx, batch, q)[:, None]
    elif block_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        if k_cache.shape[0] != batch:
            reject("k_cache", described(k_cache), f"at least q's {batch} rows")
    elif not isinstance(block_table, Tensor) or block_table.dim() != 2 or block_table.shape[0] != batch:
        reject("block_table", described(block_table), f"shape ({batch}, pages per row)")
    else:
        _require_indices("block_table", block_table, q)
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])

    if under_autocast(q):
        q, k, v = [cast(x, k_cache.dtype) for x in (q, k, v)]
    added = _new_tokens(k, v, k_cache, v_cache, q)
    if k is not None and cache_seqlens is None:
        reject("cache_seqlens", None, "the cache's lengths, since k and v are to be appended")
    lengths = capacity if cache_seqlens is None and block_table is not None else cache_seqlens
    if lengths is not None and not isinstance(lengths, int):
        lengths = per_row("cache_seqlens", lengths, batch, q)
    step = Step(q.shape[1], interleaved, advance)
    new = (k_cache.new_empty(batch, 0, *k_cache.shape[2:]),) * 2 if k is None or v is None else (k, v)
    cos = sin = None
    if rotary_cos is not None or rotary_sin is not None:
        if k is None or lengths is None:
            reject("rotary_cos", "a tensor", "None without new k and v to rotate")
        cos, sin = checked_tables(rotary_cos, rotary_sin, q)
    # Even with no rotation the step takes q, and gives NaN to a row whose new tokens don't fit.
    queries = q if added or cos is not None else None
    kv_lens = lengths if isinstance(lengths, Tensor) else None
    t = Append(k_cache, v_cache, *new, kv_lens, block_table, q=queries, cos=cos, sin=sin)

    q_offset = None
    if lengths is not None:
        table_name = "block_table" if cache_batch_idx is None else "cache_batch_idx"
        length, before = lengths if isinstance(lengths, int) else 0, None
        if torch.compiler.is_compiling() and q.is_cpu and not is_exporting_to_onnx():
            before = torch.ops.attn_dispatch.checked_cache_seqlens(
                k_cache.detach(),
                t.k.detach(),
                _lengths_before(t, length),
                block_table,
                cos,
                *step,
                table_name,
            )
        else:
            _check_index_values(t, step, lengths, table_name)
        if (added or block_table is not None) and (plan := find_plan(t, "bshd", step)):
            rotated_q, results = run_plan(plan, t, length)
            assert results is not None
            q, (lengths, q_offset) = q if rotated_q is None else rotated_q, results.unbind()
        else:
            before = _lengths_before(t, length) if before is None else before
            q, lengths, q_offset = _step_in_torch(t, step, q, before)
    options["kv_lens"], options["block_table"], options["_bottom_right"] = lengths, block_table, True
    if block_table is not None and added > 1:
        # A row's keys end at its first token without a page. Its queries keep their positions.
        options["q_offset"] = q_offset
    return q, k_cache, v_cache


def per_row(name: str, tensor: object, batch: int, q: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.shape != (batch,):
        reject(name, described(tensor), f"shape ({batch},)")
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


def _check_index_values(t: Append, step: Step, lengths: int | Tensor, table_name: str) -> None:
    readable, added = may_read_indices(t.k_cache), t.k.shape[1]
    if not (readable or isinstance(lengths, int)):
        return
    before = _lengths_before(t, lengths if isinstance(lengths, int) else 0) if readable else None
    known = [lengths] if isinstance(lengths, int) else _lengths_before(t, 0).tolist()
    t = t.canonical("bshd")
    _check_lengths(known, added, capacity_of(t), "slots in the cache")
    if t.cos is not None:
        rotated_tokens = max(added, step.q_len if step.queries_advance else 1)
        _check_lengths(known, rotated_tokens, t.cos.shape[0], "rows of rotary_cos")
    if before is not None and t.block_table is not None and capacity_of(t):
        pool = t.k_cache.shape[0]
        for page in pages_of(t, *_places(before, added)).flatten().tolist():
            if page >= pool:
                reject(table_name, page, f"indices below the cache's {pool}, or negative ones for padding")


def _checked_cache_seqlens(
    cache: Tensor, new: Tensor, lengths: Tensor, table: Tensor | None, cos: Tensor | None, *rest: Any
) -> Tensor:
    """Check a step when its graph runs. The writes depend on the result, and so come afterwards."""
    _check_index_values(
        Append(cache, cache, new, new, lengths, table, cos=cos), Step(*rest[:-1]), lengths, rest[-1]
    )
    return lengths.clone(memory_format=torch.contiguous_format)


define_operator(
    "checked_cache_seqlens",
    "(Tensor cache, Tensor new, Tensor lengths, Tensor? table, Tensor? cos, SymInt q_len, bool interleaved, "
    "bool queries_advance, str table_name) -> Tensor",
    _checked_cache_seqlens,
    lambda *given: given[2].new_empty(given[2].shape),
)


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
        k = rotated(t.k, t.cos, t.sin, _positions(before, added), step.interleaved)
        # Older Dynamo can't follow _replace().
        t = Append(t.k_cache, t.v_cache, k, t.v, t.kv_lens, t.block_table, cos=t.cos, sin=t.sin)
    t = t.canonical("bshd")
    if added == 0:
        return q, before, None
    limit = capacity_of(t) if t.cos is None else min(capacity_of(t), t.cos.shape[0])
    q = q.masked_fill(((before < 0) | (before > limit - added))[:, None, None, None], torch.nan)
    if capacity_of(t) == 0:
        return q, before, None
    rows, positions = _places(before, added)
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


def token_positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Return each token's position as (1 or batch, length). Packed tokens come in a batch of 1."""
    tokens = torch.arange(x.shape[1], device=x.device)[None]
    if cu_seqlens is None:
        return tokens + (offsets.reshape(-1, 1) if isinstance(offsets, Tensor) else offsets)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    by_sequence = isinstance(offsets, Tensor) and offsets.dim() > 0
    return tokens - cu_seqlens[sequence] + (offsets[sequence] if by_sequence else offsets)  # type: ignore[index]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Rotate (batch, length, heads, dim). A position that the tables lack gives NaN."""
    half, rows = cos.shape[1], positions.clamp(0, cos.shape[0] - 1)
    cos, sin = (table[rows][:, :, None].to(accumulator_dtype(x.dtype)) for table in (cos, sin))
    cos = cos.masked_fill((rows != positions)[:, :, None, None], torch.nan)
    axis = -1 if interleaved else -2
    real, imaginary = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return concatenated([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)
