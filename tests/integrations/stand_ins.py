"""patch_imports() for the length of one test."""

import contextlib
import sys

from attn_dispatch._integrations import imports
from attn_dispatch._integrations.imports import finder

ROOTS = [root for package in finder.PACKAGES for root in package.roots + package.extensions]


def _unloaded():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in ROOTS}


@contextlib.contextmanager
def undoing_patches():
    """Begin with none of the packages imported, and put back the real ones at the end."""
    real, meta_path = _unloaded(), sys.meta_path[:]
    try:
        yield
    finally:
        _unloaded()
        sys.modules.update(real)
        sys.meta_path[:] = meta_path
        finder._finder.__init__()
        imports._tell_transformers()
