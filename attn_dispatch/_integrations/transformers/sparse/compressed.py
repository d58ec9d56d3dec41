"""DeepSeek-V4: a window of tokens and some summaries of older ones, in one tensor of keys and values."""

from typing import Any

import torch
from torch import Tensor

from ..structure import structure_of
from .kind import Attended, Kind, attend_and_weigh
from .tokens import Tokens


class Compressed(Kind):
    def __init__(self, layer: Any, arguments: dict[str, Any]) -> None:
        super().__init__(layer, arguments)
        masks: Any = self._mask
        structure, intact = structure_of(masks["sliding_attention"])
        self._window: Any = structure if intact else None

    @property
    def compressor(self) -> Any:
        return None if self._layer.compressor is None else self._compress

    def is_sparse(self) -> bool:
        return self._layer.compressor is not None or self._arguments.get("cu_seq_lens_q") is None

    def obstacle(self) -> str | None:
        self._refuse_packing()
        s, compressor = self._window, self._layer.compressor
        if s is None or s.mask_mod is not None or not (self._queries == 1 or (s.causal and s.window)):
            return "its attention mask is not a sliding window"
        indexer = getattr(compressor, "indexer", None)
        scorer = getattr(indexer, "scorer", None)
        return self._altered(compressor) or self._altered(indexer) or self._altered(scorer)

    def _replaced_arguments(self) -> dict[str, Any]:
        x, masks = self._arguments["hidden_states"], self._arguments["attention_mask"]
        masks = {
            "sliding_attention": x.new_empty(x.shape[0], 1, 0, 0),
            "compression": masks.get("compression"),
        }
        return super()._replaced_arguments() | {"attention_mask": masks}

    def _select(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        mask: Tensor,
        budget: int,
        group_size: int = 1,
        include_tail: bool = True,
    ) -> Tensor:
        """Choose `budget` summaries, which attention reads as they are."""
        tokens = Tokens(mask, self._queries)
        lists = self._lists = tokens.by_token(tokens.select(q, k, weights, budget, group_size), -1)
        return lists[:, :0]

    def _compress(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        summaries, visible = self._layer.compressor(*args, **kwargs)
        # With no indexer the summaries are few, and a query reads all that it sees.
        if self._layer.compressor.indexer is None:
            rows = torch.arange(visible.shape[2], dtype=torch.int32, device=visible.device)
            self._lists = torch.where(visible, rows, -1)
        return summaries, visible[:, :0]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], weighed: bool) -> Attended:
        lists = _window_as_lists(self._window, q.device)
        if self.compressor is not None:
            summaries = torch.where(self._lists < 0, self._lists, self._lists + self._window.sizes[2])
            lists = torch.cat([lists, summaries], 2)
        return attend_and_weigh(q, k, k, options | {"kv_indices": lists[:, None]}, weighed)


def _window_as_lists(s: Any, device: torch.device) -> Tensor:
    batch, queries, keys = s.sizes
    if queries == 1:
        listed = torch.arange(keys, device=device).view(1, 1, 1, keys)
    else:
        listed = s.positions(device) - torch.arange(min(s.window[0] + 1, keys), device=device).flip(0)
    listed = listed.expand(batch, 1, queries, -1)
    seen = (listed >= 0) & (listed < keys) & s.visible(device, listed.clamp(0, keys - 1))
    return torch.where(seen, listed, -1)[:, 0].int()
