"""MiniMax-M3: each key head attends to the blocks of the cache that hold its best-scoring keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing  # type: ignore[import-not-found, unused-ignore]

from ...._ops.select import select_keys
from ..masks import key_padding
from .kind import KNOWN, Attended, Kind, attend_and_weigh

# Its square is beyond any score of normalised queries and keys, and float16 can hold it.
_LARGE = 2.0**15


class Blocks(Kind):
    def obstacle(self) -> str | None:
        """The model's own path hands no padding to the attention function, so this serves every call."""
        self._refuse_packing()
        return None

    def _replaced_arguments(self) -> dict[str, Any]:
        return {}

    def indexer(self, x: Tensor, angles: Any, mask: Tensor, cache: Any, **kwargs: Any) -> tuple[None, None]:
        own = self._layer.indexer
        places = torch.arange(mask.shape[1], device=mask.device) + mask[:, :1]
        bounds = _padding_of(mask, own)
        bounds.update(causal=True, q_offset=places[:, -self._queries - 1])
        self._visible, real = dict(bounds), bounds.pop("mask", None)
        # To the model, a block that is all padding is never a local one.
        if self._altered(own) or (real is not None and own.local_blocks > 1):
            self._lists = own(x, angles, mask, cache, **kwargs)[0]
            return None, None
        with torch.no_grad():
            q = own.q_norm(own.q_proj(x).unflatten(2, (-1, own.head_dim)))
            k = own.k_norm(own.k_proj(x)[:, :, None])
            rotate = KNOWN[type(own).forward].apply_rotary_pos_emb
            q, k = rotate(q, k, *[angle[..., : own.head_dim] for angle in angles], unsqueeze_dim=2)
            if cache is not None:
                k = cache.update_compressed_states(k.squeeze(2), own.layer_idx, places, self._queries)
                k = k.unsqueeze(2)
            if real is not None:  # select_keys() takes no mask, so more columns give padding the least score.
                hidden = pad(k.new_zeros(own.head_dim), (0, 16), value=-_LARGE)
                k = torch.where(real[:, 0, 0, :, None, None], pad(k, (0, 16)), hidden)
                q = pad(q, (0, 16), value=_LARGE)
        count, local = own.topk_blocks, min(own.local_blocks, own.topk_blocks)
        self._lists = select_keys(
            q, k, count, index_block=own.block_size, local=local, layout="bshd", **bounds
        )
        return None, None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], weighed: bool) -> Attended:
        options = options | self._visible | {"kv_indices": self._lists}
        return attend_and_weigh(q, k, v, options | {"index_block": self._layer.indexer.block_size}, weighed)


def _padding_of(counts: Any, reader: object) -> dict[str, Any]:
    """Return the options that hide padding. Reading it waits for the GPU, so the layers share one reading."""
    if getattr(counts, "unpadded", False):
        return {}
    if is_tracing(counts):
        return key_padding(_real_keys(counts), tracing=True, bounded=False)
    # A layer that comes again has begun another pass, before which the counts may have been edited.
    if not hasattr(counts, "readers") or id(reader) in counts.readers:
        counts.readers, counts.options = set(), key_padding(_real_keys(counts), tracing=False, bounded=True)
    counts.readers.add(id(reader))
    return dict(counts.options)


def _real_keys(counts: Tensor) -> Tensor:
    """A static cache's free places come first in the counts, and last in the cache."""
    size = counts.shape[1] - 1
    steps = torch.arange(size, device=counts.device) - counts[:, :1]
    return (steps < size) & (counts.diff() > 0).gather(1, steps.clamp(max=size - 1))
