"""The forward pass's three reductions: as torch does them, or exactly, for batch-invariant results.

torch and its BLAS libraries choose the order of a sum by the shapes, the strides and the threads, and
rounding follows the order. So ExactSums leaves them nothing to round. It cuts each factor into pieces that
are whole numbers, small enough that every partial sum of their products fits in float64's 53 bits. The
pieces' units are powers of two, found from one query's or one key's own numbers alone. A hidden key adds
an exact zero. Neither the batch, the chunk nor the place of a key can then change a result.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# The bits in a piece of K and of V. A piece of Q or of P gets what is left of float64's significand.
_KEY_BITS, _VALUE_BITS, _FLOAT64_BITS = 24, 20, 53
# The number of pieces, by the bytes in the call's dtype. Each holds what those before it rounded away.
_PIECES = {2: 1, 4: 2, 8: 3}
# A row's magnitudes are rounded up to this share of the largest, so that up to 2**32 of them add exactly.
_SIZE_STEP = 2.0**-20
_EXPONENT_FIELD = 0x7FF << 52
_TINY = torch.finfo(torch.float64).tiny


class Sums:
    def dots(self, q: Tensor, k: Tensor) -> Tensor:
        return q @ k.mT

    def total(self, weights: Tensor) -> Tensor:
        return weights.sum(-1, keepdim=True)

    def weighted(self, weights: Tensor, v: Tensor) -> Tensor:
        return weights @ v


class ExactSums(Sums):
    def __init__(self, dtype: torch.dtype) -> None:
        self._count = _PIECES[dtype.itemsize]

    def dots(self, q: Tensor, k: Tensor) -> Tensor:
        units, pieces = self._by_key(k, _KEY_BITS)
        return self._product(q.double(), [piece.mT for piece in pieces], _KEY_BITS).mul_(units.mT).to(q.dtype)

    def total(self, weights: Tensor) -> Tensor:
        ones = weights.new_ones((weights.shape[-1], 1), dtype=torch.float64)
        return self._product(weights.double(), [ones], 0).to(weights.dtype)

    def weighted(self, weights: Tensor, v: Tensor) -> Tensor:
        units, pieces = self._by_key(v, _VALUE_BITS)
        # A value that is not finite has an infinite unit, which must not reach those who don't see it.
        scaled = (weights * units.mT).masked_fill_(weights == 0, 0)
        # The sign of a sum of zeros depends on the hidden keys too.
        return self._product(scaled, pieces, _VALUE_BITS).add_(0.0).to(weights.dtype)

    def _by_key(self, x: Tensor, bits: int) -> tuple[Tensor, list[Tensor]]:
        """Return each key's unit, and pieces up to 2**bits, each 2**bits times finer than the last."""
        units = _power_of_two(x.abs().amax(-1, keepdim=True).double()) * 2.0 ** (1 - bits)
        rest = (x / units).nan_to_num_(0, 0, 0)
        pieces = [rest.round()]
        while len(pieces) < self._count:
            pieces.append(rest.sub_(pieces[-1]).mul_(2.0**bits).round())
        return units, pieces

    def _by_query(self, x: Tensor, bits: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each row's unit, and a piece whose rows' magnitudes add up to at most 2**bits."""
        for number in range(1, self._count + 1):
            size = x.abs()
            step = (_power_of_two(size.amax(-1, keepdim=True)) * _SIZE_STEP).clamp_(min=_TINY)
            steps = size.div_(step).ceil_().sum(-1, keepdim=True)
            # The sum is under twice this power of two, and rounding at most doubles a number.
            units = (_power_of_two(steps) * step * 2.0 ** (2 - bits)).clamp_(min=_TINY)
            piece = (x / units).round_()
            yield units, piece
            if number < self._count:
                x = x - piece * units

    def _product(self, x: Tensor, pieces: Sequence[Tensor], bits: int) -> Tensor:
        """Multiply by pieces of at most 2**bits, leaving out the pairs that are too small to matter."""
        if not x.shape[-1]:
            return x @ pieces[0]
        terms = (
            (piece @ other).mul_(units * 2.0 ** (-bits * later))
            for earlier, (units, piece) in enumerate(self._by_query(x, _FLOAT64_BITS - bits))
            for later, other in enumerate(pieces[: self._count - earlier])
        )
        return functools.reduce(Tensor.add_, terms)


def _power_of_two(x: Tensor) -> Tensor:
    """Round down to a power of two. NaN becomes infinity."""
    return (x.view(torch.int64) & _EXPONENT_FIELD).view(torch.float64)
