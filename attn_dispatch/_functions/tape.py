"""Records one function's operations on scalars, as the text that expression.py parses."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from .._contract.arguments import CAPTURED
from .._contract.call import accumulator_dtype
from .._contract.errors import InputError
from .._contract.expression import ARGUMENT_TYPES, parse

FIRST_STEP = len(ARGUMENT_TYPES)
# For each argument, a bound that it is known to reach: 8 for `h` in a call with 8 heads. Else not an int.
Ends: TypeAlias = Sequence[Any]
SYMBOLIC = (torch.SymInt, torch.SymFloat)


@functools.lru_cache(maxsize=4096)
def _first_numbers(form: str, count: int) -> list[list[Any]]:
    """Return a list that the caller fills with the numbers of the first expression of this form."""
    return []


def is_whole(number: Any) -> bool:
    return isinstance(number, (int, torch.SymInt))


class Tape:
    """A value's `place` is its number in the text. Both functions of a call share `captured`."""

    def __init__(self, name: str, q: Tensor, captured: list[Any], compiling: bool, ends: Ends) -> None:
        self.name, self.q, self.captured, self.compiling, self.ends = name, q, captured, compiling, ends
        self.is_differentiable = name == "score_mod" and torch.is_grad_enabled()
        self.steps: list[str] = []
        self._numbers: dict[int, Any] = {}  # By step.

    def fail(self, complaint: str) -> NoReturn:
        raise InputError(f"{self.name}: {complaint}")

    def add(self, step: str) -> int:
        self.steps.append(step)
        return len(self.steps) + FIRST_STEP - 1

    def literal(self, number: Any) -> int:
        """Add a number that stays in the text, even if it differs from call to call."""
        return self.add(_literal(number))

    def number(self, number: Any) -> int:
        """Add a number that text() may turn into a load."""
        self.compiling |= isinstance(number, SYMBOLIC)  # make_fx does not say that it is tracing.
        self._numbers[len(self.steps)] = number
        return self.add("number 1" if is_whole(number) else "number 1.0")

    def slot(self, tensor: Tensor) -> int:
        for slot, other in enumerate(self.captured):
            if other is tensor:
                return slot
        if len(self.captured) == len(CAPTURED):
            self.fail(f"expected a call to capture at most {len(CAPTURED)} tensors. Stack some of them")
        self.captured.append(tensor)
        return len(self.captured) - 1

    def operands(self) -> list[Any]:
        """Return the tensors and symbolic numbers that the text may load."""
        return [*self.captured, *(x for x in self._numbers.values() if isinstance(x, SYMBOLIC))]

    def dtype(self, place: int) -> torch.dtype:
        text = "; ".join([*self.steps, f"return {place}"])
        captured = tuple([(x.dtype, x.dim()) for x in self.captured])
        found = parse(self.name, text, captured, None).nodes[-1].type
        return {"bool": torch.bool, "int": torch.int64, "float": accumulator_dtype(self.q.dtype)}[found]

    def text(self) -> str:
        """Return the finished text, and append to `captured` the numbers that it loads.

        A number that differs from the first call's is loaded, so that its later values compile no kernel.
        Calls in between have no say, so a checkpoint's recomputation saves the same tensors.
        """
        numbers = [*self._numbers.values()]
        if self.compiling or not numbers:
            changes = [isinstance(number, SYMBOLIC) for number in numbers]
        else:
            first = _first_numbers("; ".join(self.steps), len(numbers))
            if not first:
                first.append(numbers)
            changes = [now != then for now, then in zip(numbers, first[0], strict=True)]
        for (step, number), has_changed in zip(self._numbers.items(), changes, strict=True):
            fits = not isinstance(number, int) or -(2**63) <= number < 2**63  # If not, parse() says so.
            if has_changed and fits and len(self.captured) < len(CAPTURED):
                self.steps[step] = f"load {len(self.captured)}"
                self.captured.append(number)
            else:
                self.steps[step] = _literal(number)
        return "; ".join(self.steps)


def _literal(number: Any) -> str:
    """Converting a symbolic number makes the compiled graph guard on its value."""
    return f"number {int(number) if is_whole(number) else float(number)}"
