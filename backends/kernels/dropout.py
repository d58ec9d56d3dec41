"""The mask that csrc/attention/dropout.cuh draws, in PyTorch. int64 products wrap as its u64 ones do."""

import torch
from torch import Tensor

_LOW_32 = 2**32 - 1
_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 7
_SCRAMBLE = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_FAR = 8  # One draw serves the queries and keys that differ only in this bit.


def _scramble(x: Tensor) -> Tensor:
    for shift, multiplier in _SCRAMBLE:
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return x


def kept(seed: Tensor, dropout_p: float, rows: slice, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
    head_ids = torch.arange(rows.start * heads, rows.stop * heads, device=seed.device).view(-1, heads, 1, 1)
    mixed, queries = _scramble(_scramble(seed) + head_ids), queries[:, None]
    first, second = ((queries & ~_FAR) ^ (mixed >> 32)) & _LOW_32, keys & ~_FAR
    for turn in range(_ROUNDS):
        product = first * _MULTIPLIER
        first, second = ((product >> 32) ^ (mixed + turn * _KEY_STEP) ^ second) & _LOW_32, product & _LOW_32
    word = torch.where(queries & _FAR != 0, second, first)
    return torch.where(keys & _FAR != 0, word >> 16, word & 0xFFFF) >= round(dropout_p * 2**16)
