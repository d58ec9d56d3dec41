"""Enters our two functions in transformers' registries, and refuses models that would not call them."""

import functools
import inspect
import sys
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel  # type: ignore[import-not-found, unused-ignore]

from ..._contract.errors import UnsupportedError
from .batching import admit
from .forward import REFUSED_ARGUMENTS, attention_forward
from .layers import enter_in_tables
from .masks import create_mask
from .sparse.known import serve_sparse_layers

NAME = "attn_dispatch"


@functools.cache
def register() -> None:
    AttentionInterface.register(NAME, attention_forward)
    # For a name with no mask function, transformers silently drops the padding.
    AttentionMaskInterface.register(NAME, create_mask)
    admit(NAME)

    # transformers vets a model for its own implementations here, and has no hook for another's.
    resolve = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(resolve)
    def resolve_and_vet(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name: str = resolve(model, *args, **kwargs)
        if name == NAME:
            _vet(type(model))
        return name

    PreTrainedModel.get_correct_attn_implementation = resolve_and_vet  # type: ignore[method-assign, assignment, unused-ignore]


def _vet(model: type) -> None:
    modules = {base.__module__ for base in model.__mro__ if PreTrainedModel in base.__mro__[1:]}
    namespaces = [vars(sys.modules[name]) for name in modules if name in sys.modules]
    users = [namespace for namespace in namespaces if "ALL_ATTENTION_FUNCTIONS" in namespace]
    # Granite Speech's encoder computes attention itself, but the language model that it holds calls us.
    delegates = getattr(model, "_supports_attention_backend", False)
    if not users and not delegates and any(map(_defines_attention, namespaces)):
        raise UnsupportedError(
            f"{model.__name__} computes attention itself and would never call attn_implementation={NAME!r}. "
            "Load it without that argument; if it calls torch's SDPA, attn_dispatch.patch_sdpa() reaches it."
        )
    # Models hand on all sorts of keywords. Those that matter are the ones their eager function names.
    honoured = inspect.signature(attention_forward).parameters
    for namespace in users:
        enter_in_tables(namespace, NAME)
        serve_sparse_layers(namespace, NAME)
        if eager := namespace.get("eager_attention_forward"):
            parameters = list(inspect.signature(eager).parameters.values())[5:]
            REFUSED_ARGUMENTS.update(
                p.name for p in parameters if p.name not in honoured and p.kind != p.VAR_KEYWORD
            )


def _defines_attention(namespace: dict[str, Any]) -> bool:
    return any(
        "Attention" in name
        and isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == namespace["__name__"]
        for name, value in namespace.items()
    )
