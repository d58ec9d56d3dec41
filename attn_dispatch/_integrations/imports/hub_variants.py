"""Where the builds of FlashAttention on Hugging Face's hub differ from the packages."""

import inspect
from collections.abc import Callable
from typing import Any

import torch


def _showing(function: Any, original: Callable[..., Any], parameters: list[inspect.Parameter]) -> Any:
    """transformers reads a function's signature, and drops the options that it does not find there."""
    function.__name__, function.__signature__ = original.__name__, inspect.Signature(parameters)
    return function


def _by_name(names: list[str], args: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(names[: len(args)], args, strict=True))


def as_in_vllm(original: Callable[..., Any]) -> Any:
    """vLLM's FlashAttention-3 takes sinks as `s_aux`, and returns the LSE unasked unless it has a cache."""
    known = inspect.signature(original).parameters
    parameters = [
        each for name, each in known.items() if name not in ("attention_chunk", "return_attn_probs")
    ]
    parameters.append(inspect.Parameter("s_aux", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None))
    names = [each.name for each in parameters]
    flag = "return_attn_probs" if "return_attn_probs" in known else "return_softmax_lse"

    def function(*args: Any, **kwargs: Any) -> Any:
        kwargs.update(_by_name(names, args))
        sinks, with_lse = kwargs.pop("s_aux", None), kwargs.pop(flag, flag == "return_attn_probs")
        if sinks is None:
            return original(**kwargs, **{flag: with_lse})
        out, lse, *_ = original(**kwargs, **{flag: True})
        sinks = sinks.to(lse.dtype)[:, None]
        out = (out * (lse - sinks).sigmoid().mT[..., None]).to(out.dtype)
        return (out, torch.logaddexp(lse, sinks)) if with_lse else out

    return _showing(function, original, parameters)


def required_first(original: Callable[..., Any], required: str) -> Any:
    """The hub's FlashAttention-2 moves the boundaries of packed sequences ahead of the optional outputs."""
    known = inspect.signature(original).parameters
    names = [*required.split(), *(name for name in known if name not in required.split())]

    def function(*args: Any, **kwargs: Any) -> Any:
        return original(**_by_name(names, args), **kwargs)

    return _showing(function, original, [known[name] for name in names])
