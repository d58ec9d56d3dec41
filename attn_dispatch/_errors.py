"""The exceptions that the library raises."""

import difflib
from collections.abc import Iterable


class AttnDispatchError(Exception):
    """Base of every error that attn_dispatch raises."""


class InputError(AttnDispatchError, ValueError):
    """An argument is malformed, whichever backend would serve it."""


class ConfigError(AttnDispatchError, ValueError):
    """A setting is unknown or has an invalid value."""


class UnsupportedError(AttnDispatchError, NotImplementedError):
    """The call is well formed, but the backends allowed to serve it can't."""


def unknown_word(what: str, word: object, valid: Iterable[str]) -> str:
    """Word a complaint about `word`, with the nearest of the valid ones."""
    choices = list(valid)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1, cutoff=0)[0]
    return f"unknown {what} {word!r}; the nearest valid one is {nearest!r} (valid: {', '.join(choices)})"
