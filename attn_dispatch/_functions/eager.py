"""Runs a function on stand-ins: plain objects with a tensor's operators and methods."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._contract.errors import InputError
from .._contract.expression import OPERATIONS
from .interception import intercept
from .operations import OPERATORS, UNREADABLE, apply
from .tape import FIRST_STEP, Tape
from .values import Value, scalar

_autograd_nodes = torch._C._autograd._get_sequence_nr  # How many this thread has made.


def run(tape: Tape, function: Callable[..., Any], first: int) -> None:
    """Record the function, whose first argument has the place `first`."""
    with _Intercepting(tape) as mode:
        result = function(*[StandIn(tape, place) for place in range(first, FIRST_STEP)])
    # No mode sees an autograd.Function, whose backward() would be lost. But each one makes an autograd node.
    if tape.is_differentiable and _autograd_nodes() != mode.expected_nodes:
        tape.fail("can't follow a torch.autograd.Function. Use detach(), or apply it outside the function")
    tape.add(f"return {scalar(tape, result)}")


class _Intercepting(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self._tape, self.expected_nodes = tape, _autograd_nodes()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (result := intercept(self._tape, function, args, kwargs or {})) is not None:
            return _as_stand_in(result)
        before = _autograd_nodes()
        result = function(*args, **kwargs or {})
        self.expected_nodes += _autograd_nodes() - before
        return result


def _as_stand_in(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_as_stand_in, result))
    result.__class__ = StandIn  # It stays the same object, which in-place operations depend on.
    return result


def _method(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _as_stand_in(apply(args[0].tape, name, args, kwargs))

    return method


def _operator(short: str) -> Callable[..., Any]:
    """Most of a function is operators on two traced scalars, so those skip apply(), which is slower."""
    general, op = _method(f"__{short}__"), OPERATORS[short]

    def operator(self: Value, other: Any) -> Any:
        tape, x = self.tape, self.content
        is_plain = type(other) is StandIn and other.tape is tape and type(x) is type(other.content) is int
        if is_plain and (not tape.is_differentiable or torch.is_grad_enabled()):
            return StandIn(tape, tape.add(f"{op} {x} {other.content}"))
        return general(self, other)

    return operator if op in OPERATIONS else general


class StandIn(Value):
    __slots__ = ()
    __array_ufunc__ = None  # numpy's numbers then leave their operators to this class.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """This lets torch's functions accept a stand-in. While its function runs, the mode comes first."""
        raise InputError("score_mod, mask_mod: a traced value was used after its function had returned")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a traced value has no attribute {name!r}")
        if not callable(getattr(Tensor, name)):
            self.tape.fail(f"can't follow a traced value's attribute {name!r}")
        return _method("Tensor.where" if name == "where" else name).__get__(self)

    data = property(_method("detach"))
    device = property(lambda self: self.tape.q.device)
    ndim = property(lambda self: len(self.shape))

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a traced scalar")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter([self.__getitem__(index) for index in range(len(self))])

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.tape.fail("can't assign to a part of a traced value. Use torch.where or torch.stack")

    def _refuse_to_read(self, *operands: Any) -> NoReturn:
        self.tape.fail(UNREADABLE)

    __bool__ = __index__ = __int__ = __float__ = __contains__ = __hash__ = _refuse_to_read


for _short in OPERATORS:
    setattr(StandIn, f"__{_short}__", _operator(_short))
for _short in ("neg", "pos", "abs", "invert", "getitem", *(x + y for x in "ri" for y in OPERATORS)):
    setattr(StandIn, f"__{_short}__", _method(f"__{_short}__"))
for _name in OPERATIONS.keys() - {"where"}:  # This saves the most common methods a failed look-up.
    setattr(StandIn, _name, _method(_name))
