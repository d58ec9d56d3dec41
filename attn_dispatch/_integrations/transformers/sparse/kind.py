"""What all kinds of sparse layer share. An instance is `self` to the layer's own forward() for one call.

What an instance lacks, it takes from the layer. Where the model would turn lists into a mask, it is handed
lists for no queries, and the real ones stay here until its call of the attention function reaches attend().
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...._contract.errors import UnsupportedError
from ...._ops.attend import attend
from ...._ops.weights import attention_weights
from .scores import ScoringCache
from .tokens import Tokens

Attended = tuple[Tensor, Tensor | None]

# Each function that known.py has recognised, and its Python module.
KNOWN: dict[Callable[..., Any], Any] = {}


class Kind:
    """The steps that all kinds share. Tensors have the axes (B, S, H, D), and lists (B, Sq, n)."""

    def __init__(self, layer: Any, arguments: dict[str, Any]) -> None:
        self._layer, self._arguments = layer, arguments
        self._queries: int = arguments["hidden_states"].shape[1]
        self._mask = arguments.get("attention_mask")
        self._lists: Any = (
            arguments.get("prev_topk_indices") if getattr(layer, "indexer", None) is None else None
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def is_sparse(self) -> bool:
        return self._layer.indexer is not None or self._lists is not None

    def obstacle(self) -> str | None:
        """Return why this call must be left to the model, if it must."""
        if not isinstance(self._mask, Tensor) or self._mask.dim() > 2:
            return "its attention mask is not a count of tokens"
        packed = self._arguments.get("cu_seq_lens_q") is not None
        if self._mask.dim() == 1 and not (packed and self._arguments["hidden_states"].shape[0] == 1):
            return "its packed sequences are not one row with cu_seq_lens_q"
        return self._altered(self._layer.indexer)

    def _altered(self, indexer: nn.Module | None) -> str | None:
        if indexer is None or (type(indexer).forward in KNOWN and is_unaltered(indexer)):
            return None
        return f"its {type(indexer).__name__} has hooks or another forward()"

    def _refuse_packing(self) -> None:
        bounds = self._arguments.get("cu_seq_lens_q")
        if bounds is not None and bounds.shape[0] > self._arguments["hidden_states"].shape[0] + 1:
            raise UnsupportedError(
                f"{type(self._layer).__name__} chooses keys across the boundaries in cu_seq_lens_q, so "
                "packed sequences would see each other; give each a row of a padded batch"
            )

    def _replaced_arguments(self) -> dict[str, Any]:
        replaced: dict[str, Any] = {"cache": ScoringCache(self._arguments.get("cache"), self._select)}
        return replaced if self._lists is None else replaced | {"prev_topk_indices": self._lists[:, :0]}

    def run(self, forward: Callable[..., Any]) -> Any:
        return forward(self, **self._arguments | self._replaced_arguments(), sparse=self)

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
        """Choose `budget` tokens, by keys that each pool `group_size` of them."""
        self._tokens = Tokens(mask, self._queries, self._arguments.get("cu_seq_lens_q"))
        self._runs = self._tokens.select(q, k, weights, budget // group_size, group_size)
        self._size = group_size
        if include_tail and group_size > 1:
            self._runs = self._tokens.with_unfinished_run(self._runs, group_size)
        return self._runs[:, :0]

    def _listed_keys(self) -> Tensor:
        if self._lists is None:
            self._lists = self._tokens.listed_keys(self._runs, self._size)
        lists: Tensor = self._lists
        return lists

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], weighed: bool) -> Attended:
        """Return the output and, if `weighed`, the attention weights."""
        return attend_and_weigh(q, k, v, options | {"kv_indices": self._listed_keys()[:, None]}, weighed)


def attend_and_weigh(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], weighed: bool) -> Attended:
    options = options | {"layout": "bshd"}
    before_dropout: dict[str, Any] = options | {"dropout_p": 0.0}
    return attend(q, k, v, options), attention_weights(q, k, **before_dropout) if weighed else None


def is_unaltered(module: nn.Module) -> bool:
    """Tell whether a call runs only the class's forward(). accelerate's wrapper merely moves tensors."""
    wrapped = "forward" in module.__dict__ and not hasattr(module, "_hf_hook")
    return not (wrapped or module._forward_hooks or module._forward_pre_hooks)
