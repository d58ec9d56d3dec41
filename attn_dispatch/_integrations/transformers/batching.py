"""Continuous batching, as in `generate_batch`: packed requests, on transformers' own paged cache."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation import continuous_batching  # type: ignore[import-not-found, unused-ignore]

from ..._contract.errors import UnsupportedError
from ..._ops.append import append_kv
from ..._ops.attend import attend

_manager: Any = continuous_batching.ContinuousBatchingManager
_setup: Any = getattr(continuous_batching, "initialization", None)
# Earlier releases leave the cache to the attention function, and refuse our name themselves.
CAN_BATCH = hasattr(_manager, "switch_to_cb_friendly_attn") and hasattr(
    _setup, "ensure_block_table_is_available"
)


def admit(name: str) -> None:
    """transformers lists the implementations that may batch and read pages, and has no hook for others."""
    if not CAN_BATCH:
        return
    switch, ensure = _manager.switch_to_cb_friendly_attn, _setup.ensure_block_table_is_available

    @functools.wraps(switch)
    def switch_unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != name:
            switch(self, model, *args, **kwargs)

    @functools.wraps(ensure)
    def keep_block_table(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != name or not all(
            _setup.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table
            for kind in _setup.group_layers_by_attn_type(config)
        ):
            ensure(config, *args, **kwargs)

    _manager.switch_to_cb_friendly_attn = switch_unless_ours
    _setup.ensure_block_table_is_available = keep_block_table


def attend_to_requests(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], batch: dict[str, Any]
) -> Tensor:
    """Take (1, H, tokens, D) tensors and transformers' description of the batch. Return (1, tokens, H, D)."""
    bounds = batch["cu_seq_lens_k"]
    # The cache's update() narrows these to the layer's own, if the model lets it.
    if not isinstance(bounds, Tensor) or batch.get("cache") is not None:
        raise UnsupportedError(
            f"{type(module).__name__} does not hand its keyword arguments to the paged cache, which "
            "continuous batching with attn_implementation='attn_dispatch' needs; use generate()"
        )
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    if batch.get("block_table") is not None:
        step: Tensor = _decode(q, k, v, options, bounds, batch)
        return step
    # The cache has gathered each request's keys, with the new ones last.
    window = batch["sliding_window"] or _configured_window(module)
    options |= {"causal": True, "window": (window - 1, None) if window else None}
    options |= {"cu_seqlens_q": batch["cu_seq_lens_q"], "max_seqlen_q": batch["max_length_q"]}
    options |= {"cu_seqlens_k": bounds, "max_seqlen_k": batch["max_length_k"]}
    out: Tensor = attend(q, k, v, options)
    return out.contiguous()[None]


# The caches are views of one pool, which a graph would copy in order to write them.
@torch.compiler.disable  # type: ignore[untyped-decorator, misc, unused-ignore]
def _decode(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], bounds: Tensor, batch: dict[str, Any]
) -> Tensor:
    """Each request has one new token, and its pages are read where they lie."""
    pages = batch["k_cache"], batch["v_cache"]
    cache: dict[str, Any] = {"block_table": batch["block_table"], "kv_lens": bounds.diff(), "layout": "bshd"}
    append_kv(*pages, k[:, None], v[:, None], **cache)
    out: Tensor = attend(q[:, None], *pages, options | cache)
    return out.transpose(0, 1).contiguous()


def _configured_window(module: Any) -> int | None:
    """Return the window that the cache keeps for this layer. Some models leave it to a mask."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None
