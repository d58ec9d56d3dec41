"""The torch operations that a function may use, and the steps that each becomes.

This is an allow-list. An operation either has a rule here, whose signature names every argument that it
takes, or goes into the text with all of its arguments, where parse() accepts only pointwise operators.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .errors import quoted
from .expression import ARGUMENT_TYPES, OPERATIONS
from .tape import FIRST_STEP, SYMBOLIC, Tape, is_whole
from .values import Row, Value, content_of, elementwise, load, scalar, unrolled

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
_STEPS = {name: name + " {}" * arity for name, arity in _ARITIES.items()}
_SECOND_OPERANDS = ("other", "exponent", "min", "max")
_DIVISIONS = ("floor_divide", "remainder")
_SLICES = {slice, type(Ellipsis)}
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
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
        result = elementwise(tape, _STEPS[name], *args)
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
            value.content = _detached(tape, value).content


def _overwrite(tape: Tape, target: Any, result: Value) -> Value:
    if not isinstance(target, Value):
        tape.fail("can't write a traced value into a captured tensor. Write `x = x + y` for `x += y`")
    dtype, found = target.dtype, result.dtype
    if result.shape != target.shape or not torch.can_cast(found, dtype):
        tape.fail(
            f"can't write {found} of shape {tuple(result.shape)} into {dtype} of shape "
            f"{tuple(target.shape)}. Write `x = x / y` for `x /= y`"
        )
    content = (result if found == dtype else _cast(tape, result, dtype)).content
    for view in target.views or ():
        view.content = None
    target.content = content
    return target


def _view(of: Any, view: Value) -> Value:
    if isinstance(of, Value):
        view.views = of.views = of.views or [of]
        view.views.append(view)
    return view


def _op(tape: Tape, name: str, *operands: Any) -> Value:
    return elementwise(tape, _STEPS[name], *operands)


def _constant(tape: Tape, number: float) -> Value:
    return Value(tape, tape.literal(number))


# Casts, copies and fills.


def _dtype(tape: Tape, x: Any) -> torch.dtype:
    dtype = x.dtype if isinstance(x, (Value, Tensor)) else _PYTHON_TYPES.get(x, x)
    if not isinstance(dtype, torch.dtype):
        tape.fail(f"expected a dtype, got {quoted(x)}")
    return dtype


def _cast(tape: Tape, x: Any, dtype: Any) -> Value:
    return elementwise(tape, f"to {str(_dtype(tape, dtype)).removeprefix('torch.')} {{}}", x)


def _as_type(tape: Tape, x: Any, dtype: Any, non_blocking: bool = False) -> Any:
    """As in torch, a cast that changes nothing returns its operand, which later writes then reach."""
    if isinstance(x, Value) and isinstance(x.content, Row) and len(x.shape) > 1:
        return tape.fail("expected a cast of a scalar or a vector. Cast a captured tensor before indexing it")
    return x if isinstance(x, Value) and x.dtype == _dtype(tape, dtype) else _cast(tape, x, dtype)


def _to(
    tape: Tape, x: Any, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False,
    copy: bool = False,
) -> Any:  # fmt: skip
    if args and (args[0] is None or isinstance(args[0], (str, int, torch.device))):
        args = args[1:]  # A device changes no value.
    if args:
        dtype, non_blocking, copy = (*args, *(dtype, non_blocking, copy)[len(args) :])
    result = x if dtype is None else _as_type(tape, x, dtype)
    return _clone(tape, result) if copy else result


def _clone(tape: Tape, x: Any, *, memory_format: Any = None) -> Value:
    return Value(tape, content_of(tape, x))


def _detached(tape: Tape, x: Any) -> Value:
    content = content_of(tape, x)
    if isinstance(content, Row):
        return Value(tape, content._replace(is_detached=True))
    return elementwise(tape, "detach {}", x)


def _new_full(
    tape: Tape, x: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Value:
    place, shape = scalar(tape, _cast(tape, fill_value, dtype or x)), [size] if is_whole(size) else size
    if len(shape) > 1 or 0 in shape:
        tape.fail(f"expected the shape of a scalar or a vector, got {tuple(shape)}")
    return Value(tape, [place] * int(shape[0]) if shape else place)


def _full_like(tape: Tape, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    return _new_full(tape, x, x.shape, fill_value, dtype=dtype)


# Pointwise operations that OPERATIONS can express.


def _clamp(tape: Tape, x: Any, min: Any = None, max: Any = None) -> Value:
    x = _clone(tape, x) if min is None else _op(tape, "clamp_min", x, min)
    return x if max is None else _op(tape, "clamp_max", x, max)


def _div(tape: Tape, x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode in (None, "floor"):
        return _record(tape, "floor_divide" if rounding_mode else "div", (x, other), {})
    return _other(tape, "div", (x, other), {"rounding_mode": rounding_mode})


def _logical(name: str) -> Callable[..., Value]:
    def rule(tape: Tape, *operands: Any, other: Any = None) -> Value:
        bools = [_cast(tape, x, torch.bool) for x in (*operands, other) if x is not None]
        result: Value = _record(tape, f"bitwise_{name}", bools, {})
        return result

    return rule


# Indexing and short vectors.


def _getitem(tape: Tape, x: Any, index: Any) -> Value:
    given = list(index) if isinstance(index, tuple) else [index]
    if isinstance(x, Tensor) and x.dim() == len(given) and _SLICES.isdisjoint(map(type, given)):
        slot = tape.slot(x)  # The usual case, which every call pays for, is kept short.
        return Value(tape, load(tape, Row(slot, tuple(map(_index, [tape] * len(given), given, x.shape)))))
    content = content_of(tape, x)
    rank = content.indices.count(None) if isinstance(content, Row) else int(isinstance(content, list))
    dots = [place for place, each in enumerate(given) if each is Ellipsis]
    if dots:
        given[dots[0] : dots[0] + 1] = [slice(None)] * (rank + 1 - len(given))
    if len(given) > rank:
        tape.fail(f"expected at most {rank} indices into a tensor of that rank, got {len(given)}")
    parts = [each for each in given if isinstance(each, slice) and each != slice(None)]
    if isinstance(content, Row):
        pairs = zip(given, x.shape, strict=False)
        places = iter([None if isinstance(each, slice) else _index(tape, each, size) for each, size in pairs])
        indices = tuple([next(places, None) if old is None else old for old in content.indices])
        content = Row(content.slot, indices, content.is_detached)
        result = Value(tape, content if None in indices else load(tape, content))
    elif isinstance(content, list) and given and not isinstance(given[0], slice):
        result = _component(tape, content, given[0])
    else:
        result = Value(tape, content)
    if parts:
        result = Value(tape, unrolled(tape, result, parts[0]))
        if not result.content:
            tape.fail("expected a slice with at least one element")
    # As under vmap, a traced index makes a copy.
    return result if any(isinstance(each, Value) for each in given) else _view(x, result)


def _index(tape: Tape, index: Any, size: Any) -> int:
    """Return an index's place. Loads clamp, so refuse here one that is sure to leave an axis of this size."""
    place = index.content if isinstance(index, Value) and index.tape is tape else None
    place = place if type(place) is int else unrolled(tape, index)
    if isinstance(place, list):
        tape.fail("expected scalars as indices, got a vector")
    end = tape.ends[place] if place < FIRST_STEP else max(index + 1, -index) if type(index) is int else None
    if type(end) is int and type(size) is int and 1 < size < end:  # An axis of size 1 broadcasts.
        got = f"`{list(ARGUMENT_TYPES)[place]}`, which reaches {end - 1}" if place < FIRST_STEP else index
        tape.fail(f"expected an index into an axis of size {size}, got {got}")
    return place


def _component(tape: Tape, places: list[int], index: Any) -> Value:
    count = len(places)
    if type(index) is int and -count <= index < count:
        return Value(tape, places[index])
    index, result = Value(tape, _index(tape, index, count)), Value(tape, places[0])
    if index.dtype != torch.int64:
        tape.fail(f"expected ints as indices, got {index.dtype}")
    is_negative = _op(tape, "lt", index, _constant(tape, 0))
    index = _op(tape, "where", is_negative, _op(tape, "add", index, _constant(tape, count)), index)
    for number, place in enumerate(places[1:], 1):
        result = _op(
            tape, "where", _op(tape, "ge", index, _constant(tape, number)), Value(tape, place), result
        )
    return result


def _elements(tape: Tape, x: Any, dim: Any = None) -> list[Value]:
    if dim not in (None, 0, -1, (0,), (-1,), [0], [-1]):
        tape.fail(f"expected a vector's only axis as dim, got {quoted(dim)}")
    content = unrolled(tape, x)
    return [Value(tape, place) for place in (content if isinstance(content, list) else [content])]


def _stack(tape: Tape, tensors: Sequence[Any], dim: int = 0) -> Value:
    if dim not in (0, -1) or any(len(x.shape) for x in tensors):
        tape.fail("expected stack() to make a vector of scalars")
    dtype = functools.reduce(torch.promote_types, [_clone(tape, x).dtype for x in tensors])
    return Value(tape, [scalar(tape, _as_type(tape, x, dtype)) for x in tensors])


def _fold(tape: Tape, op: str, x: Any, dim: Any = None, keepdim: bool = False) -> Value:
    result = functools.reduce(functools.partial(_op, tape, op), _elements(tape, x, dim))
    return Value(tape, [scalar(tape, result)]) if keepdim and x.shape else result


def _reduction(op: str, is_mean: bool = False) -> Callable[..., Value]:
    def rule(tape: Tape, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
        x = x if dtype is None else _cast(tape, x, dtype)
        if op.startswith("bitwise"):
            x = _as_type(tape, x, torch.bool)
        elif op in ("add", "mul") and x.dtype == torch.bool:
            x = _cast(tape, x, torch.int64)
        result = _fold(tape, op, x, dim, keepdim)
        result = _op(tape, "div", result, _constant(tape, x.shape.numel())) if is_mean else result
        return result if dtype is None else _cast(tape, result, dtype)

    return rule


def _extreme(op: str) -> Callable[..., Value]:
    def rule(tape: Tape, x: Any, other: Any = None, *, dim: Any = None) -> Value:
        if dim is not None or is_whole(other):  # torch takes an int for an axis, and returns indices too.
            tape.fail(
                f"expected {op[:3]}() to get no axis. Use a{op[:3]}() to reduce, or clamp() for a bound"
            )
        return _fold(tape, op, x) if other is None else _op(tape, op, x, other)

    return rule


def _dot(tape: Tape, x: Any, other: Any, *, dim: int = -1) -> Value:
    if len(x.shape) != 1 or x.shape != other.shape:
        tape.fail(f"expected two vectors of one length, got shapes {tuple(x.shape)} and {tuple(other.shape)}")
    return _fold(tape, "add", _op(tape, "mul", x, other), dim)


def _cross(tape: Tape, x: Any, other: Any, dim: int | None = None) -> Value:
    a, b = (_elements(tape, each, dim) for each in (x, other))
    if len(a) != 3 or len(b) != 3:
        tape.fail(f"expected two vectors of 3 for cross(), got {len(a)} and {len(b)}")
    products = [
        (_op(tape, "mul", a[i - 2], b[i - 1]), _op(tape, "mul", a[i - 1], b[i - 2])) for i in range(3)
    ]
    return Value(tape, [scalar(tape, _op(tape, "sub", *pair)) for pair in products])


def _norm(
    tape: Tape, x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    p = 2 if p is None or p == "fro" else float(p)
    if p <= 0 or dtype is not None:
        tape.fail("expected a norm of positive order, with no dtype")
    if p in (1, math.inf):
        return _fold(tape, "add" if p == 1 else "maximum", _op(tape, "abs", x), dim, keepdim)
    powers = _op(tape, "mul", x, x) if p == 2 else _op(tape, "pow", _op(tape, "abs", x), _constant(tape, p))
    total, zero = _fold(tape, "add", powers, dim, keepdim), _constant(tape, 0.0)
    # The root's derivative is infinite at zero, as for a token's distance to itself. A norm's is zero there.
    is_zero = _op(tape, "eq", total, zero)
    total = _op(tape, "where", is_zero, _constant(tape, 1.0), total)
    root = _op(tape, "sqrt", total) if p == 2 else _op(tape, "pow", total, _constant(tape, 1 / p))
    return _op(tape, "where", is_zero, zero, root)


def _filled(rule: Callable[..., Value], number: int) -> Callable[..., Value]:
    return functools.partial(rule, fill_value=number)


# Each rule takes the tape, and then torch's arguments under torch's names.
_RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_as_type, dtype=dtype) for name, dtype in _CASTS.items()},
    "to": _to,
    "type": _as_type,
    "type_as": lambda tape, x, other: _as_type(tape, x, other),
    "clone": _clone,
    "contiguous": lambda tape, x: x,
    "positive": lambda tape, x: x,
    "detach": lambda tape, x: _view(x, _detached(tape, x)),
    "new_full": _new_full,
    "new_zeros": _filled(_new_full, 0),
    "new_ones": _filled(_new_full, 1),
    "full_like": _full_like,
    "zeros_like": _filled(_full_like, 0),
    "ones_like": _filled(_full_like, 1),
    **dict.fromkeys(("item", "tolist", "__bool__"), lambda tape, x: tape.fail(UNREADABLE)),
    "clamp": _clamp,
    "div": _div,
    "square": lambda tape, x: _op(tape, "mul", x, x),
    "where": lambda tape, condition, input, other: _op(tape, "where", condition, input, other),
    "Tensor.where": lambda tape, x, condition, other: _op(tape, "where", condition, x, other),
    "masked_fill": lambda tape, x, mask, value: _op(tape, "where", mask, _cast(tape, value, x), x),
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    "getitem": _getitem,
    "unbind": lambda tape, x, dim=0: tuple(_view(x, each) for each in _elements(tape, x, dim)),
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
    "dist": lambda tape, x, other, p=2: _norm(tape, _op(tape, "sub", x, other), p),
}
