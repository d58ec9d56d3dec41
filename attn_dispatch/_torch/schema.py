"""The operators' arguments, and the way between them and a call's Tensors and Options."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._contract.arguments import ARGUMENTS, CAPTURED, DEFAULT_OPTIONS, Options, Tensors, trained_names
from .._contract.symbolic import is_known
from .._execution.gather import new_tuple

# Exported graphs hold these by position, so they stay as they are. Later arguments follow, with defaults.
_FIRST_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? q_offset, Tensor? kv_starts, Tensor? kv_lens, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? block_table, Tensor? k_scale, Tensor? v_scale, Tensor? seed, "
    "bool causal, float? scale, SymInt left, SymInt right, float? softcap, float dropout_p, str layout, "
    "SymInt? offset, SymInt? max_seqlen_q, SymInt? max_seqlen_k, bool return_lse, str? backend, "
    "bool needs_grad, bool needs_bias_grad, bool deterministic=False, "
    "Tensor? kv_indices=None, SymInt? shared_prefix=None, bool? batch_invariant=None"
)
SAVED = "Tensor out, Tensor lse, Tensor saved, Tensor token, Tensor d_out, Tensor? d_lse"
SAVED_COUNT = len(SAVED.split(","))
# Later rows of the table that are not one argument of their own name.
_LATER = {
    "block_size": "SymInt? block_q=None, SymInt? block_k=None",
    "mask_mod": ", ".join(
        ["str? mask_mod=None", "int? trained=None", *(f"Tensor? {name}=None" for name in CAPTURED)]
    ),
    "precision": "str? precision=None, bool? padded_if_square=None, str? settings=None, "
    "bool? prefers_8bit=None",
    "index_block": "SymInt? index_block=None",
}


def _schema() -> str:
    schema = _FIRST_SCHEMA
    for name, row in ARGUMENTS.items():
        if name in _LATER:
            schema += f", {_LATER[name]}"
        elif name not in ("window", "out") and not re.search(rf" {name}\b", schema):
            kind = row.scalar.schema if row.scalar else "Tensor"
            schema += f", {kind}{'?' if row.default is None else ''} {name}={row.default!r}"
    return schema


SCHEMA = _schema()
# The dispatcher spends time on each argument of a schema, given or not. So later ones are in an overload.
OVERLOADS = {"": _FIRST_SCHEMA, ".extended": SCHEMA}
FIRST_COUNT = len(_FIRST_SCHEMA.split(","))
NAMES = tuple(re.findall(r" (\w+)(?:=[^,]*)?,", f"{SCHEMA},"))
_SCALAR_NAMES = tuple(name for name in NAMES if name not in Tensors._fields)
# torch leaves out the last arguments where they have their defaults. The final None is for `out`.
_DEFAULTS = (*map(DEFAULT_OPTIONS.get, NAMES), None)
_pick_tensors = operator.itemgetter(*[NAMES.index(name) if name in NAMES else -1 for name in Tensors._fields])
_pick_scalars = operator.itemgetter(*map(NAMES.index, _SCALAR_NAMES))


def pack(tensors: Tensors, options: Options) -> list[Any]:
    left, right = options.window or (None, None)
    block_q, block_k = options.block_size or (None, None)
    renamed = {
        "block_q": block_q,
        "block_k": block_k,
        "causal": bool(options.causal),
        "left": -1 if left is None else left,
        "right": -1 if right is None else right,
        "offset": 0 if options.causal == "top_left" else options.q_offset,
        "index_block": None if is_known(options.index_block == 1) else options.index_block,
    }
    packed = [
        renamed[name] if name in renamed else getattr(options if name in _SCALAR_NAMES else tensors, name)
        for name in NAMES
    ]
    while packed[-1] is None:  # A graph pays on each run for every argument that it holds.
        packed.pop()
    return packed


def _options(scalars: tuple[Any, ...]) -> Options:
    named = DEFAULT_OPTIONS | dict(zip(_SCALAR_NAMES, scalars, strict=True))
    named["window"], named["q_offset"] = (named["left"], named["right"]), named["offset"]
    if named["block_q"] is not None:
        named["block_size"] = named["block_q"], named["block_k"]
    if named["index_block"] is None:
        named["index_block"] = 1
    return Options._make(map(named.get, Options._fields))


def unpack(arguments: Sequence[Any], options: Callable[[Any], Options] = _options) -> tuple[Tensors, Options]:
    padded = (*arguments, *_DEFAULTS[len(arguments) :])
    return new_tuple(Tensors, _pick_tensors(padded)), options(_pick_scalars(padded))


# Symbolic sizes have no hash, so only the real operators use this.
known_options = functools.lru_cache(maxsize=1024)(_options)


def differentiable(t: Tensors, options: Options) -> dict[str, Tensor]:
    inputs = {
        "q": t.q,
        "k": t.k,
        "v": t.v,
        "bias": t.bias if options.needs_bias_grad else None,
        "sinks": t.sinks,
    }
    if options.trained:
        inputs |= {name: getattr(t, name) for name in trained_names(options.trained)}
    return {name: tensor for name, tensor in inputs.items() if tensor is not None}
