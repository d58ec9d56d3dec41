"""Stand-ins with which a model's own indexer hands us its queries, keys and weights instead of scores."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Scores:
    """The sum over the heads of `weights * relu(q·k)`, which notes its terms as the indexer writes it out.

    It begins as the keys. Reshaping means nothing to it, and a positive factor changes no ranking.
    """

    def __init__(self, k: Tensor, select: Callable[..., Tensor]) -> None:
        self._k, self._select = k, select
        self._terms: list[Tensor] = []  # The queries, and then any weights.

    def _note(self, *operands: Any, **unused: Any) -> "Scores":
        self._terms += [x for x in operands if x is not self and isinstance(x, Tensor)]
        return self

    transpose = float = unsqueeze = squeeze = relu = sum = __mul__ = __truediv__ = _note

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (args[0] if isinstance(args[0], Scores) else args[1])._note(*args)

    def select(self, mask: Tensor, budget: int, **options: Any) -> Tensor:
        # The indexer has cast both operands up from one dtype, so casting down loses nothing.
        q = self._terms[0].detach().to(self._k.dtype)
        weights = self._terms[1].reshape(q.shape[:3]) if len(self._terms) > 1 else q.new_ones(q.shape[:3])
        return self._select(q, self._k, weights, mask, budget, **options)


class ScoringCache:
    """Wraps a model's cache, or None. An indexer reads its keys back from it, and gets them as Scores."""

    def __init__(self, cache: Any, select: Callable[..., Tensor]) -> None:
        self._cache, self._select = cache, select

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (k, v) if self._cache is None else self._cache.update(k, v, *args, **kwargs)

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._cache is None else self._cache.get_compression_tail(*args, **kwargs)

    def update_compressed_states(self, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._cache is not None:
            k = self._cache.update_compressed_states(k, *args, **kwargs)
        return k if kwargs.get("name") == "compressor" else Scores(k, self._select)
