"""Lets wrong indices reach a backend on the CPU, as they do on a GPU."""

import contextlib
from unittest import mock

from attn_dispatch._contract import index_values
from attn_dispatch._execution.route_cache import forget_routes


@contextlib.contextmanager
def unchecked_indices():
    forget_routes()
    try:
        with mock.patch.object(index_values, "_is_on_host", return_value=False):
            yield
    finally:
        forget_routes()
