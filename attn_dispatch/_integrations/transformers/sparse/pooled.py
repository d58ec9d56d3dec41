"""Qwen4: each of the indexer's keys pools a short run of tokens, and attention reads the chosen runs."""

from typing import Any

from torch import Tensor

from .kind import Attended, Kind, attend_and_weigh


class Pooled(Kind):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], weighed: bool) -> Attended:
        # Runs are contiguous only by rank. A few queries read less than reordering the cache would.
        if weighed or self._queries * self._runs.shape[2] * self._size < k.shape[1] or self._queries == 1:
            return super().attend(q, k, v, options, weighed)
        tokens = self._tokens
        options = options | {"kv_indices": self._runs[:, None], "index_block": self._size}
        options |= {"causal": True, "q_offset": tokens.offset}
        q, k, v = tokens.by_rank(q), tokens.keys_by_rank(k), tokens.keys_by_rank(v)
        out, _ = attend_and_weigh(q, k, v, options, weighed=False)
        return tokens.by_token(out, 0), None
