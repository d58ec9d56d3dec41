"""Short-lived autograd graphs, built inside a pass that autograd is itself running."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def own_saved_tensors() -> contextlib.AbstractContextManager[object]:
    """Keep such a graph out of an enclosing checkpoint. torch.func allows no hooks."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined, unused-ignore]
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """Also turn autograd on, since a compiled graph runs its backward pass below it."""
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd, own_saved_tensors(), torch.enable_grad():
        yield
