"""einops' rearrange. flash-attn depends on einops, and programs import this from flash_attn.bert_padding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._contract.validation import reject


def _groups(side: str, unnamed: list[str]) -> list[list[str]]:
    """Return the names of the factors of each axis. An axis of size 1 has none."""
    groups: list[list[str]] = []
    for count, part in enumerate(side.replace(")", "(").split("(")):
        names = [name for word in part.split() for name in (unnamed if word == "..." else [word])]
        for group in [names] if count % 2 else [[name] for name in names]:
            groups.append([name for name in group if name != "1"])
    return groups


def rearrange(tensor: Tensor | Sequence[Tensor], pattern: str, **axes_lengths: int) -> Tensor:
    """Split, reorder and merge axes, as in "b s (h d) -> (b h) s d"."""
    x = tensor if isinstance(tensor, Tensor) else torch.stack(list(tensor))
    left, _, right = pattern.partition("->")
    unnamed = [f"...{axis}" for axis in range(x.dim() - len(_groups(left, [])))] if "..." in left else ["..."]
    before, after = _groups(left, unnamed), _groups(right, unnamed)
    old, new = ([name for group in groups for name in group] for groups in (before, after))
    if len(before) != x.dim() or sorted(old) != sorted(new) or len(set(old)) != len(old):
        reject("pattern", repr(pattern), f"{x.dim()} axes before '->', and each name once on each side")
    sizes = dict(axes_lengths)
    for group, size in zip(before, x.shape, strict=True):
        unknown = [name for name in group if name not in sizes]
        known = math.prod([sizes[name] for name in group if name in sizes])
        if len(unknown) > 1 or (size % known if unknown else size != known):
            reject("pattern", f"{pattern!r} with {axes_lengths}", f"lengths that fit shape {tuple(x.shape)}")
        if unknown:
            sizes[unknown[0]] = size // known
    x = x.reshape([sizes[name] for name in old]).permute([old.index(name) for name in new])
    return x.reshape([math.prod([sizes[name] for name in group]) for group in after])
