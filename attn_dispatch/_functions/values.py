"""What a traced function computes with: scalars, short vectors, and partly indexed captured tensors."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._contract.errors import quoted
from .._contract.expression import OPERATIONS
from .tape import Tape

# A vector is unrolled into one step for each element.
_LONGEST_VECTOR = 32
_STEPS = {name: name + " {}" * operation.arity for name, operation in OPERATIONS.items()}
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Row(NamedTuple):
    """A captured tensor of which some axes have an index. Nothing is loaded until it is used."""

    slot: int
    indices: tuple[int | None, ...]  # For each axis, its index's place on the tape.
    is_detached: bool = False


class Value:
    """Stands for a tensor. An in-place operation replaces its `content`.

    That is a scalar's place on the tape, a list of a vector's places, or a Row. It is None once the tensor
    has been overwritten through one of its `views`, the other values that share its memory.
    """

    __slots__ = ("content", "tape", "views")

    def __init__(self, tape: Tape, content: int | list[int] | Row) -> None:
        self.tape = tape
        self.content: int | list[int] | Row | None = content
        self.views: list[Value] | None = None

    @property
    def shape(self) -> torch.Size:
        if isinstance(row := self.content, Row):
            sizes = zip(self.tape.captured[row.slot].shape, row.indices, strict=True)
            return torch.Size([size for size, index in sizes if index is None])
        return torch.Size([len(self.content)] if isinstance(self.content, list) else [])

    @property
    def dtype(self) -> torch.dtype:
        content = content_of(self.tape, self)
        if isinstance(content, Row):
            content = load(self.tape, content, self.tape.literal(0))
        return self.tape.dtype(content[0] if isinstance(content, list) else content)


def content_of(tape: Tape, x: Any) -> int | list[int] | Row:
    if isinstance(x, Value):
        if x.tape is not tape:
            tape.fail("expected only values of its own call, got one that was kept from another")
        if x.content is None:
            tape.fail("got a value that was changed in place through a view. Write `x = x + y` for `x += y`")
        return x.content
    if isinstance(x, (bool, torch.SymBool)):
        return tape.add(f"number {bool(x)}")
    if isinstance(x, (int, float, torch.SymInt, torch.SymFloat)):
        return tape.number(x)
    if isinstance(x, Tensor):
        if rank := x.dim():
            return Row(tape.slot(x), (None,) * rank)
        if x.is_cpu and not (tape.q.is_cpu or tape.compiling or x.requires_grad):  # This saves a copy.
            return content_of(tape, x.item())
        return tape.add(f"load {tape.slot(x)}")
    if isinstance(x, (Real, np.bool_)):
        return content_of(tape, x.item() if isinstance(x, np.generic) else float(x))
    return tape.fail(f"expected scalars, got {type(x).__name__}")


def unrolled(tape: Tape, x: Any, part: slice = slice(None)) -> int | list[int]:
    """Return a scalar's place, or the places of a part of a vector."""
    content = content_of(tape, x)
    if not isinstance(content, Row):
        return content[part] if isinstance(content, list) else content
    shape = Value(tape, content).shape
    if len(shape) > 1 or not 0 < len(indices := range(int(shape[0]))[part]) <= _LONGEST_VECTOR:
        tape.fail(
            f"expected scalars or vectors of 1 to {_LONGEST_VECTOR} elements, got shape {tuple(shape)}. "
            "Give a captured tensor an index for each axis"
        )
    return [load(tape, content, tape.literal(index)) for index in indices]


def scalar(tape: Tape, x: Any) -> int:
    content = unrolled(tape, x)
    if isinstance(content, list) and len(content) > 1:
        tape.fail(f"expected a scalar, got a vector of {len(content)}. Reduce it, or give it an index")
    return content[0] if isinstance(content, list) else content


def load(tape: Tape, row: Row, rest: int | None = None) -> int:
    """Load an element. `rest` is the index of the axes that have none yet."""
    step = f"load {row.slot}"
    for index in row.indices:
        step += f" {rest if index is None else index}"
    place = tape.add(step)
    return tape.add(f"detach {place}") if row.is_detached else place


def elementwise(tape: Tape, step: str, *operands: Any) -> Value:
    """Add a step for each element, with the operands' places in its `{}`. The operands broadcast."""
    contents, are_scalars = [], True
    for x in operands:
        content = x.content if isinstance(x, Value) and x.tape is tape else None
        if type(content) is not int:
            content = unrolled(tape, x)
            are_scalars &= type(content) is int
        contents.append(content)
    if are_scalars:
        return Value(tape, tape.add(step.format(*contents)))
    vectors = [x if isinstance(x, list) else [x] for x in contents]
    lengths = {len(x) for x in vectors}
    if len(lengths - {1}) > 1:
        tape.fail(f"expected vectors of one length, got {' and '.join(map(str, sorted(lengths - {1})))}")
    return Value(
        tape, [tape.add(step.format(*[x[i % len(x)] for x in vectors])) for i in range(max(lengths))]
    )


def view_of(of: Any, view: Value) -> Value:
    """Note that two values would share memory in torch."""
    if isinstance(of, Value):
        view.views = of.views = of.views or [of]
        view.views.append(view)
    return view


def compute(tape: Tape, name: str, *operands: Any) -> Value:
    return elementwise(tape, _STEPS[name], *operands)


def constant(tape: Tape, number: float) -> Value:
    return Value(tape, tape.literal(number))


def _dtype(tape: Tape, x: Any) -> torch.dtype:
    dtype = x.dtype if isinstance(x, (Value, Tensor)) else _PYTHON_TYPES.get(x, x)
    if not isinstance(dtype, torch.dtype):
        tape.fail(f"expected a dtype, got {quoted(x)}")
    return dtype


def cast(tape: Tape, x: Any, dtype: Any) -> Value:
    return elementwise(tape, f"to {str(_dtype(tape, dtype)).removeprefix('torch.')} {{}}", x)


def as_type(tape: Tape, x: Any, dtype: Any, non_blocking: bool = False) -> Any:
    """As in torch, a cast that changes nothing returns its operand, which later writes then reach."""
    return x if isinstance(x, Value) and x.dtype == _dtype(tape, dtype) else cast(tape, x, dtype)


def clone(tape: Tape, x: Any, *, memory_format: Any = None) -> Value:
    return Value(tape, content_of(tape, x))


def detached(tape: Tape, x: Any) -> Value:
    content = content_of(tape, x)
    if isinstance(content, Row):
        return Value(tape, content._replace(is_detached=True))
    return elementwise(tape, "detach {}", x)
