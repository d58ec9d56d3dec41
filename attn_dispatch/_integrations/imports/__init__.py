"""Stand-ins for the packages flash_attn, flash_attn_interface, xformers and sageattention."""

import contextlib
import importlib.metadata
import io
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module

from ..._contract import log
from ..._contract.errors import InputError
from .finder import PACKAGES, Package, install, is_installed, is_stand_in


def patch_imports(replace: bool = False, packages: str | Iterable[str] | None = None) -> None:
    """Stand in for flash_attn, flash_attn_interface, xformers.ops and sageattention.

    Call it before importing the libraries that look for them. It lasts as long as the process, and writes
    nothing to disk. A package that does not look installed is still served to an import that has no fallback.

    Args:
        replace: Also stand in for a package that is installed and works.
        packages: Those that look installed, among "flash_attn", "flash_attn_3", "xformers" and
            "sageattention", or "all" or "none". By default only flash_attn does, and only with its attention,
            padding and rotary modules.
    """
    named = distributions(packages)
    if not install(to_hide(replace), named):
        return
    _tell_transformers()
    if "diffusers" in sys.modules:
        log.warn_once(
            "patch_imports", "diffusers won't see the stand-ins: call patch_imports() before importing it"
        )


def distributions(packages: str | Iterable[str] | None) -> list[str] | None:
    """Return the distributions that the user has named."""
    if packages is None:
        return None
    known = [package.distribution for package in PACKAGES]
    words = packages.split(",") if isinstance(packages, str) else packages
    names = [str(word).strip() for word in (words if isinstance(words, Iterable) else [words])]
    for name in names:
        if name not in known and name != "all" and names != ["none"]:
            raise InputError(f"can't provide {name!r}: name some of {', '.join(known)}, or else all or none")
    return [name for name in known if name in names or "all" in names]


def to_hide(replace: bool) -> dict[str, bool]:
    """Return the distributions whose installed copies must give way, and whether each one can be imported.

    Unless they are all replaced, finding out imports them.
    """
    hidden = {}
    for package in filter(_has_a_real_copy, PACKAGES):
        if replace:
            hidden[package.distribution] = True
            continue
        module, _, name = package.proof.rpartition(".")
        imported = False
        try:
            # A broken package complains at length, and about something that is now mended.
            with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
                warnings.simplefilter("ignore")
                getattr(import_module(module), name)
            imported = True
            # Beside another torch than its own, xformers imports, and then refuses every call.
            if package.distribution == "xformers" and "mslk" not in sys.modules:
                library = sys.modules.get("xformers._cpp_lib")
                if error := getattr(library, "_cpp_library_load_exception", None):
                    raise error
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
            message = f"the installed {module} does not work ({problem}); attn_dispatch stands in for it"
            log.warn_once(package.proof, message)
            hidden[package.distribution] = imported
    return hidden


def _has_a_real_copy(package: Package) -> bool:
    loaded = sys.modules.get(package.roots[0])
    return is_installed(package) if loaded is None else not is_stand_in(loaded)


def _tell_transformers() -> None:
    """It remembers what it did not find."""
    if probes := sys.modules.get("transformers.utils.import_utils"):
        for name, value in list(vars(probes).items()):
            if name == "PACKAGE_DISTRIBUTION_MAPPING":
                value.update(importlib.metadata.packages_distributions())
            elif hasattr(value, "cache_clear") and ("flash_attn" in name or "distribution" in name):
                value.cache_clear()
