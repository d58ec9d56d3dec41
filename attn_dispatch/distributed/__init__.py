"""Attention over a sequence that is sharded across the ranks of a torch.distributed group."""

from ._context_parallel import context_parallel_attention

__all__ = ["context_parallel_attention"]
