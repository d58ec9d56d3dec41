"""Finds xformers' attention, or says what is wrong with it."""

import functools
from importlib import import_module
from typing import Any, NamedTuple

from .._known_faults import dotted
from .._optional import first_line, is_absent, quietly, release

# Earlier releases are compiled for one torch. Beside another they import, and then refuse every call.
_OLDEST = (0, 0, 36)
_INSTALL = 'pip install "attn-dispatch[xformers]" (it upgrades a torch older than 2.10)'
# mslk, which holds xformers' attention, assumes that any package named flash_attn is flash-attn 2.
_BESIDE_FA4 = "does not load beside FlashAttention-4 without flash-attn 2: pip uninstall flash-attn-4"


class Library(NamedTuple):
    flash: Any = None  # Modules of xformers.ops.fmha.
    cutlass: Any = None
    common: Any = None
    attn_bias: Any = None
    problem: str | None = None


@functools.cache
def load() -> Library:
    with quietly("xformers", "mslk"):
        try:
            version = import_module("xformers").__version__
        except Exception as error:
            if is_absent(error, "xformers"):
                return Library(problem=f"xformers is not installed: {_INSTALL}")
            return Library(
                problem=f"xformers does not load ({first_line(error)}): "
                f"pip uninstall xformers, then {_INSTALL}"
            )
        if release(version) < _OLDEST:
            return Library(problem=f"xformers {version} is older than {dotted(_OLDEST)}: {_INSTALL}")
        try:
            modules: list[Any] = [import_module(f"xformers.ops.fmha.{name}") for name in Library._fields[:-1]]
            return Library(*modules)
        except Exception as error:
            if is_absent(error, "flash_attn.flash_attn_interface"):
                return Library(problem=f"xformers {version} {_BESIDE_FA4}")
            return Library(
                problem=f"xformers {version} keeps its attention in mslk, which does not load "
                f"({first_line(error)}): pip install --upgrade --force-reinstall --no-deps mslk-cuda"
            )
