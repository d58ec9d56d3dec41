"""The settings in force: the process's, with those of a module under patch_model() on top."""

import functools
import json
from contextlib import AbstractContextManager
from typing import Any

from .._contract import log
from .._contract.locks import new_lock
from .checkpointing import CARRIED, carry_to_other_checkpoints
from .config import Config, load_config, overlay
from .scope import Scoped, scope
from .undo import UndoLog

_lock = new_lock()
_undo_log = UndoLog()
# Each distinct Config gets a number, which is cheap to hash and fits in a tensor.
_configs: list[Config] = []
_numbers: dict[tuple[Config, bool], int] = {}
_active: int | None = None


def active_number(model: str | None = None) -> int:
    """Return the number of the settings in force. A graph passes the `scope.model` that it was traced in."""
    number, model = scope.settings, model or scope.model
    if number is None:
        number = _process_number() if _active is None else _active
    return number if model is None else _with_model(number, model)


def config_number(number: int) -> Config:
    return _configs[number]


def get_config() -> Config:
    """Return the settings in force."""
    return _configs[active_number()]


def _process_number() -> int:
    """The file and the variables are read on first use."""
    with _lock:
        return _activate(load_config()) if _active is None else _active


@functools.cache
def _with_model(number: int, model: str) -> int:
    return _number_of(overlay(_configs[number], json.loads(model), lambda name: f"patch_model(): {name}"))


def _number_of(config: Config) -> int:
    with _lock:
        key = config, "precision" in config.model_fields_set  # sageattn has a default of its own.
        if key not in _numbers:
            _configs.append(config)  # First, so that a fork at any point leaves no number without a Config.
            _numbers[key] = len(_configs) - 1
        return _numbers[key]


def _activate(config: Config) -> int:
    global _active
    log.set_level(config.log)
    _active = _number_of(config)
    return _active


CARRIED.append(
    (
        lambda: _active if scope.settings is None else scope.settings,
        lambda number: Scoped("settings", _number_of(load_config()) if number is None else number),
    )
)


class _Restore:
    def __init__(self, current: Config) -> None:
        self._current = current

    def __enter__(self) -> Config:
        return self._current

    def __exit__(self, *exception: object) -> None:
        with _lock:
            restored, config = _undo_log.undo(self), _configs[_process_number()]
            config = config.model_copy(update={name: value for name, (value, _) in restored.items()})
            config.model_fields_set.difference_update(name for name in restored if not restored[name][1])
            _activate(config)


def configure(**settings: Any) -> AbstractContextManager[Config]:
    """Change settings at once, for every thread. Used in `with`, undo that at the end of the block."""
    carry_to_other_checkpoints()
    with _lock:
        previous = _configs[_process_number() if scope.settings is None else scope.settings]
        current = overlay(previous, settings, lambda name: f"configure(): {name}")
        if scope.settings is not None:  # A checkpointed function is being run again, under earlier settings.
            return Scoped("settings", _number_of(current), current)
        block = _Restore(current)
        were_set = previous.model_fields_set
        _undo_log.record(block, {name: (getattr(previous, name), name in were_set) for name in settings})
        _activate(current)
    return block
