"""Boundaries of packed sequences, made safe for kernels that trust them. Nothing here waits for the GPU."""

import torch
from torch import Tensor


def safe_boundaries(cu_seqlens: Tensor, tokens: int, longest: int) -> Tensor:
    """Return int64 boundaries that rise, stay within `tokens` and step by at most `longest`.

    Valid boundaries come back unchanged.
    """
    steps = cu_seqlens.clamp(0, min(tokens, torch.iinfo(cu_seqlens.dtype).max)).long()
    steps[1:] = steps.diff().clamp_(0, longest)
    return steps.cumsum_(0).clamp_(max=tokens)
