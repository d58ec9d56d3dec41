"""The torch operations that a function may use, and the steps that each becomes.

This is an allow-list. An operation either has a rule here, whose signature names every argument that it
takes, or goes into the text with all of its arguments, where parse() accepts only pointwise operators.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .._contract.expression import OPERATIONS
from . import vectors
from .indexing import getitem
from .tape import FIRST_STEP, SYMBOLIC, Tape, is_whole
from .values import (
    Value,
    as_type,
    cast,
    clone,
    compute,
    detached,
    elementwise,
    scalar,
    view_of,
)

UNREADABLE = (
    "Python can't read a traced value, as `if`, `and`, `or`, `not`, `min`, `math` and a list's index do. "
    "Use torch.where, `&`, `|`, `~`, torch's functions and captured tensors"
)
# Python's binary operators, by the middle of their methods' names.
OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"truediv": "div", "div": "div", "floordiv": "floor_divide", "mod": "remainder", "matmul": "dot"},
    **{"lshift": "__lshift__", "rshift": "__rshift__"},
}
_REFLECTED = {f"__r{short}__": name for short, name in OPERATORS.items()}
_IN_PLACE = {form.format(short): name for short, name in OPERATORS.items() for form in ("__i{}__", "i{}")}
_ALIASES = {
    **{form.format(short): name for short, name in OPERATORS.items() for form in ("__{}__", "{}")},
    **{f"__{name}__": name for name in ("neg", "abs", "getitem")},
    **{"and_": "bitwise_and", "or_": "bitwise_or", "invert": "bitwise_not", "__invert__": "bitwise_not"},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"absolute": "abs", "clip": "clamp", "fix": "trunc", "pos": "positive", "__pos__": "positive"},
    **{"special_expit": "sigmoid", "special_exp2": "exp2", "logsigmoid": "log_sigmoid"},
    **{"inner": "dot", "vdot": "dot", "linalg_vecdot": "dot", "linalg_cross": "cross"},
    **{"linalg_norm": "linalg_vector_norm", "_get_data_attr": "detach"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_ARITIES = {name: operation.arity for name, operation in OPERATIONS.items()}
_SECOND_OPERANDS = ("other", "exponent", "min", "max")
_DIVISIONS = ("floor_divide", "remainder")
_CASTS = {
    **{"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32},
    **{"long": torch.int64, "half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32},
    "double": torch.float64,
}


def apply(tape: Tape, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Record a call of torch's function or method of this name. Return a Value, or a tuple of them."""
    target = None
    if kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"), *args) if "input" in kwargs and not args else args
        target = args[0] if kwargs.pop("inplace", False) else kwargs.pop("out", None)
    if name in _REFLECTED:
        name, args = _REFLECTED[name], args[::-1]
    elif name not in _ALIASES and is_in_place(name):
        name, target = _IN_PLACE.get(name, name[:-1]), args[0]
    result = _record(tape, _ALIASES.get(name, name), args, kwargs)
    if tape.is_differentiable and not torch.is_grad_enabled():
        _apply_no_grad(tape, result, args, target)
    return result if target is None else _overwrite(tape, target, result)


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name[-1] == "_" and name[0] != "_" and name not in _ALIASES)


def _record(tape: Tape, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(kwargs) == 1 and next(iter(kwargs)) in _SECOND_OPERANDS and _ARITIES.get(name) == len(args) + 1:
        args, kwargs = (*args, *kwargs.values()), {}
    if not kwargs and _ARITIES.get(name) == len(args):
        result = compute(tape, name, *args)
        if name in _DIVISIONS and type(args[1]) is int and args[1] == 0 and result.dtype == torch.int64:
            tape.fail("divides an int by zero")
        return result
    if name not in _RULES:
        return _other(tape, name, args, kwargs)
    try:
        return _RULES[name](tape, *args, **kwargs)
    except TypeError as error:
        tape.fail(f"{name}() can't be traced with these arguments: {str(error).split('() ')[-1]}")


def _other(tape: Tape, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Value:
    words, operands = [f"aten.{name}"], []
    for key, x in [*(("", x) for x in args), *((f"{key}=", x) for key, x in kwargs.items() if x is not None)]:
        if key and isinstance(x, str) and x.isidentifier():
            words.append(f"{key}'{x}'")
        else:
            words.append(key + "{}")
            # Many operators take no tensor in a number's place, so the number must stay in the text.
            operands.append(Value(tape, tape.literal(x)) if type(x) in (int, float, *SYMBOLIC) else x)
    return elementwise(tape, " ".join(words), *operands)


def _apply_no_grad(tape: Tape, result: Any, args: Sequence[Any], target: Any) -> None:
    if forward_ad._current_level >= 0:  # Tangents would have to pass where gradients may not.
        tape.fail("can't follow torch.no_grad() in forward mode. Use detach()")
    if isinstance(target, Value) and target.dtype.is_floating_point:
        place = target.content[0] if isinstance(target.content, list) else target.content
        if not (type(place) is int and place >= FIRST_STEP and "detach" in tape.steps[place - FIRST_STEP]):
            tape.fail("under torch.no_grad(), can't change in place a float that was made outside it")
    for value in result if isinstance(result, tuple) else [result]:
        if not any(value is x for x in args):
            value.content = detached(tape, value).content


def _overwrite(tape: Tape, target: Any, result: Value) -> Value:
    if not isinstance(target, Value):
        tape.fail("can't write a traced value into a captured tensor. Write `x = x + y` for `x += y`")
    dtype, found = target.dtype, result.dtype
    if result.shape != target.shape or not torch.can_cast(found, dtype):
        tape.fail(
            f"can't write {found} of shape {tuple(result.shape)} into {dtype} of shape "
            f"{tuple(target.shape)}. Write `x = x / y` for `x /= y`"
        )
    content = (result if found == dtype else cast(tape, result, dtype)).content
    for view in target.views or ():
        view.content = None
    target.content = content
    return target


def _to(
    tape: Tape, x: Any, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False,
    copy: bool = False,
) -> Any:  # fmt: skip
    if args and (args[0] is None or isinstance(args[0], (str, int, torch.device))):
        args = args[1:]  # A device changes no value.
    if args:
        dtype, non_blocking, copy = [*args, *[dtype, non_blocking, copy][len(args) :]][:3]
    result = x if dtype is None else as_type(tape, x, dtype)
    return clone(tape, result) if copy else result


def _new_full(
    tape: Tape, x: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Value:
    place, shape = scalar(tape, cast(tape, fill_value, dtype or x)), [size] if is_whole(size) else size
    if len(shape) > 1 or 0 in shape:
        tape.fail(f"expected the shape of a scalar or a vector, got {tuple(shape)}")
    return Value(tape, [place] * int(shape[0]) if shape else place)


def _full_like(tape: Tape, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    return _new_full(tape, x, x.shape, fill_value, dtype=dtype)


def _clamp(tape: Tape, x: Any, min: Any = None, max: Any = None) -> Value:
    x = clone(tape, x) if min is None else compute(tape, "clamp_min", x, min)
    return x if max is None else compute(tape, "clamp_max", x, max)


def _div(tape: Tape, x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode in (None, "floor"):
        return _record(tape, "floor_divide" if rounding_mode else "div", (x, other), {})
    return _other(tape, "div", (x, other), {"rounding_mode": rounding_mode})


def _logical(name: str) -> Callable[..., Value]:
    def rule(tape: Tape, *operands: Any, other: Any = None) -> Value:
        bools = [cast(tape, x, torch.bool) for x in (*operands, other) if x is not None]
        result: Value = _record(tape, f"bitwise_{name}", bools, {})
        return result

    return rule


# Each rule takes the tape, and then torch's arguments under torch's names.
_RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(as_type, dtype=dtype) for name, dtype in _CASTS.items()},
    "to": _to,
    "type": as_type,
    "type_as": lambda tape, x, other: as_type(tape, x, other),
    "clone": clone,
    "contiguous": lambda tape, x: x,
    "positive": lambda tape, x: x,
    "detach": lambda tape, x: view_of(x, detached(tape, x)),
    "new_full": _new_full,
    "new_zeros": functools.partial(_new_full, fill_value=0),
    "new_ones": functools.partial(_new_full, fill_value=1),
    "full_like": _full_like,
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    **dict.fromkeys(("item", "tolist", "__bool__"), lambda tape, x: tape.fail(UNREADABLE)),
    "clamp": _clamp,
    "div": _div,
    "square": lambda tape, x: compute(tape, "mul", x, x),
    "where": lambda tape, condition, input, other: compute(tape, "where", condition, input, other),
    "Tensor.where": lambda tape, x, condition, other: compute(tape, "where", condition, x, other),
    "masked_fill": lambda tape, x, mask, value: compute(tape, "where", mask, cast(tape, value, x), x),
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    "getitem": getitem,
    **vectors.RULES,
}
