"""Finds nvidia-cudnn-frontend and the cuDNN under it, or says what is wrong with them."""

import contextlib
import functools
from importlib import import_module
from typing import Any, NamedTuple

import torch

from .._known_faults import Version, dotted
from .._optional import first_line, is_absent, quietly, release

_OLDEST_FRONTEND = (1, 22)
# From this version of cuDNN on, torch itself prefers its cuDNN operators.
_OLDEST_FOR_TORCH = (9, 15, 1)
INSTALL = 'pip install "attn-dispatch[cudnn]"'
_REINSTALL = "pip install --upgrade --force-reinstall --no-deps nvidia-cudnn-frontend"


class Library(NamedTuple):
    frontend: Any = None
    version: Version = ()  # cuDNN's own.
    problem: str | None = None
    through_torch: bool = False  # There is no frontend, so torch's operators stand in.


@functools.cache
def load() -> Library:
    try:
        with quietly("cudnn"):
            return _load()
    except Exception as error:
        if is_absent(error, "cudnn"):
            return _without_frontend()
        return Library(problem=f"nvidia-cudnn-frontend does not load ({first_line(error)}): {_REINSTALL}")


def _without_frontend() -> Library:
    with contextlib.suppress(RuntimeError):
        version = _split(torch.backends.cudnn.version() or 0) if torch.version.cuda else ()
        if version >= _OLDEST_FOR_TORCH:
            return Library(None, version, through_torch=True)
    return Library(problem=f"nvidia-cudnn-frontend is not installed: {INSTALL}")


def _load() -> Library:
    frontend = import_module("cudnn")
    if not hasattr(frontend, "pygraph"):
        where = getattr(frontend, "__file__", None) or ", ".join(frontend.__path__)
        return Library(
            problem=f"the module 'cudnn' at {where} is not a whole nvidia-cudnn-frontend: "
            f"rename it if it is yours, then {_REINSTALL}"
        )
    if release(frontend.__version__) < _OLDEST_FRONTEND:
        return Library(
            problem=f"nvidia-cudnn-frontend {frontend.__version__} is older than "
            f"{dotted(_OLDEST_FRONTEND)}: {_REINSTALL}"
        )
    try:
        shipped = torch.backends.cudnn.version() if torch.version.cuda else None
    except RuntimeError as error:
        return Library(problem=f"torch can't use its cuDNN ({first_line(error)}): reinstall torch")
    if not shipped:
        return Library(problem=f"torch {torch.__version__} has no cuDNN: install a CUDA build of torch")
    found = frontend.backend_version()
    if found != shipped:
        return Library(
            problem=f"nvidia-cudnn-frontend loaded cuDNN {dotted(_split(found))} and torch loaded "
            f"{dotted(_split(shipped))}: remove the other cuDNN from the library path"
        )
    return Library(frontend, _split(found))


def _split(number: int) -> Version:
    return number // 10000, number // 100 % 100, number % 100
