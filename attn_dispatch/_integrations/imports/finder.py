"""Answers the import system and importlib.metadata for the stand-ins.

A program takes other branches when it finds a package. So a stand-in that does not "look installed" answers
no probe and no import that the program guards, and is served only where the program would otherwise fail.

This file imports only the standard library and guards.py. startup/sitecustomize.py loads both by their paths,
so that a process which never attends never imports torch.
"""

import contextlib
import itertools
import opcode
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .guards import callers, is_guarded, module_of


class Package(NamedTuple):
    distribution: str
    version: str  # The release whose interface the stand-in has.
    roots: tuple[str, ...]
    proof: str  # An installed copy works if this can be imported.
    extensions: tuple[str, ...] = ()  # The top-level names of its compiled modules.


PACKAGES = (
    Package(
        "flash_attn",
        "2.8.3",
        ("flash_attn",),
        "flash_attn.__version__",
        ("flash_attn_2_cuda", "dropout_layer_norm", "fused_dense_lib", "xentropy_cuda_lib"),
    ),
    Package(
        "flash_attn_3",
        "3.0.0",
        ("flash_attn_interface", "flash_attn_3"),
        "flash_attn_interface.flash_attn_func",
        ("flash_attn_3_cuda",),
    ),
    # Older than our own xformers backend accepts, which keeps it from calling the stand-in.
    Package("xformers", "0.0.33", ("xformers",), "xformers.ops.memory_efficient_attention"),
    Package("sageattention", "2.2.0", ("sageattention",), "sageattention.sageattn"),
)
_BY_ROOT = {root: package for package in PACKAGES for root in package.roots + package.extensions}
# The part of flash_attn that looks installed by default: attention, padding and rotary embeddings.
_BY_DEFAULT = re.compile(
    r"flash_attn(\.(flash_attn_interface|bert_padding|layers(\.rotary)?|ops(\.triton(\.rotary)?)?))?"
)
# These can be imported, but have no functions, so they never look installed.
EMPTY = ("dropout_layer_norm", "fused_dense_lib", "xentropy_cuda_lib", "flash_attn_3_cuda", "flash_attn_3._C")
# FlashAttention-4 is another distribution, which installs into flash_attn's folder.
_FA4 = "flash_attn.cute"
# A real xformers uses flash-attn's compiled library if it finds the package, and fails if there is none.
_NEED_THE_REAL_ONES = ("xformers", "mslk")


def contents() -> ModuleType:
    # Under `run`, a thread that imports torch goes on to import attn_dispatch. Taking the import locks in
    # another order would deadlock with it, and importing a submodule takes that one's lock first.
    import_module("torch")
    import_module("attn_dispatch")
    return import_module(f"{__package__}.contents")


def _lacks(name: str) -> str:
    root = name.partition(".")[0]
    return (
        f"{name} is not served by attn_dispatch, which stands in for {root} in this process. If the program "
        'can do without that package, use `run --provide none` or patch_imports(packages="none")'
    )


class _Module(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        name = f"{self.__name__}.{attribute}"
        if name in contents().MODULES and _looks_installed(name):
            return import_module(name)
        # `from ... import` would replace an AttributeError's message, and hasattr() needs that type. A guard
        # may catch only ModuleNotFoundError, which is what it would get without us.
        caller = sys._getframe(1)
        if opcode.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM" and name not in sys.modules:
            raise ModuleNotFoundError(_lacks(name), name=self.__name__)
        raise AttributeError(_lacks(name))


def stand_in(name: str, names: Mapping[str, Any]) -> ModuleType:
    module = _Module(name)
    vars(module).update(names)
    return module


def is_stand_in(module: object) -> bool:
    return isinstance(module, _Module)


class _Loader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if spec.name.startswith("flash_attn") and not _stands_in(_BY_ROOT["xformers"]):
            # Once this module is in sys.modules, it can no longer be kept from a real xformers.
            with contextlib.suppress(Exception):
                import_module("xformers.ops")
        module = stand_in(spec.name, contents().MODULES[spec.name])
        if package := _BY_ROOT.get(spec.name):
            vars(module)["__version__"] = package.version
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Distribution(metadata.Distribution):
    def __init__(self, package: Package) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {package.distribution}\nVersion: {package.version}\n"
            "Summary: A stand-in, served by attn_dispatch\n",
            "top_level.txt": "\n".join(package.roots),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder:
    def __init__(self) -> None:
        self.named: Sequence[str] | None = None  # The distributions that the user wants to look installed.
        # Distributions whose installed copies give way, and whether the program could have imported each.
        self.hidden: dict[str, bool] = {}
        self.missed: set[str] = set()  # Distributions that the program looked for in vain.
        self.sightings: set[object] = set()  # The instructions that have found flash_attn.

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root = name.partition(".")[0]
        if root not in _BY_ROOT:
            return None
        package = _BY_ROOT[root]
        importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"  # Otherwise it is a probe.
        if name == root:
            if not _stands_in(package) or (root != "xformers" and _asked_by(_NEED_THE_REAL_ONES)):
                return None
            if (
                name in package.extensions
                and package.distribution not in self.hidden
                and _installed_spec(name)
            ):
                return None
        elif not is_stand_in(sys.modules.get(root)) or name.startswith(f"{_FA4}."):
            return None
        elif name not in contents().MODULES:
            real = _installed_spec(root) if name == _FA4 else None
            if real and (spec := PathFinder.find_spec(name, real.submodule_search_locations or [])):
                return spec
            if importing:
                raise ModuleNotFoundError(_lacks(name), name=name)
            return None
        if _looks_installed(name) or (importing and not self._is_guarded(package)):
            self._sight(package)
            return ModuleSpec(name, _Loader(), is_package=True)  # type: ignore[arg-type]
        if name not in EMPTY:
            self._miss(package)
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        context = context or metadata.DistributionFinder.Context()
        if list(context.path) != sys.path:  # A question about certain folders, such as pip asks.
            return
        wanted = context.name and re.sub(r"[-_.]+", "_", context.name).lower()
        for package in PACKAGES:
            if wanted in (None, package.distribution) and _stands_in(package):
                if _looks_installed(package.roots[0]):
                    self._sight(package)
                    yield _Distribution(package)
                elif wanted:
                    self._miss(package)

    def _sight(self, package: Package) -> None:
        if package.distribution == "flash_attn":
            self.sightings.add(_instruction())

    def _is_guarded(self, package: Package) -> bool:
        # Having found our flash_attn, a program may import the rest of it in code that works without us. A
        # guard further out, such as a loader of plugins has, would then give up all of that code.
        led_here = package.distribution == "flash_attn" and self.sightings - {_instruction()}
        return is_guarded(itertools.islice(callers(), 1 if led_here else None))

    def _miss(self, package: Package) -> None:
        if not _asked_by(("attn_dispatch.backends",)):
            self.missed.add(package.distribution)


_finder = _Finder()


def _instruction() -> object:
    return next(((frame.f_code, frame.f_lasti) for frame in callers()), None)


def _looks_installed(name: str) -> bool:
    package = _BY_ROOT[name.partition(".")[0]]
    if name in EMPTY:
        return False
    if package.distribution in (_finder.named or ()) or _finder.hidden.get(package.distribution):
        return True
    # A package that has been imported can't be denied any more.
    imported = any(is_stand_in(sys.modules.get(root)) for root in package.roots)
    if package.distribution == "flash_attn":
        return bool(_BY_DEFAULT.fullmatch(name)) and (imported or _finder.named is None)
    return imported


def missed() -> tuple[list[str], list[str]]:
    """Return the distributions that the program looked for in vain, and all that it would take to name."""
    wanted = _finder.missed.union(("flash_attn",) if _finder.named is None else _finder.named)
    names = [package.distribution for package in PACKAGES]
    return [name for name in names if name in _finder.missed], [name for name in names if name in wanted]


def _installed_spec(name: str) -> ModuleSpec | None:
    """Return what importing a top-level name would find without the stand-ins."""
    others: Sequence[Any] = [each for each in sys.meta_path if each is not _finder]
    specs = (each.find_spec(name, None) for each in others if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


def is_installed(package: Package) -> bool:
    """A folder with no __init__.py doesn't count. FlashAttention-4 makes one, and so does `git clone`."""
    return any(spec and spec.origin for spec in map(_installed_spec, package.roots))


def _stands_in(package: Package) -> bool:
    if package.distribution in _finder.hidden:
        return True
    if (loaded := sys.modules.get(package.roots[0])) is not None:
        return is_stand_in(loaded)
    return not is_installed(package)


def _asked_by(packages: Sequence[str]) -> bool:
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{module_of(frame)}.".startswith(prefixes) for frame in callers())


def install(hidden: Mapping[str, bool], named: Sequence[str] | None = None) -> bool:
    """Stand in for the packages that are missing, and for the `hidden` ones. Return whether that is news."""
    before = _finder in sys.meta_path, _finder.named, _finder.hidden
    newly_hidden = hidden.keys() - _finder.hidden.keys()
    _finder.hidden = {**_finder.hidden, **hidden}
    _finder.named = _finder.named if named is None else named
    for name, module in list(sys.modules.items()):
        package = _BY_ROOT.get(name.partition(".")[0])
        replaced = package and package.distribution in newly_hidden and not is_stand_in(module)
        if replaced and not f"{name}.".startswith(f"{_FA4}."):
            del sys.modules[name]
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return before != (True, _finder.named, _finder.hidden)
