"""How much of torch's attention is served at the moment."""

from ..._selection.scope import scope

NOTHING, SDPA, EVERYTHING = range(3)  # The last adds varlen_attn and flex_attention.

in_process = NOTHING


def outside_models() -> int:
    return in_process if scope.reach is None else scope.reach


def in_thread() -> int:
    return outside_models() if scope.model is None else EVERYTHING
