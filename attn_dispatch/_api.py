"""attention() and explain()."""

import dataclasses
import inspect
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from ._contract.arguments import ARGUMENTS, AllKeywords, Keywords
from ._contract.errors import InputError, unknown_word
from ._execution.gather import gather
from ._execution.route import select
from ._execution.tiles import survey_tiles
from ._ops.attend import attend
from ._selection.explanation import Explanation
from ._selection.settings import get_config


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[Keywords]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Compute softmax(scale * q @ k.T) @ v on the fastest backend that gets this call right.

    Raises:
        InputError: An argument is malformed.
        UnsupportedError: The forced backend, or every allowed one, can't serve the call.

    Args:
        q, k, v: (B, H, Sq, D), (B, Hkv, Sk, D) and (B, Hkv, Sk, Dv), with any strides. Hkv divides H.
    """
    return attend(q, k, v, options)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AllKeywords]) -> Explanation:
    """Say which backend and kernels attention() would use for these arguments, and why, without running it.

    With meta tensors and the `arch` setting, the answer is for a GPU of that architecture.
    """
    for name in options.keys() - ARGUMENTS.keys():
        raise InputError(f"explain(): {unknown_word('argument', name, ARGUMENTS)}")
    call, tensors, selection = select(*gather(q, k, v, options), get_config())
    return dataclasses.replace(selection.explain(), tiles=survey_tiles(call, tensors))


if not TYPE_CHECKING:  # For help() and for programs that read the signature.
    _tensors = [*inspect.signature(attention).parameters.values()][:3]
    _keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=row.default)
        for name, row in ARGUMENTS.items()
    ]
    attention.__signature__ = inspect.Signature(_tensors + _keywords)
    attention.__doc__ = "\n    ".join(
        [
            inspect.cleandoc(attention.__doc__ or ""),
            *(f"{name}: {row.meaning}." for name, row in ARGUMENTS.items()),
        ]
    )
