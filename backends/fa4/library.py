"""Finds FlashAttention-4, or says what is wrong with it."""

import functools
import inspect
from importlib import import_module
from typing import Any, NamedTuple

from .._optional import first_line, is_absent, quietly

_INSTALL = 'pip install --upgrade "attn-dispatch[fa4]"'
# Its `__version__` is always 0.0.0, and flash-attn 2 ships an early copy under the same name. So the
# arguments that came last tell whether it is recent enough.
_LATEST_ARGUMENTS = {"dlse", "learnable_sink"}


class Library(NamedTuple):
    # Its private entry points. The public autograd functions would not let us run the backward pass apart.
    forward: Any = None
    backward: Any = None
    problem: str | None = None


@functools.cache
def load() -> Library:
    try:
        with quietly("flash_attn", "cutlass"):
            interface = import_module("flash_attn.cute.interface")
    except Exception as error:
        if is_absent(error, "flash_attn") or is_absent(error, "flash_attn.cute"):
            return Library(problem=f"FlashAttention-4 is not installed: {_INSTALL}")
        return Library(problem=f"FlashAttention-4 does not load ({first_line(error)}): {_INSTALL}")
    forward, backward = (getattr(interface, f"_flash_attn_{name}", None) for name in ("fwd", "bwd"))
    if not (forward and backward and inspect.signature(backward).parameters.keys() >= _LATEST_ARGUMENTS):
        return Library(problem=f"this flash_attn.cute lacks the passes of 4.0.0b36: {_INSTALL}")
    return Library(forward, backward)
