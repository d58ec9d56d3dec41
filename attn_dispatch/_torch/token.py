"""The token by which a compiled forward pass tells its backward pass which settings and backend it used.

It lives on the call's device, since a CPU tensor in a graph keeps Inductor from using CUDA graphs. Reading it
there would synchronise, so its storage object carries a copy of the value.
"""

import torch
from torch import Tensor

from .._selection import registry

_MOST_BACKENDS = 2**16
_COPY = "_attn_dispatch_token"


def blank_token(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.int64)


def _encode(settings: int, backend: str) -> int:
    return settings * _MOST_BACKENDS + registry.names().index(backend)


def issue_token(like: Tensor, settings: int, backend: str) -> Tensor:
    value = _encode(settings, backend)
    token = blank_token(like, 1).fill_(value)
    setattr(token.untyped_storage(), _COPY, value)
    return token


def read_token(token: Tensor) -> tuple[int, str] | None:
    """Return the settings' number and the backend, or None if a graph capture puts them out of reach."""
    value = getattr(token.untyped_storage(), _COPY, None)
    if value is None:  # The token was copied, by an offloading hook for one.
        if token.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        value = int(token)
    settings, index = divmod(value, _MOST_BACKENDS)
    return settings, registry.names()[index]


def verify_token(token: Tensor, settings: int, backend: str) -> None:
    """Fail on the device unless the token agrees: another backend's statistics give wrong gradients."""
    message = "attn_dispatch's settings changed between the captures of a forward pass and its backward pass"
    torch.ops.aten._assert_async.msg(token == _encode(settings, backend), message)
