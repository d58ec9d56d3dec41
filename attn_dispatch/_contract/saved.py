"""The tensor that a forward pass saves for its backward pass, beside the output and the LSE.

Its shape is (planes, B, H, Sq). The first two planes hold each row's softmax statistics. In half precision,
further planes hold the bits that rounding took from the output (csrc/attention/saved.cuh, and
backends/sdpa/widened.py on the CPU).
"""

from collections.abc import Sequence

import torch

from .layout import Form

STATISTICS = 2  # Planes.


def saved_form(rows: Sequence[int], value_dim: int, dtype: torch.dtype) -> Form:
    """Return the shape and the strides, with which the planes of each head are contiguous."""
    planes = STATISTICS + ((value_dim + 31) // 32 * 8 if dtype.itemsize == 2 else 0)
    _, heads, queries = rows
    return (planes, *rows), (queries, heads * planes * queries, planes * queries, 1)
