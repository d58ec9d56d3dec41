"""Comparisons and calls that add no guard to a traced graph.

A size or an int that comes from .item() or nonzero() has no value while tracing. What can't be decided
then is checked by the operator, when the graph runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def runs_while_tracing(function: _Function) -> _Function:
    """Do what torch.compiler.assume_constant_result does, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_known(condition: object) -> bool:
    """Tell whether a comparison holds and is not symbolic."""
    return condition is True


def differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Tell whether two shapes are known to differ."""
    return len(shape) != len(other) or any(is_known(shape[i] != other[i]) for i in range(len(shape)))
