"""When the gradient of `v` may be returned as part of that of `k`, which halves some kernels' atomic adds.

Equal addresses prove nothing to autograd: `k.detach()` has them too.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def may_merge_gradients(k: Tensor, v: Tensor) -> Callable[[], bool] | None:
    """Return a function for the backward pass to ask, or None if the answer is no."""
    if v is k:
        return lambda: True
    if not _is_first_columns(k, v):
        return None
    # k's gradient is the same either way. But v's own would be zeros, so nothing may be looking at that.
    node: Any = v.grad_fn
    hooks, values = [], weakref.ref(v)
    for register in (v.register_hook, node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:  # Earlier and later hooks join the same dict.
            hooks.append(handle.hooks_dict_ref())

    def is_unwatched() -> bool:
        # It is false in autograd.grad() and backward(inputs=...), which may be asking for v's.
        runs_whole_graph = torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call, unused-ignore]
        return runs_whole_graph and not any(hooks) and not getattr(values(), "retains_grad", False)

    return is_unwatched


def _is_first_columns(k: Tensor, v: Tensor) -> bool:
    if v.grad_fn is None or v.grad_fn.name() != "SliceBackward0":
        return False
    source, output = v.grad_fn.next_functions[0]
    is_of_k = getattr(source, "variable", None) is k or (source is k.grad_fn and output == k.output_nr)
    return is_of_k and (v.shape[:-1], v.stride(), v.storage_offset()) == (
        k.shape[:-1],
        k.stride(),
        k.storage_offset(),
    )
