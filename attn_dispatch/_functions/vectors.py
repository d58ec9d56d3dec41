"""Reductions and products of short vectors, unrolled so that backends see only scalars."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._contract.errors import quoted
from .tape import Tape, is_whole
from .values import (
    Value,
    as_type,
    cast,
    clone,
    compute,
    constant,
    scalar,
    unrolled,
    view_of,
)


def _elements(tape: Tape, x: Any, dim: Any = None) -> list[Value]:
    if dim not in (None, 0, -1, (0,), (-1,), [0], [-1]):
        tape.fail(f"expected a vector's only axis as dim, got {quoted(dim)}")
    content = unrolled(tape, x)
    return [Value(tape, place) for place in (content if isinstance(content, list) else [content])]


def _stack(tape: Tape, tensors: Sequence[Any], dim: int = 0) -> Value:
    if dim not in (0, -1) or any(len(x.shape) for x in tensors):
        tape.fail("expected stack() to make a vector of scalars")
    dtype = functools.reduce(torch.promote_types, [clone(tape, x).dtype for x in tensors])
    return Value(tape, [scalar(tape, as_type(tape, x, dtype)) for x in tensors])


def _fold(tape: Tape, op: str, x: Any, dim: Any = None, keepdim: bool = False) -> Value:
    result = functools.reduce(functools.partial(compute, tape, op), _elements(tape, x, dim))
    return Value(tape, [scalar(tape, result)]) if keepdim and x.shape else result


def _reduction(op: str, is_mean: bool = False) -> Callable[..., Value]:
    def rule(tape: Tape, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
        x = x if dtype is None else cast(tape, x, dtype)
        if op.startswith("bitwise"):
            x = as_type(tape, x, torch.bool)
        elif op in ("add", "mul") and x.dtype == torch.bool:
            x = cast(tape, x, torch.int64)
        result = _fold(tape, op, x, dim, keepdim)
        result = compute(tape, "div", result, constant(tape, x.shape.numel())) if is_mean else result
        return result if dtype is None else cast(tape, result, dtype)

    return rule


def _extreme(op: str) -> Callable[..., Value]:
    def rule(tape: Tape, x: Any, other: Any = None, *, dim: Any = None) -> Value:
        if dim is not None or is_whole(other):  # torch takes an int for an axis, and returns indices too.
            tape.fail(
                f"expected {op[:3]}() to get no axis. Use a{op[:3]}() to reduce, or clamp() for a bound"
            )
        return _fold(tape, op, x) if other is None else compute(tape, op, x, other)

    return rule


def _dot(tape: Tape, x: Any, other: Any, *, dim: int = -1) -> Value:
    if len(x.shape) != 1 or x.shape != other.shape:
        tape.fail(f"expected two vectors of one length, got shapes {tuple(x.shape)} and {tuple(other.shape)}")
    return _fold(tape, "add", compute(tape, "mul", x, other), dim)


def _cross(tape: Tape, x: Any, other: Any, dim: int | None = None) -> Value:
    a, b = (_elements(tape, each, dim) for each in (x, other))
    if len(a) != 3 or len(b) != 3:
        tape.fail(f"expected two vectors of 3 for cross(), got {len(a)} and {len(b)}")
    products = [
        (compute(tape, "mul", a[i - 2], b[i - 1]), compute(tape, "mul", a[i - 1], b[i - 2])) for i in range(3)
    ]
    return Value(tape, [scalar(tape, compute(tape, "sub", *pair)) for pair in products])


def _norm(
    tape: Tape, x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    p = 2 if p is None or p == "fro" else float(p)
    if p <= 0 or dtype is not None:
        tape.fail("expected a norm of positive order, with no dtype")
    if p in (1, math.inf):
        return _fold(tape, "add" if p == 1 else "maximum", compute(tape, "abs", x), dim, keepdim)
    powers = (
        compute(tape, "mul", x, x)
        if p == 2
        else compute(tape, "pow", compute(tape, "abs", x), constant(tape, p))
    )
    total, zero = _fold(tape, "add", powers, dim, keepdim), constant(tape, 0.0)
    # The root's derivative is infinite at zero, as for a token's distance to itself. A norm's is zero there.
    is_zero = compute(tape, "eq", total, zero)
    total = compute(tape, "where", is_zero, constant(tape, 1.0), total)
    root = compute(tape, "sqrt", total) if p == 2 else compute(tape, "pow", total, constant(tape, 1 / p))
    return compute(tape, "where", is_zero, zero, root)


RULES: dict[str, Callable[..., Any]] = {
    "unbind": lambda tape, x, dim=0: tuple(view_of(x, each) for each in _elements(tape, x, dim)),
    "stack": _stack,
    "sum": _reduction("add"),
    "mean": _reduction("add", is_mean=True),
    "prod": _reduction("mul"),
    "amax": _reduction("maximum"),
    "amin": _reduction("minimum"),
    "any": _reduction("bitwise_or"),
    "all": _reduction("bitwise_and"),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "dot": _dot,
    "cross": _cross,
    "norm": _norm,
    "linalg_vector_norm": lambda tape, x, ord=2, *args, **kwargs: _norm(tape, x, ord, *args, **kwargs),
    "dist": lambda tape, x, other, p=2: _norm(tape, compute(tape, "sub", x, other), p),
}
