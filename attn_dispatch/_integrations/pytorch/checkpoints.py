"""Hooks in torch.utils.checkpoint.

A recomputation gets the settings and patches of its forward pass, and a selective policy that saves torch's
attention operators saves ours too.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._selection.checkpointing import carrying

# The attention operators that policies name. Each takes q, k and v first. Not all of them always exist.
_OPERATORS = {
    "aten": (
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_efficient_attention",
        "_flash_attention_forward",
        "_efficient_attention_forward",
        "scaled_dot_product_attention",
    ),
    "torch_attn": ("_varlen_attn",),
    "higher_order": ("flex_attention",),
    "flash_attn": ("_flash_attn_forward", "_flash_attn_varlen_forward"),
}


def _equivalents() -> Iterator[tuple[Any, list[Any]]]:
    """Yield each operator with placeholders for its other arguments, which a policy may index."""
    for namespace, names in _OPERATORS.items():
        for name in names:
            if (found := getattr(getattr(torch.ops, namespace), name, None)) is None:
                continue
            operator = getattr(found, "default", found)
            others = operator._schema.arguments[3:] if hasattr(operator, "_schema") else []
            yield operator, [argument.default_value for argument in others if not argument.kwarg_only]


def _ask(policy: Callable[..., Any], context: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    verdict = policy(context, operator, *args, **kwargs)
    if not _saves(verdict) and getattr(operator, "overloadpacket", None) is torch.ops.attn_dispatch.forward:
        for equivalent, others in _equivalents():
            if _saves(saving := policy(context, equivalent, *args[:3], *others)):
                return saving
    return verdict


def _saves(verdict: Any) -> bool:
    return verdict is True or getattr(verdict, "name", None) in ("MUST_SAVE", "PREFER_SAVE")


def _wrapping_function(method: Callable[..., Any], wrap: Callable[[Any], Any]) -> Any:
    """Return the method with `wrap` applied to the function that is its first argument."""

    @functools.wraps(method)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]):
            args = wrap(args[0]), *args[1:]
        return method(owner, *args, **kwargs)

    return wrapper


def install(checkpoint: Any) -> None:
    # Each of torch's two kinds keeps a function to run again, and offers no hook around it.
    reentrant, frame = checkpoint.CheckpointFunction, checkpoint._CheckpointFrame
    reentrant.forward = staticmethod(_wrapping_function(reentrant.forward, carrying))
    frame.__init__ = _wrapping_function(frame.__init__, carrying)
    # Some releases ask the policy in the recomputation too.
    for mode in (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode):
        mode.__init__ = _wrapping_function(mode.__init__, lambda policy: functools.partial(_ask, policy))
