"""The entry point: check the call, have the ranks agree on it, and hand it to a strategy."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch import distributed as dist
from torch._compile import _disable_dynamo

from .._api import attention
from .._contract.errors import AttnDispatchError, ConfigError, InputError, UnsupportedError, unknown_word
from .._contract.index_values import check_index_values
from .._contract.layout import from_canonical
from .._contract.validation import reject, validate
from .._execution.adapt import canonical
from .._execution.gather import gather
from ._ring import Ring
from ._shards import OPTIONS, PACKING, Shards
from ._ulysses import ulysses_attention

_ERRORS = {error.__name__: error for error in (InputError, ConfigError, UnsupportedError)}


@_disable_dynamo  # Unlike torch.compiler.disable, it does not import the compiler along with us.
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    strategy: Literal["auto", "ulysses", "ring"] = "auto",
    sharding: Literal["contiguous", "zigzag"] = "contiguous",
    **options: Any,
) -> Tensor:
    """Return this rank's slice of attention() over the whole sequence. Every rank of the group must call it.

    Args:
        q, k, v: This rank's slices along the length axis, of the same shape on every rank.
        group: The ranks that share the sequence; all of them by default.
        strategy: "ulysses" trades length for heads with all-to-alls, and needs the group's size to divide
            the heads. "ring" passes K and V round the ranks. "auto" takes the first where it applies.
        sharding: With N ranks, rank r holds chunk r of N, or for "zigzag" chunks r and 2N - 1 - r of 2N.
        options: causal, scale, window, softcap, alibi_slopes, sinks, layout, backend, and the cu_seqlens
            and max_seqlen of packed sequences, as in attention(). Positions and boundaries are those in
            the whole sequence.

    Raises:
        InputError: On every rank, if any rank's arguments are malformed or the ranks disagree.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise InputError("context_parallel_attention() needs torch.distributed.init_process_group() first")
    if dist.get_rank(group) < 0:
        raise InputError("group: this rank is not one of its members")
    world: Any = dist.group.WORLD if group is None else group
    shards = Shards(world, dist.get_rank(group), dist.get_world_size(group), sharding == "zigzag")
    try:
        run, facts = _prepare(q, k, v, shards, strategy, sharding, options)
    except Exception as error:
        # The other ranks are about to wait for this one.
        _exchange(shards, (type(error).__name__, str(error)))
        raise
    _require_agreement(_exchange(shards, facts))
    return run()


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, shards: Shards, strategy: str, sharding: str, options: dict[str, Any]
) -> tuple[Callable[[], Tensor], dict[str, object]]:
    """Do all that can fail on one rank alone. Return the work, and what must be the same on every rank."""
    for what, word, valid in (
        ("strategy", strategy, ("auto", "ulysses", "ring")),
        ("sharding", sharding, ("contiguous", "zigzag")),
        *(("option", name, OPTIONS) for name in options),
    ):
        if word not in valid:
            raise InputError(f"context_parallel_attention(): {unknown_word(what, word, valid)}")
    tensors, scalars = gather(q, k, v, options)
    validate(tensors, scalars)
    plain = {name: value for name, value in scalars._asdict().items() if name in OPTIONS}
    q, k, v = tensors.q, tensors.k, tensors.v

    packed, layout = tensors.cu_seqlens_q is not None, scalars.layout
    viewed = canonical(tensors, scalars)
    heads = viewed.q.shape[1]
    if strategy == "auto":
        strategy = "ring" if heads % shards.size else "ulysses"
    if strategy == "ulysses" and heads % shards.size:
        reject(
            "q", f"{heads} heads", f"a multiple of the {shards.size} ranks for 'ulysses' ('ring' takes any)"
        )
    for name, length in (("q", viewed.q.shape[2]), ("k", viewed.k.shape[2])):
        if shards.zigzag and length % 2:
            reject(name, f"length {length}", "an even length, two chunks, with sharding='zigzag'")

    facts: dict[str, object] = {"strategy": strategy, "sharding": sharding, **plain}
    for name in ("q", "k", "v", "alibi_slopes", "sinks"):
        t = getattr(tensors, name)
        facts[name] = None if t is None else f"{tuple(t.shape)} {t.dtype} on {t.device.type}"
        facts[f"whether {name} needs a gradient"] = (
            t is not None and t.requires_grad and torch.is_grad_enabled()
        )
    if packed:
        whole = [x[:, :, :1].expand(-1, -1, x.shape[2] * shards.size, -1) for x in viewed[:2]]
        check_index_values(viewed._replace(q=whole[0], k=whole[1]), scalars)
        facts |= {name: getattr(tensors, name).tolist() for name in PACKING[:2]}
    if shards.size == 1 or q.numel() == 0 or k.numel() == 0:
        return functools.partial(attention, q, k, v, **options), facts

    scalars = scalars._replace(layout="bhsd")
    if strategy == "ring":
        run = functools.partial(Ring(viewed, scalars, shards), viewed)
    else:
        run = functools.partial(ulysses_attention, viewed, scalars, shards)
    return lambda: from_canonical(run(), packed, layout), facts


def _exchange(shards: Shards, report: object) -> list[Any]:
    reports: list[Any] = [None] * shards.size
    dist.all_gather_object(reports, report, shards.group)
    return reports


def _require_agreement(reports: list[Any]) -> None:
    for rank, report in enumerate(reports):
        if isinstance(report, tuple):
            raise _ERRORS.get(report[0], AttnDispatchError)(f"on rank {rank}: {report[1]}")
    for rank, report in enumerate(reports):
        for name, first in reports[0].items():
            if report[name] != first:
                raise InputError(
                    f"the ranks disagree on {name}: {first} on rank 0, {report[name]} on rank {rank}"
                )
