"""flash-attn 2's training functions."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, Protocol, cast, overload

from torch import Tensor

from .._contract.errors import UnsupportedError
from .._contract.validation import reject
from ._autocast import attend_as_original

_P = ParamSpec("_P")


# mypy: disable-error-code=overload-overlap
class _Typed(Protocol[_P]):
    @overload
    def __call__(
        self, *args: Any, return_attn_probs: Literal[True], **kwargs: Any
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, *args: Any, return_softmax_lse: Literal[True], **kwargs: Any
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Tensor: ...


def returns_tensor_by_default(function: Callable[_P, Any]) -> _Typed[_P]:
    """Tell type checkers which arguments make the result a tuple."""
    return cast("_Typed[_P]", function)


@returns_tensor_by_default
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on (batch, length, heads, dim) tensors, with the last query aligned to the last key.

    With `return_attn_probs`, return the output, the LSE (batch, heads, length) and an empty tensor.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


@returns_tensor_by_default
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func on one (batch, length, 3, heads, dim) tensor."""
    q, k, v = unstacked("qkv", qkv, ("batch", "length"))
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


@returns_tensor_by_default
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func with the keys and values in one (batch, length, 2, heads, dim) tensor."""
    k, v = unstacked("kv", kv, ("batch", "length"))
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


@returns_tensor_by_default
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed (tokens, heads, dim) tensors; with `block_table`, k and v are pages.

    With `return_attn_probs`, return the output, the LSE (heads, tokens) and an empty tensor.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    add_packing(options, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        options.update(block_table=block_table, kv_lens=cu_seqlens_k.diff(), cu_seqlens_k=None)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


@returns_tensor_by_default
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func on one (tokens, 3, heads, dim) tensor."""
    q, k, v = unstacked("qkv", qkv, ("tokens",))
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    add_packing(options, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


@returns_tensor_by_default
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func with the keys and values in one (tokens, 2, heads, dim) tensor."""
    k, v = unstacked("kv", kv, ("tokens",))
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    add_packing(options, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


def unstacked(name: str, stack: Tensor, leading: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Split "kv" or "qkv" into a tensor for each letter."""
    if not isinstance(stack, Tensor) or stack.dim() != len(leading) + 3 or stack.shape[-3] != len(name):
        reject(name, described(stack), f"shape ({', '.join(leading)}, {len(name)}, heads, dim)")
    return stack.unbind(-3)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        return qkv.unbind(2)
    if (
        qkv.dim() != 4
        or num_heads_q is None
        or qkv.shape[2] <= num_heads_q
        or (qkv.shape[2] - num_heads_q) % 2
    ):
        expected = "shape (batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * key heads, dim)"
        reject("qkv", f"{described(qkv)} with num_heads_q={num_heads_q}", expected)
    return qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)


def add_packing(
    options: dict[str, Any],
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
) -> None:
    if not isinstance(cu_seqlens_q, Tensor) or cu_seqlens_q.dim() != 1:
        reject("cu_seqlens_q", described(cu_seqlens_q), "shape (sequences + 1,)")
    if not isinstance(cu_seqlens_k, Tensor) or cu_seqlens_k.dim() != 1:
        reject("cu_seqlens_k", described(cu_seqlens_k), "shape (sequences + 1,)")
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    # The maxima are optional here, and reading one from a tensor would wait for the device.
    options["max_seqlen_q"] = None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    options["max_seqlen_k"] = None if isinstance(max_seqlen_k, Tensor) else max_seqlen_k


def require_rank(name: str, tensor: object, rank: int, expected: str = "") -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != rank:
        reject(name, described(tensor), expected or f"rank {rank}")


def described(argument: object) -> str:
    return f"shape {tuple(argument.shape)}" if isinstance(argument, Tensor) else type(argument).__name__


def score_options(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    # To flash-attn, any negative number opens a side of the window, or turns the softcap off.
    if type(window) in (tuple, list) and window != (-1, -1):
        window = tuple([-1 if type(side) is int and side < 0 else side for side in window])
    return {
        "scale": scale,
        "causal": False if causal is None else causal,
        "window": window,
        "softcap": 0.0 if type(softcap) in (float, int) and softcap < 0 else softcap,
        "alibi_slopes": alibi_slopes,
        "layout": "bshd",
    }


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    deterministic: bool,
    probs: bool,
    options: dict[str, Any],
) -> Any:
    if probs and dropout_p:
        raise UnsupportedError("return_attn_probs with dropout: the probabilities are never stored")
    options["dropout_p"], options["return_lse"] = dropout_p, bool(probs)
    if deterministic:
        options["_deterministic"] = True
    results = attend_as_original(q, k, v, options)
    return (results[0], results[1], q.new_empty(0)) if probs else results
