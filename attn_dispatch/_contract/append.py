"""What it means to write new tokens into a cache."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from .call import accumulator_dtype
from .kinds import FLOAT_DTYPES, FLOATS, INDEX_DTYPES, QUANTIZED_DTYPES
from .layout import to_canonical
from .overlap import share_memory
from .validation import broadcasts, reject, require_own_places

# What an append may write.
STORED = ("k_cache", "v_cache", "k_scale", "v_scale")


class Append(NamedTuple):
    """The tensors of append_kv(), or of a Step."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    kv_lens: Tensor | None
    block_table: Tensor | None = None
    cu_seqlens: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    # With these three, q and k are rotated by their positions.
    q: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None

    def canonical(self, layout: str) -> "Append":
        """View the tensors with axes (batch or page, head, token, dim). Scales get the cache's shape."""
        packed = self.cu_seqlens is not None
        k_cache, k, k_scale = _canonical_side(self.k_cache, self.k, self.k_scale, packed, layout)
        v_cache, v, v_scale = _canonical_side(self.v_cache, self.v, self.v_scale, packed, layout)
        q = None if self.q is None else to_canonical(self.q, False, layout)
        indices = self.kv_lens, self.block_table, self.cu_seqlens  # Older Dynamo can't follow _replace().
        return Append(k_cache, v_cache, k, v, *indices, k_scale, v_scale, q, self.cos, self.sin)

    @property
    def is_latent(self) -> bool:
        """Whether the cache's values are columns of its keys, so that writing `k` also stores them."""
        return self.k_cache.dtype == self.v_cache.dtype and _is_columns_of(self.v_cache, self.k_cache)


def capacity_of(t: Append) -> int:
    """Return the most tokens that a row of a canonical cache holds. torch 2.6 can't compile a property."""
    return t.k_cache.shape[2] * (1 if t.block_table is None else t.block_table.shape[1])


def _canonical_side(
    cache: Tensor, new: Tensor, scale: Tensor | None, packed: bool, layout: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    if scale is not None:
        scale = to_canonical(scale.expand(*cache.shape[:-1], 1), False, layout)
    return to_canonical(cache, False, layout), to_canonical(new, packed, layout), scale


class Step(NamedTuple):
    """flash-attn's form of an append: `kv_lens` are the lengths before it, and attention's arguments result.

    A row with no page has no keys, and a row's keys end at its first new token without a page.
    """

    q_len: int
    interleaved: bool  # Rotation pairs neighbouring dims, and otherwise the two halves.
    queries_advance: bool  # Otherwise all are rotated as if at the first new position.


def is_per_token(scale: Tensor, cache: Tensor) -> bool:
    """Tell whether a scale, in the cache's shape, has its own place for each token and head."""
    return all(scale.stride(axis) != 0 or cache.shape[axis] == 1 for axis in range(3))


def validate_append(t: Append, layout: str) -> None:
    """Raise InputError unless append_kv()'s arguments are well formed."""
    if layout not in ("bhsd", "bshd"):
        reject("layout", repr(layout), "'bhsd' or 'bshd'")
    for place, name in enumerate(Append._fields):
        x = t[place]
        if x is not None or name in ("k_cache", "v_cache", "k", "v", "kv_lens"):
            if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
                reject(name, type(x).__name__, "a dense tensor")
            if x.device != t.k_cache.device:
                reject(name, f"one on {x.device}", f"a tensor on k_cache's device, {t.k_cache.device}")
            if name in ("kv_lens", "block_table", "cu_seqlens") and x.dtype not in INDEX_DTYPES:
                reject(name, x.dtype, "int32 or int64")
    _check_side("k", t.k_cache, t.k, t.k_scale, t.cu_seqlens is not None, layout)
    _check_side("v", t.v_cache, t.v, t.v_scale, t.cu_seqlens is not None, layout)
    for name, of_k, of_v in (("_cache", t.k_cache, t.v_cache), ("", t.k, t.v)):
        if of_v.shape[:-1] != of_k.shape[:-1] or of_v.dtype != of_k.dtype:
            expected = f"k{name}'s {of_k.dtype}, and its shape {tuple(of_k.shape)} on all axes but the last"
            reject(f"v{name}", f"{of_v.dtype} of shape {tuple(of_v.shape)}", expected)

    batch = t.k.shape[0]
    if t.cu_seqlens is not None:
        if t.cu_seqlens.dim() != 1 or t.cu_seqlens.shape[0] == 0:
            reject("cu_seqlens", f"shape {tuple(t.cu_seqlens.shape)}", "shape (sequences + 1,)")
        batch = t.cu_seqlens.shape[0] - 1
    if t.kv_lens is not None and t.kv_lens.shape != (batch,):
        reject("kv_lens", f"shape {tuple(t.kv_lens.shape)}", f"shape ({batch},)")
    if t.block_table is None:
        if t.k_cache.shape[0] != batch:
            reject("k_cache", f"{t.k_cache.shape[0]} rows", f"{batch} rows, or a block_table")
    elif t.block_table.dim() != 2 or t.block_table.shape[0] != batch:
        reject("block_table", f"shape {tuple(t.block_table.shape)}", f"shape ({batch}, pages per row)")


def _check_side(
    name: str, cache: Tensor, new: Tensor, scale: Tensor | None, packed: bool, layout: str
) -> None:
    if cache.dim() != 4 or cache.shape[3] == 0:
        reject(f"{name}_cache", f"shape {tuple(cache.shape)}", f"rank 4, in layout {layout!r}")
    require_own_places(f"{name}_cache", cache)
    if cache.dtype not in (*FLOAT_DTYPES, *QUANTIZED_DTYPES):
        reject(f"{name}_cache", cache.dtype, "a float dtype, int8 or float8_e4m3fn")
    if new.dtype not in FLOAT_DTYPES:
        reject(name, new.dtype, FLOATS.expected)
    heads, dim = cache.shape[2 if layout == "bshd" else 1], cache.shape[3]
    by_token = packed or layout == "bshd"
    if new.dim() != 4 - packed or new.shape[-2 if by_token else -3] != heads or new.shape[-1] != dim:
        axes = f"tokens, {heads}" if by_token else f"{heads}, tokens"
        reject(name, f"shape {tuple(new.shape)}", f"shape ({'' if packed else 'batch, '}{axes}, {dim})")

    if (scale is None) == (cache.dtype in QUANTIZED_DTYPES):
        given, expected = (None, "a scale") if scale is None else ("one", "None")
        reject(f"{name}_scale", given, f"{expected}, since the cache is {cache.dtype}")
    if scale is not None:
        shape = (*cache.shape[:-1], 1)
        if scale.dtype not in FLOAT_DTYPES or not broadcasts(scale, shape):
            given = f"{scale.dtype} of shape {tuple(scale.shape)}"
            reject(f"{name}_scale", given, f"floats in a shape that broadcasts to {shape}")
        if is_per_token(scale.expand(shape), cache):
            require_own_places(f"{name}_scale", scale)
            if scale.dtype != accumulator_dtype(scale.dtype):
                expected = "float32 or float64, since scales for each token are written"
                reject(f"{name}_scale", scale.dtype, expected)


def check_overlaps(t: Append) -> None:
    """Raise InputError if one write would undo another. `t` is canonical, and has addresses."""
    names = [name for name in STORED if getattr(t, name) is not None]
    per_token = [name for name in names[2:] if is_per_token(getattr(t, name), t.k_cache)]
    if t.is_latent and len(per_token) == 1:
        expected = "both for each token or neither, since v_cache is a view of k_cache"
        reject("k_scale, v_scale", f"only {per_token[0]} for each token", expected)
    for first, second in itertools.combinations(names, 2):
        a, b = getattr(t, first), getattr(t, second)
        if first == "k_scale":
            allowed = not per_token or (t.is_latent and a.dtype == b.dtype and _is_columns_of(b, a))
        else:
            allowed = second == "v_cache" and t.is_latent
        # Paged views of one pool may overlap by whole pages, if the table names only pages that don't.
        if t.block_table is not None:
            a, b = a[:1], b[:1]
        if not allowed and share_memory(a, b):
            expected = "memory of its own, except in a latent cache, whose values are columns of its keys"
            reject(second, f"one that overlaps {first}", expected)


def _is_columns_of(part: Tensor, whole: Tensor) -> bool:
    """Tell whether `part` is `whole[..., a:b]`."""
    start, step = part.data_ptr() - whole.data_ptr(), whole.stride(3) * whole.itemsize
    return (
        0 <= start <= (whole.shape[3] - part.shape[3]) * step
        and start % max(step, 1) == 0
        and part.shape[:3] == whole.shape[:3]
        and all(part.stride(axis) == whole.stride(axis) or part.shape[axis] == 1 for axis in range(4))
    )
