"""Waits for the program to import a module of torch's. Some take seconds, as they import the compiler."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback` with the module, now if it has been imported. This may wait, so hold no lock."""
    _waiting.setdefault(name, []).append(callback)
    if name not in sys.modules and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if name in sys.modules:
        _announce(name, import_module(name))


def _announce(name: str, module: Any) -> None:
    for callback in _waiting.pop(name, ()):
        callback(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _announce(name, module)

            loader.exec_module = exec_module
        return spec
