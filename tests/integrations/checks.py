"""Checks that the integration tests share."""

import contextlib

import attn_dispatch


@contextlib.contextmanager
def served(backend=None, at_least=1):
    """Require calls inside the block, all of them on `backend` if one is named."""
    before = attn_dispatch.stats()
    yield
    calls = {name: now.calls - before[name].calls for name, now in attn_dispatch.stats().items()}
    assert sum(calls.values()) >= at_least, calls
    assert backend is None or calls[backend] == sum(calls.values()), calls


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@contextlib.contextmanager
def counted(calls):
    """Require exactly this many forward passes inside the block."""
    before = sum(counters.calls for counters in attn_dispatch.stats().values())
    yield
    made = sum(counters.calls for counters in attn_dispatch.stats().values()) - before
    assert made == calls, f"{made} calls, not {calls}"
