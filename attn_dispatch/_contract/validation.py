"""Checks on the types, shapes and places of arguments.

torch.compile traces validate() with symbolic sizes, so it compares sizes only where a valid call
fixes the outcome. Anything else would be a guard, and a recompile at another length.
"""

from typing import NoReturn

import torch
from torch import Tensor

from .arguments import ARGUMENTS, AXES, CAPTURED, DEFAULT_OPTIONS, Options, Tensors
from .errors import InputError
from .kinds import FLOAT_DTYPES, FLOATS, QUANTIZED_DTYPES
from .overlap import overlaps_itself, share_memory
from .symbolic import differ

_CAPTURED_BY = "a tensor that score_mod or mask_mod captures"


def validate(tensors: Tensors, options: Options) -> None:
    """Raise InputError unless the call is well formed."""
    _check_options(options)
    _check_placement(tensors)
    _check_dtypes(tensors)
    _check_combination(tensors, options)
    _check_shapes(tensors, options)
    if tensors.out is not None:
        _check_out(tensors.out, tensors, options)
    if tensors.captured_0 is not None:
        _check_captured(tensors)


def reject(argument: str, got: object, expected: str) -> NoReturn:
    raise InputError(f"{argument}: expected {expected}, got {got}")


def _check_options(options: Options) -> None:
    # Rows of the table that a traced call reads become guards, so absent arguments read none.
    for name, value in zip(Options._fields, options):  # noqa: B905 (older Dynamo has no strict zip)
        if (value is not None or DEFAULT_OPTIONS[name] is not None) and name in ARGUMENTS:
            kind = ARGUMENTS[name].scalar
            if kind is not None and not kind.accepts(value):
                reject(name, repr(value), kind.expected)


def _check_placement(tensors: Tensors) -> None:
    for name, tensor in zip(Tensors._fields, tensors):  # noqa: B905 (older Dynamo has no strict zip)
        if tensor is None and name not in ("q", "k", "v"):
            continue
        name = _CAPTURED_BY if name.startswith("captured_") else name
        if not isinstance(tensor, Tensor):
            reject(name, type(tensor).__name__, "a tensor")
        if tensor.is_nested or tensor.layout != torch.strided:
            reject(name, "a nested or sparse tensor", "a dense one (pack ragged batches with cu_seqlens_q)")
        if tensor.device != tensors.q.device:
            reject(name, f"one on {tensor.device}", f"a tensor on q's device, {tensors.q.device}")


def _check_dtypes(t: Tensors) -> None:
    if t.q.dtype not in FLOAT_DTYPES:
        reject("q", t.q.dtype, FLOATS.expected)
    if t.k.dtype != t.q.dtype and t.k.dtype not in QUANTIZED_DTYPES:
        reject("k", t.k.dtype, f"q's dtype, {t.q.dtype} (or int8 or float8_e4m3fn with k_scale)")
    if t.v.dtype != t.k.dtype:
        reject("v", t.v.dtype, f"k's dtype, {t.k.dtype}")
    for name, scale in (("k_scale", t.k_scale), ("v_scale", t.v_scale)):
        if scale is None and t.k.dtype in QUANTIZED_DTYPES:
            reject(name, None, f"a tensor, since k and v are {t.k.dtype}")
        if scale is not None and t.k.dtype not in QUANTIZED_DTYPES:
            reject(name, "a tensor", f"None, since k and v are {t.k.dtype}, not int8 or float8_e4m3fn")
    for name, tensor in zip(Tensors._fields, t):  # noqa: B905
        if tensor is not None and name in ARGUMENTS:
            kind = ARGUMENTS[name].tensor
            if kind is not None and not kind.accepts(tensor.dtype):
                reject(name, tensor.dtype, kind.expected)


def _check_combination(t: Tensors, options: Options) -> None:
    if options.causal == "top_left" and (options.q_offset is not None or t.q_offset is not None):
        reject("q_offset", "a value", "None with causal='top_left', which sets it to 0 (use causal=True)")
    if t.kv_indices is None and options.index_block != 1:
        reject("index_block", options.index_block, "1 without kv_indices")
    if t.block_table is not None:
        if t.kv_lens is None:
            reject("kv_lens", None, "a tensor, since block_table is given")
        if t.cu_seqlens_k is not None:
            reject("cu_seqlens_k", "a tensor", "None with block_table, where kv_lens gives the lengths")
    elif options.shared_prefix:
        reject("shared_prefix", options.shared_prefix, "None or 0 without block_table")
    elif t.cu_seqlens_q is not None and t.cu_seqlens_k is None:
        reject("cu_seqlens_k", None, "a tensor, since cu_seqlens_q is given")
    if t.cu_seqlens_q is not None:
        for name in AXES:
            if getattr(t, name) is not None and "Sk" in ARGUMENTS[name].axes:
                reject(name, "a tensor", "None with packed sequences")
    elif t.cu_seqlens_k is not None or options.max_seqlen_q is not None:
        reject("cu_seqlens_q", None, "a tensor, since cu_seqlens_k or max_seqlen_q is given")
    elif options.max_seqlen_k is not None and t.block_table is None:
        reject("max_seqlen_k", options.max_seqlen_k, "None without packed sequences or block_table")


def _axes(name: str, tensor: Tensor, packed: bool, layout: str) -> tuple[int, int, int, int]:
    """Return the sizes of (batch, heads, length, dim)."""
    shape = tensor.shape
    if packed:
        if tensor.dim() != 3:
            reject(name, f"shape {tuple(shape)}", "rank 3, (tokens, heads, dim), for packed sequences")
        return 1, shape[1], shape[0], shape[2]
    if tensor.dim() != 4:
        reject(name, f"shape {tuple(shape)}", f"rank 4, in layout {layout!r}")
    if layout == "bshd":
        return shape[0], shape[2], shape[1], shape[3]
    return shape[0], shape[1], shape[2], shape[3]


def broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    extra = len(shape) - tensor.dim()
    return extra >= 0 and all(size == 1 or size == shape[extra + i] for i, size in enumerate(tensor.shape))


def _check_shapes(t: Tensors, options: Options) -> None:
    batch, heads, q_len, dim = _axes("q", t.q, t.cu_seqlens_q is not None, options.layout)
    k_batch, kv_heads, kv_len, k_dim = _axes("k", t.k, t.cu_seqlens_k is not None, options.layout)
    v_dim = _axes("v", t.v, t.cu_seqlens_k is not None, options.layout)[3]
    if dim == 0 or v_dim == 0:
        reject("q, v", f"head dims {dim} and {v_dim}", "head dims of at least 1")
    if k_dim != dim:
        reject("k", f"head dim {k_dim}", f"q's head dim, {dim}")
    if differ(t.v.shape[:-1], t.k.shape[:-1]):
        reject("v", f"shape {tuple(t.v.shape)}", f"k's shape {tuple(t.k.shape)} on all axes but the last")
    if t.block_table is None and k_batch != batch:
        reject("k", f"batch size {k_batch}", f"q's batch size, {batch}")
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        expected = f"a number of heads that divides q's {heads} (layout is {options.layout!r})"
        reject("k", f"{kv_heads} heads", expected)
    if t.kv_indices is not None:
        _check_kv_indices(t.kv_indices, () if t.cu_seqlens_q is not None else (batch,), kv_heads, q_len)

    if t.cu_seqlens_q is not None:
        if t.cu_seqlens_q.dim() != 1 or t.cu_seqlens_q.shape[0] == 0:
            reject("cu_seqlens_q", f"shape {tuple(t.cu_seqlens_q.shape)}", "shape (sequences + 1,)")
        batch = t.cu_seqlens_q.shape[0] - 1
    if t.block_table is not None:
        if t.block_table.dim() != 2 or t.block_table.shape[0] != batch:
            reject("block_table", f"shape {tuple(t.block_table.shape)}", f"shape ({batch}, pages per row)")
        kv_len = kv_len * t.block_table.shape[1]

    sizes = {"B": batch, "B+1": batch + 1, "H": heads, "Hkv": kv_heads, "Sq": q_len, "Sk": kv_len}
    if t.block_mask is not None:
        block_q, block_k = options.block_size
        sizes["Sq/bq"], sizes["Sk/bk"] = (q_len + block_q - 1) // block_q, (kv_len + block_k - 1) // block_k
    for name in AXES:
        if getattr(t, name) is not None and name not in ("kv_indices", "block_table"):
            _check_axes(name, getattr(t, name), sizes)
    for name, tensor in (("k_scale", t.k_scale), ("v_scale", t.v_scale)):
        if tensor is not None and not broadcasts(tensor, (*t.k.shape[:-1], 1)):
            reject(name, f"shape {tuple(tensor.shape)}", f"a shape that broadcasts to {(*t.k.shape[:-1], 1)}")


def _check_axes(name: str, tensor: Tensor, sizes: dict[str, int]) -> None:
    axes = ("H",) if name == "alibi_slopes" and tensor.dim() == 1 else AXES[name]
    shape = tuple([sizes[axis] for axis in axes])
    if not ARGUMENTS[name].broadcasts:
        if differ(tensor.shape, shape):
            reject(name, f"shape {tuple(tensor.shape)}", f"shape {shape}, which is ({', '.join(axes)})")
    elif tensor.dim() != len(shape) or not broadcasts(tensor, shape):
        expected = f"rank {len(shape)}, broadcasting to ({', '.join(axes)}) = {shape}"
        reject(name, f"shape {tuple(tensor.shape)}", expected)


def _check_kv_indices(indices: Tensor, batch: tuple[int, ...], kv_heads: int, q_len: int) -> None:
    shape = tuple(indices.shape)
    lists = 1 if len(shape) < 3 or shape[-3] == 1 else kv_heads
    if shape[:-1] != (*batch, lists, q_len):
        axes = f"(B, 1 or Hkv, Sq, n) = ({batch[0]}, " if batch else "(1 or Hkv, tokens, n) = ("
        reject("kv_indices", f"shape {shape}", f"shape {axes}1 or {kv_heads}, {q_len}, n)")


def _check_captured(t: Tensors) -> None:
    for name in CAPTURED:
        if (tensor := getattr(t, name)) is None:
            continue
        if tensor.is_complex() or tensor.is_quantized:
            reject(_CAPTURED_BY, tensor.dtype, "bools, ints or floats")
        if tensor.numel() == 0 and t.q.numel() > 0 and t.k.numel() > 0:
            reject(_CAPTURED_BY, f"shape {tuple(tensor.shape)}", "at least one element")


def _check_out(out: Tensor, t: Tensors, options: Options) -> None:
    shape = (*t.q.shape[:-1], t.v.shape[-1])
    if options.needs_grad:
        reject("out", "a tensor", "None in a call that needs gradients (or use torch.no_grad())")
    if out.shape != shape:
        reject("out", f"shape {tuple(out.shape)}", f"the output's shape, {shape}")
    if out.dtype != t.q.dtype:
        reject("out", out.dtype, f"the output's dtype, {t.q.dtype}")
    require_own_places("out", out)


def check_writable(out: Tensor, tensors: Tensors) -> None:
    """Raise InputError if `out` can't be written now. That depends on more than a route's key holds."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        reject("out", "one made under inference_mode", "a tensor that can be written outside that mode")
    for name, tensor in zip(Tensors._fields, tensors, strict=True):
        if tensor is not None and name != "out" and share_memory(out, tensor):
            reject("out", f"one that overlaps {name}", "a tensor that shares no memory with an input")


def require_own_places(name: str, tensor: Tensor) -> None:
    if overlaps_itself(tensor):
        reject(name, "an expanded tensor, or one that overlaps itself", "one with a place for each element")
