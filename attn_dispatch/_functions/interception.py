"""Decides what becomes of each torch call that a function makes, in eager mode and under Dynamo alike."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._contract.expression import is_random
from .operations import apply, is_in_place
from .tape import Tape
from .values import Value


def intercept(tape: Tape, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Record a call that involves a traced value. Return None for any other, which the caller then runs."""
    name = _name(function)
    if _has_value(args) or (kwargs and _has_value([*kwargs.values()])):
        return apply(tape, name, args, kwargs)
    # The function runs once for all scores, and its tensors are read after it has returned.
    if is_random(name) and kwargs.get("training", args[2] if "dropout" in name and args[2:] else True):
        tape.fail(f"can't draw random numbers, as {name}() does. Draw them outside, and index the tensor")
    writes = is_in_place(name) or name in ("__setitem__", "setitem") or kwargs.get("inplace")
    target = args[0] if writes and args else kwargs.get("out")
    if isinstance(target, Tensor) and any(torch._C._is_alias_of(target, x) for x in tape.captured):  # type: ignore[attr-defined, unused-ignore]
        tape.fail("can't change a captured tensor in place after reading it")
    return None


def _has_value(items: Sequence[Any]) -> bool:
    for x in items:  # noqa: SIM110 (a generator is slower)
        if isinstance(x, Value) or (isinstance(x, (tuple, list)) and _has_value(x)):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _name(function: Any) -> str:
    """Only torch's own functions go by their bare names, so that no custom operator can pass for one."""
    name: str = function if isinstance(function, str) else function.__name__
    if name == "where" and function is not torch.where and "aten" not in str(function):
        return "Tensor.where"  # The method takes the condition second.
    module = getattr(function, "__module__", None) or "torch"
    is_custom = module.startswith("torch._ops.") and module != "torch._ops.aten"
    return f"{module}.{name}" if is_custom or module.split(".")[0] not in ("torch", "_operator") else name
