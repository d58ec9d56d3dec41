"""torch's varlen_attn."""

from typing import Any

from torch import Tensor

from .._contract.validation import reject
from .._ops.attend import attend
from ._flash_attn import add_packing, require_rank, score_options

_PACKED = 3, "shape (tokens, heads, dim)"
_PAGED = 4, "shape (pages, page size, heads, dim)"


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """torch.nn.attention.varlen.varlen_attn, on packed (tokens, heads, dim) tensors.

    A window of (-1, 0) is causal, with each sequence's last query aligned to its last key. With
    `return_aux.lse`, also return the LSE (heads, tokens). `num_splits=1` asks for batch invariance.
    """
    require_rank("query", query, *_PACKED)
    require_rank("key", key, *(_PACKED if block_table is None else _PAGED))
    if not enable_gqa and key.shape[-2] != query.shape[1]:
        reject("key", f"{key.shape[-2]} heads", f"query's {query.shape[1]} heads, or enable_gqa=True")
    options = score_options(scale, False, window_size, 0.0, None)
    add_packing(options, cu_seq_q, cu_seq_k if block_table is None else cu_seq_q, max_q, max_k)  # type: ignore[arg-type]
    if block_table is not None:
        if seqused_k is None:
            reject("seqused_k", None, "a tensor, since block_table is given")
        options.update(block_table=block_table, cu_seqlens_k=None)
    options.update(kv_lens=seqused_k, return_lse=return_aux is not None and bool(return_aux.lse))
    if num_splits == 1:
        options["_batch_invariant"] = True
    return attend(query, key, value, options)
