"""Serves the attention functions of torch itself."""

import functools
from importlib.machinery import PathFinder
from typing import Any

import torch.nn.attention

from . import checkpoints, reach
from .importing import when_imported
from .model import patch_model
from .patch import Patch, patch_sdpa

__all__ = ["patch_model", "patch_sdpa", "patch_torch"]

# torch has this switch since 2.10.
_register: Any = getattr(torch.nn.attention, "register_flash_attention_impl", lambda name, register_fn: None)
_activate = functools.partial(Patch, reach.EVERYTHING)

_register("attn_dispatch", register_fn=_activate)
# This can't wait for a patch, since a forward pass may come before one and its backward pass during it.
when_imported("torch.utils.checkpoint", checkpoints.install)


@functools.cache
def patch_torch() -> None:
    """Serve all of torch's attention functions from now on, as `attn-dispatch run` does."""
    _activate()
    # Programs activate these by the GPU's architecture, and torch raises if the package is missing.
    for name, module in (("FA3", "flash_attn_interface"), ("FA4", "flash_attn.cute")):
        if not _is_on_disk(module):
            _register(name, register_fn=_activate)


def _is_on_disk(module: str) -> bool:
    """Unlike importlib's find_spec(), this imports no parent and sees no stand-in."""
    package, _, child = module.partition(".")
    spec = PathFinder.find_spec(package)
    if spec and child:
        spec = PathFinder.find_spec(module, list(spec.submodule_search_locations or ()))
    return spec is not None
