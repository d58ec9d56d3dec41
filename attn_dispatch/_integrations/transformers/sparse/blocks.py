"""MiniMax-M3: each key head attends to the blocks of the cache that hold its best-scoring keys."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing  # type: ignore[import-not-found, unused-ignore]

from ...._ops.select import select_keys
from ..masks import key_padding
from .kind import KNOWN, Attended, Kind, attend_and_weigh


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
        self._visible = {"causal": True, "q_offset": places[:, -self._queries - 1]} | _padding_of(mask)
        if "mask" in self._visible or self._altered(own):
            self._lists = own(x, angles, mask, cache, **kwargs)[0]
            return None, None
        with torch.no_grad():
            q = own.q_norm(own.q_proj(x).unflatten(2, (-1, own.head_dim)))
            k = own.k_norm(own.k_proj(x)[:, :, None])
            rotate = KNOWN[type(own).forward].apply_rotary_pos_emb
            q, k = rotate(q, k, *[angle[..., : own.head_dim] for angle in angles], unsqueeze_dim=2)
            if cache is not None:
                k = cache.update_compressed_states(k[:, :, 0], own.layer_idx, places, self._queries)[
                    :, :, None
                ]
        count, local = own.topk_blocks, min(own.local_blocks, own.topk_blocks)
        self._lists = select_keys(
            q, k, count, index_block=own.block_size, local=local, layout="bshd", **self._visible
        )
        return None, None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], weighed: bool) -> Attended:
        options = options | self._visible | {"kv_indices": self._lists}
        return attend_and_weigh(q, k, v, options | {"index_block": self._layer.indexer.block_size}, weighed)


def _padding_of(counts: Any) -> dict[str, Any]:
    """Return the options that hide padding. Reading it waits for the GPU, so the layers share one reading."""
    if getattr(counts, "unpadded", False):
        return {}
    tracing = is_tracing(counts)
    reading = None if tracing else getattr(counts, "reading", None)
    version = None if tracing or counts.is_inference() else counts._version
    if reading is None or reading[0] != version:
        # A static cache's free places come first in the counts, and last in the cache.
        size = counts.shape[1] - 1
        real = (counts.diff() > 0).gather(
            1, (torch.arange(size, device=counts.device) - counts[:, :1]) % size
        )
        written = torch.arange(size, device=counts.device) < size + counts[:, :1]
        reading = version, key_padding(real & written, tracing, bounded=True)
        if not tracing:
            counts.reading = reading
    return dict(reading[1])
