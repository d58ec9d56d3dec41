"""The mask function. It runs once per forward pass, and finds the structure in what transformers asks for."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as hf  # type: ignore[import-not-found, unused-ignore]
from transformers.utils.import_utils import is_tracing  # type: ignore[import-not-found, unused-ignore]

from ..._contract.device import describe_device
from ..._contract.symbolic import runs_while_tracing
from ..._selection.settings import get_config
from .structure import Structure, as_mask

# Where bounds beat a mask of keys. torch's fused CPU kernel takes only the mask.
BOUNDED_DEVICES = ("cuda",)

# A smaller dense mask costs less than compiling kernels for a function, and tracing it in each layer.
LEAST_SCORES_OF_FUNCTION = 2**24

_Pattern = dict[str, Any]  # Any of "causal", "window" and "sequence_ids", or else "mask_mod".

# transformers composes a mask from closures, and all the closures that one factory makes share their code.
_AND = hf.and_masks().__code__
_LOOKS_BACK = hf.sliding_window_overlay(1).__code__
_LOOKS_AROUND = hf.sliding_window_bidirectional_overlay(1).__code__
_PACKED = hf.packed_sequence_mask_function(torch.empty(0)).__code__
_REMAP_FACTORY = getattr(hf, "remap_positions_for_packed_sequence", None)  # Not in early 5.x.
_REMAPPED = _REMAP_FACTORY and _REMAP_FACTORY(None, None).__code__


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = hf.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor | None:
    """Return what eager attention's mask function would, with its structure attached."""
    sizes, device = (batch_size, q_length, kv_length), torch.device(device)
    dtype = dtype if dtype.is_floating_point else torch.float32
    tracing = is_tracing(attention_mask)
    # A static cache's decoding step gets one row of mask, whose form stays put for the compiled model.
    fixed_form = q_length == 1 and not (allow_is_causal_skip or allow_is_bidirectional_skip)
    if fixed_form:
        pattern = None
    elif torch.compiler.is_dynamo_compiling() and getattr(mask_function, "__code__", None) is _AND:
        pattern = _window_from_flags(allow_is_causal_skip, allow_is_bidirectional_skip, kwargs)
    else:
        pattern = _recognize(mask_function)
    if tracing and pattern and "sequence_ids" in pattern:
        pattern = None
    # transformers asks for vmap when a model adds a function of its own, which may do anything.
    if (
        pattern is None
        and kwargs.get("use_vmap") is False
        and not fixed_form
        and suits_function(sizes, tracing, device)
    ):
        pattern = {"mask_mod": lambda b, h, p, j: mask_function(b, h, p + kv_offset, j + kv_offset)}
    if pattern is None:
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False, device=device)
        arguments: Any = (*sizes, q_offset, kv_offset, mask_function, attention_mask)
        structure = Structure(sizes, mask=hf.sdpa_mask(*arguments, **kwargs))
    else:
        fields = _padding(attention_mask, kv_length, kv_offset, tracing)
        if not pattern and not fields and allow_is_bidirectional_skip:
            return None
        if "sequence_ids" in pattern:
            fields |= boundaries(pattern.pop("sequence_ids"))
        if pattern:
            # A static cache advances its offset in place, so this must be a copy.
            offset = q_offset - kv_offset
            if isinstance(offset, Tensor):
                offset = offset.reshape(-1).expand(batch_size) if tracing else int(offset)
            fields["q_offset"] = offset
        structure = Structure(sizes, **pattern, **fields)
    if batch_size == 1 and q_length > 1:
        packable = q_offset == 0
        if attention_mask is not None:
            packable = attention_mask.all() & packable
        structure = structure.but(
            packable=packable if tracing and isinstance(packable, Tensor) else bool(packable)
        )
    return as_mask(structure, dtype, device, tracing)


def suits_function(sizes: tuple[int, int, int], tracing: bool, device: torch.device) -> bool:
    """Tell whether a mask_mod serves better than a dense mask. Of all traces, ONNX's could not hold one."""
    if torch.compiler.is_dynamo_compiling():
        return fuses_functions(device)
    return not tracing and math.prod(sizes) >= LEAST_SCORES_OF_FUNCTION and fuses_functions(device)


@runs_while_tracing
def fuses_functions(device: torch.device) -> bool:
    """Other backends take only the dense mask, so this holds where the settings leave the call to ours."""
    config = get_config()
    if config.backend != "auto" or config.disable or config.no_flash_attn or config.priority:
        return False
    found = describe_device(device, config.arch)
    return found.type == "cuda" and found.arch >= 80


def _recognize(function: Callable[..., Any]) -> _Pattern | None:
    """Return what a mask function stands for, or None if any part of it is not one that we know."""
    if function is hf.causal_mask_function:
        return {"causal": True}
    if function is hf.bidirectional_mask_function:
        return {}
    code = getattr(function, "__code__", None)
    if code is None or code not in (_AND, _LOOKS_BACK, _LOOKS_AROUND, _PACKED, _REMAPPED):
        return None
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    if code is _LOOKS_BACK:
        return {"window": (captured[0] - 1, None)} if captured[0] > 0 else None
    if code is _LOOKS_AROUND:
        return {"window": (captured[0], captured[0])} if captured[0] >= 0 else None
    if code is _PACKED:
        return {"sequence_ids": captured[0]}
    if code is _REMAPPED:
        # Positions rise by one inside a packed sequence, so causality and windows are as by index.
        return _recognize(captured[0])
    pattern: _Pattern = {}
    for factor in captured[0]:
        part = _recognize(factor)
        if part is None or any(name in pattern for name in part):
            return None
        pattern.update(part)
    return pattern


def _window_from_flags(causal: bool, bidirectional: bool, arguments: dict[str, Any]) -> _Pattern | None:
    """Dynamo can't look inside a closure, but transformers allows a skip only for a mask with no overlay."""
    size = arguments.get("local_size")
    if not size or size == getattr(arguments.get("config"), "attention_chunk_size", None):
        return None
    if causal:
        return {"causal": True, "window": (size - 1, None)}
    return {"window": (size, size)} if bidirectional else None


def _padding(attention_mask: Tensor | None, kv_length: int, kv_offset: int, tracing: bool) -> dict[str, Any]:
    if attention_mask is None:
        return {}
    padded: Any = hf.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    keys = padded[:, kv_offset : kv_offset + kv_length].bool()
    return key_padding(keys, tracing, keys.device.type in BOUNDED_DEVICES)


def key_padding(keys: Tensor, tracing: bool, bounded: bool) -> dict[str, Any]:
    """Return the cheapest options that hide the padded keys. Outside a trace, this waits for the device."""
    kv_length = keys.shape[1]
    if not tracing and keys.all():
        return {}
    if not tracing and bounded:
        begun = keys.cumsum(1) > 0
        starts = (~begun).sum(1, dtype=torch.int32)
        ends = starts + keys.sum(1, dtype=torch.int32)
        one_run = (begun & (torch.arange(kv_length, device=keys.device) < ends[:, None])) == keys
        whole, on_left, on_right = torch.stack(
            [one_run.all(), starts.any(), (ends < kv_length).any()]
        ).tolist()
        if whole:
            return {"kv_starts": starts if on_left else None, "kv_lens": ends if on_right else None}
    return {"mask": keys[:, None, None]}


def boundaries(sequence_ids: Tensor) -> dict[str, Any]:
    """Return the options for packed sequences, given each token's sequence number within its row."""
    begins = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1).flatten() != 0
    bounds = torch.cat([begins, begins.new_ones(1)]).nonzero()[:, 0].int()
    longest = int(bounds.diff().max())
    return {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
