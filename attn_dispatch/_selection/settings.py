"""The settings in force, for the whole process."""

from typing import Any

from .._contract import log
from .._contract.locks import new_lock
from .checkpointing import warn_of_change
from .config import Config, load_config, overlay
from .undo import UndoLog

_lock = new_lock()
_undo_log = UndoLog()
# Each distinct Config gets a number, which is cheap to hash and fits in a tensor.
_configs: list[Config] = []
_numbers: dict[tuple[Config, bool], int] = {}
_active: int | None = None
# These have no say in which backend a call gets.
_BYSTANDERS = {"log", "check_inputs", "on_error", "cache_dir"}


def active_number() -> int:
    """Return the number of the settings in force. The file and the variables are read on first use."""
    if _active is None:
        with _lock:
            return _activate(load_config()) if _active is None else _active
    return _active


def config_number(number: int) -> Config:
    return _configs[number]


def get_config() -> Config:
    """Return the settings in force."""
    return _configs[active_number()]


def _activate(config: Config) -> int:
    global _active
    with _lock:
        key = config, "precision" in config.model_fields_set  # sageattn has a default of its own.
        if key not in _numbers:
            _configs.append(config)  # First, so that a fork at any point leaves no number without a Config.
            _numbers[key] = len(_configs) - 1
        log.set_level(config.log)
        before, _active = _active, _numbers[key]
        if before is not None and _deciding(_configs[before]) != _deciding(config):
            warn_of_change("the settings changed")
        return _active


def _deciding(config: Config) -> list[object]:
    return [value for name, value in config if name not in _BYSTANDERS]


class _Restore:
    def __init__(self, current: Config) -> None:
        self._current = current

    def __enter__(self) -> Config:
        return self._current

    def __exit__(self, *exception: object) -> None:
        with _lock:
            restored = _undo_log.undo(self)
            config = get_config().model_copy(update={name: value for name, (value, _) in restored.items()})
            config.model_fields_set.difference_update(name for name in restored if not restored[name][1])
            _activate(config)


def configure(**settings: Any) -> _Restore:
    """Change settings at once, for every thread. Used in `with`, undo that at the end of the block."""
    with _lock:
        previous = get_config()
        current = overlay(previous, settings, lambda name: f"configure(): {name}")
        block = _Restore(current)
        were_set = previous.model_fields_set
        _undo_log.record(block, {name: (getattr(previous, name), name in were_set) for name in settings})
        _activate(current)
    return block
