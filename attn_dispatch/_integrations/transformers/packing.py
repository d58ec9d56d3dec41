"""Sequences that only their restarting `position_ids` keep apart, as under "flash_attention_2".

transformers puts that packing in the mask only if it has neither an attention mask nor a cache. Its
FlashAttention path also finds it in each layer: in a batch of 1, a sequence begins at each lowest position.
"""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing  # type: ignore[import-not-found, unused-ignore]

from .masks import boundaries, suits_function
from .structure import Structure


class _Reading:
    """The boundaries in a forward pass's positions. Finding them waits for the GPU, so layers share them."""

    def __init__(self, positions: Tensor) -> None:
        self._positions, self._version = weakref.ref(positions), _version(positions)
        self.layers: set[int] = set()
        found = boundaries(_sequence_ids(positions))
        self.fields: dict[str, Any] = found if len(found["cu_seqlens_q"]) > 2 else {}

    def serves(self, layer: nn.Module, positions: Tensor) -> bool:
        # A layer that comes again has begun another pass, before which the positions may have been edited.
        unchanged = self._positions() is positions and self._version == _version(positions)
        return unchanged and id(layer) not in self.layers


_latest: _Reading | None = None


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _sequence_ids(positions: Tensor) -> Tensor:
    return (positions == positions.min()).cumsum(1)


def packed_by_positions(
    s: Structure, origin: Structure, positions: object, layer: nn.Module, query: Tensor
) -> Structure:
    """Keep the sequences of a batch of 1 apart, where the mask as it was made, `origin`, allows it."""
    global _latest
    (_, q_len, kv_len), packable = s.sizes, origin.packable
    if packable is False or origin.cu_seqlens_q is not None:
        return s
    # Unequal lengths are cross-attention, or else the prefill of a static cache.
    if q_len != kv_len and not (origin.causal and q_len < kv_len):
        return s
    # Positions of other shapes are coordinates in images and videos, where equal values mean nothing.
    if not isinstance(positions, Tensor) or positions.shape != (1, q_len):
        return s
    if is_tracing(positions) or positions.is_meta:
        ids = pad(_sequence_ids(positions.to(query.device))[0] * packable, (0, kv_len - q_len))
        own = s.mask_mod

        def in_sequence(b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
            return ids[p] == ids[j] if own is None else (ids[p] == ids[j]) & own(b, h, p, j)

        s = s.but(mask_mod=in_sequence, q_offset=0 if s.q_offset is None else s.q_offset)
        fused = suits_function(s.sizes, True, query.device) and type(query).__name__ != "DTensor"
        return s if fused else s.without_function(query.device)
    if not packable:
        return s
    reading = _latest
    if reading is None or not reading.serves(layer, positions):
        reading = _latest = _Reading(positions)
    reading.layers.add(id(layer))
    if not reading.fields:
        return s
    bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), reading.fields["cu_seqlens_q"].to(query.device))
    return s.without_function(query.device).but(**reading.fields | bounds)
