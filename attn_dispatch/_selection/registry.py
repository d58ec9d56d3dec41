"""Backends by name: built in, registered by hand, or found through entry points. Each loads on first use."""

import functools
import re
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points

from .._contract.errors import ConfigError, unknown_word
from .._contract.locks import new_lock
from .backend import Backend

ENTRY_POINT_GROUP = "attn_dispatch.backends"
LAST_RESORT = "math"
BUILT_IN = ("flash", "cudnn", "fa4", "xformers", "fp32", "sdpa", "math")

_lock = new_lock()
_loaded: dict[str, Backend] = {}
# Called after each registration, since a new backend can change any decision.
on_change: list[Callable[[], None]] = []


def normal_name(name: str) -> str:
    return name.strip().lower()


def _load_built_in(name: str) -> object:
    return import_module(f"attn_dispatch.backends.{name}").BACKEND


@functools.cache
def _loaders() -> dict[str, Callable[[], object]]:
    loaders: dict[str, Callable[[], object]] = {n: functools.partial(_load_built_in, n) for n in BUILT_IN}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        loaders.setdefault(normal_name(entry.name), entry.load)
    return loaders


def names() -> tuple[str, ...]:
    """List every backend in the order of registration, without loading any."""
    return tuple(_loaders())


def known_name(name: str, *, also: tuple[str, ...] = ()) -> str:
    """Normalise a backend's name, or raise ValueError."""
    if normal_name(name) not in (*BUILT_IN, *also) and normal_name(name) not in _loaders():
        raise ValueError(unknown_word("backend", name, (*also, *names())))
    return normal_name(name)


def load(name: str) -> Backend:
    """Return a backend, raising whatever its import raises."""
    if name not in _loaded:
        # Outside the lock: the import may register, or wait for another thread's import.
        backend = _instance(_load_built_in(name) if name in BUILT_IN else _loaders()[name]())
        return _loaded.setdefault(name, backend)
    return _loaded[name]


def _instance(backend: object) -> Backend:
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if not isinstance(backend, Backend):
        raise ConfigError(f"expected a Backend or a subclass of it, got {backend!r}")
    return backend


def register_backend(backend: Backend | type[Backend]) -> None:
    """Add a plug-in under its `name`, replacing an earlier plug-in of that name.

    The automatic choice tries it just before `math`, unless `priority` or `rules` name it.
    """
    instance = _instance(backend)
    given = getattr(instance, "name", None)
    name = normal_name(given) if isinstance(given, str) else ""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ConfigError(f"a backend's name has letters, digits, '_' and '-' only, got {given!r}")
    if name in (*BUILT_IN, "auto"):
        raise ConfigError(f"the backend name {name!r} is reserved")
    with _lock:
        _loaders()[name] = lambda: instance
        _loaded[name] = instance
    changed()


def changed() -> None:
    for callback in on_change:
        callback()
