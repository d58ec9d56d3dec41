"""Which keys each query sees, as attention()'s options, and a tensor that carries them through a model."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.utils._pytree import tree_map_only

from ..._contract.errors import UnsupportedError


class Structure(NamedTuple):
    """The fields between the first and the last mean what attention()'s options do."""

    sizes: tuple[int, int, int]  # Batch, queries, keys.
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    q_offset: int | Tensor | None = None  # Set wherever `causal`, `window` or `mask_mod` is.
    mask: Tensor | None = None
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None  # Boundaries among the tokens of all rows, laid end to end.
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    mask_mod: Callable[..., Tensor] | None = None  # Its arguments may also be tensors that broadcast.
    # No option of attention(): whether the keys begin with the queries' own, and none is padding.
    packable: bool | Tensor = False

    def but(self, **changes: Any) -> "Structure":
        """Do what _replace() does, which older Dynamo can't follow."""
        return Structure(**{name: getattr(self, name) for name in Structure._fields} | changes)

    def positions(self, device: torch.device) -> Tensor:
        """Return where the queries stand among the keys, in a shape that broadcasts to (B, 1, Sq, 1)."""
        offset = (
            self.q_offset[:, None, None, None] if isinstance(self.q_offset, Tensor) else self.q_offset or 0
        )
        return torch.arange(self.sizes[1], device=device)[:, None] + offset

    def visible(self, device: torch.device, listed: Tensor | None = None) -> Tensor:
        """Spell the structure out as a mask that broadcasts to (B, 1, Sq, Sk), or to the `listed` keys."""
        batch, q_len, kv_len = self.sizes
        keys = torch.arange(kv_len, device=device) if listed is None else listed

        def at_keys(x: Tensor) -> Tensor:
            return x if listed is None else x.expand(batch, 1, q_len, kv_len).gather(3, listed)

        seen = (
            torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
            if self.mask is None
            else at_keys(self.mask)
        )
        if self.q_offset is not None:
            positions = self.positions(device)
            left, right = self.window or (None, None)
            right = 0 if self.causal else right
            if left is not None:
                seen = seen & (keys >= positions - left)
            if right is not None:
                seen = seen & (keys <= positions + right)
            if self.mask_mod is not None:
                rows = torch.arange(batch, device=device).view(-1, 1, 1, 1)
                seen = seen & self.mask_mod(rows, rows.new_zeros(()), positions, keys)
        if self.kv_starts is not None:
            seen = seen & (keys >= self.kv_starts[:, None, None, None])
        if self.kv_lens is not None:
            seen = seen & (keys < self.kv_lens[:, None, None, None])
        if self.cu_seqlens_q is not None and self.cu_seqlens_k is not None:
            of_query = _sequence_numbers(self.cu_seqlens_q, batch * q_len).view(batch, 1, q_len, 1)
            of_key = _sequence_numbers(self.cu_seqlens_k, batch * kv_len).view(batch, 1, 1, kv_len)
            seen = seen & (of_query == at_keys(of_key))
        return seen

    def without_function(self, device: torch.device) -> "Structure":
        """Return the same with a dense mask for `mask_mod`, whose tensors are on this device."""
        return self if self.mask_mod is None else self.but(mask=self.visible(device), mask_mod=None)

    def additive(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return the mask that transformers builds for eager attention."""
        batch, q_len, kv_len = self.sizes
        seen = self.visible(device).expand(batch, 1, q_len, kv_len)
        return torch.where(seen, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)


def _sequence_numbers(boundaries: Tensor, tokens: int) -> Tensor:
    return torch.searchsorted(boundaries, torch.arange(tokens, device=boundaries.device), right=True)


# What the placeholder answers itself. torch.compile asks most of these of each input.
_ABOUT_THE_TENSOR = (
    *("size", "dim", "numel", "__len__", "stride", "storage_offset", "untyped_storage", "element_size"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_inference", "is_pinned"),
    *("_is_view", "_is_zerotensor", "get_device", "__get__", "__set__"),
)
_PROPERTIES_WITH_VALUES = tuple(
    getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real")
)


class LazyMask(Tensor):
    """Eager attention's additive mask, built only if something other than our attention function reads it.

    Models move, slice and edit their masks. A move keeps the structure. Any other use gets the exact
    values, and from then on so does attention, since they may have been edited. The storage is one NaN,
    so that code which got round all this could not go unnoticed.
    """

    structure: Structure
    built: Tensor | None

    @staticmethod
    def of(structure: Structure, dtype: torch.dtype, device: torch.device) -> "LazyMask":
        batch, q_len, kv_len = structure.sizes
        placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(batch, 1, q_len, kv_len)
        mask = Tensor._make_subclass(LazyMask, placeholder)
        mask.structure, mask.built = structure, None
        return mask

    def build(self) -> Tensor:
        if self.built is None:
            self.built = self.structure.additive(self.dtype, self.device)
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _ABOUT_THE_TENSOR and func not in _PROPERTIES_WITH_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, LazyMask) and mask.built is None:
            if func in (Tensor.contiguous, Tensor.detach):
                return mask
            if func is Tensor.to and not kwargs.get("copy"):
                target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if (target.dtype, target.device) == (mask.dtype, mask.device):
                    return mask
                if target.is_floating_point():
                    stays = target.device == mask.device
                    structure = mask.structure if stays else mask.structure.without_function(mask.device)
                    moved = tree_map_only(Tensor, lambda tensor: tensor.to(target.device), structure)
                    return LazyMask.of(moved, target.dtype, target.device)
        args, kwargs = tree_map_only(LazyMask, LazyMask.build, (args, kwargs))
        return func(*args, **kwargs)


def as_mask(structure: Structure, dtype: torch.dtype, device: torch.device, tracing: bool) -> Tensor:
    """Return a mask with eager attention's values, from which `structure_of` recovers the structure."""
    if not tracing:
        return LazyMask.of(structure, dtype, device)
    # Traced tensors can't be subclassed. The compiler drops these values if only the structure is used.
    mask: Any
    if torch.compiler.is_dynamo_compiling():
        mask = structure.additive(dtype, device)
        mask.first_version = None
    else:
        with torch.inference_mode(False):  # Inference tensors don't count their edits.
            mask = structure.additive(dtype, device)
        mask.first_version = mask._version
    mask.structure = structure
    return cast(Tensor, mask)


def structure_of(mask: Any) -> tuple[Structure | None, bool]:
    """Return the structure that this very tensor was made from, and whether its values still follow it."""
    if isinstance(mask, LazyMask):
        return mask.structure, mask.built is None
    structure = getattr(mask, "structure", None)
    if structure is None:
        return None, False
    if not hasattr(mask, "first_version"):  # Dynamo in torch 2.14 turns a LazyMask that it assigns to plain.
        raise UnsupportedError(
            "the attention mask was assigned to inside a compiled layer: edit a copy, or use masked_fill_()"
        )
    if torch.compiler.is_dynamo_compiling():
        comptime(_look_for_uses)
        return structure, _found_no_use()
    return structure, mask.first_version is not None and mask.first_version == mask._version


_finding = threading.local()


def _look_for_uses(context: Any) -> None:
    """Dynamo runs this as it traces. A mask is unedited if this graph made it, and has not yet used it."""
    node = context.get_local("mask").as_proxy().node
    used = any(user.target not in ("size", torch.ops.aten.sym_size.int) for user in node.users)
    # A checkpoint has a graph of its own, which gets the mask as an input at its first use.
    inputs = [each.meta.get("example_value") for each in context.graph().find_nodes(op="placeholder")]
    _finding.unused = not (
        used or node.op == "placeholder" or any(x is node.meta["example_value"] for x in inputs)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, misc, unused-ignore]
def _found_no_use() -> bool:
    return bool(_finding.unused)
