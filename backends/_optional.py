"""Importing a package that may be missing or broken."""

import contextlib
import logging
import re
import threading
import warnings
from collections.abc import Iterator

_lock = threading.Lock()


@contextlib.contextmanager
def quietly(*loggers: str) -> Iterator[None]:
    """Silence an import's warnings and logs. If the import fails, explain() gives the reason."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    muted = [logging.getLogger(name) for name in (None, *loggers)]
    # With no handler in place, a package's `logging.info` would set up logging for the whole program.
    placeholder = logging.NullHandler()
    # Recording hides the warnings even if the package resets the filters.
    with _lock, warnings.catch_warnings(record=True):
        warnings.simplefilter("ignore")
        muted[0].addHandler(placeholder)
        for logger in muted:
            logger.addFilter(from_another_thread)
        try:
            yield
        finally:
            muted[0].removeHandler(placeholder)
            for logger in muted:
                logger.removeFilter(from_another_thread)


def is_absent(error: Exception, package: str) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name == package


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def release(version: str) -> tuple[int, ...]:
    """Return a version's leading numbers: (0, 0, 36) for "0.0.36.post1+cu130"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])
