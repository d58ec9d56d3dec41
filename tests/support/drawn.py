"""Seeded random functions for score_mod and mask_mod."""

import random

import torch


class Drawn:
    """Random functions. Floats stay tame, so that the comparison is tight."""

    def __init__(self, seed):
        self.seed = seed
        self.floats = [
            torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 6), 9, ())
        ]
        self.ints, self.flags = torch.randint(-8, 12, (2, 7), dtype=torch.int32), torch.rand(7) < 0.7

    def score_mod(self, score, *indices):
        rng = random.Random(self.seed)
        return self.real(rng, 3, score, indices) + score * self.real(rng, 2, score, indices).tanh()

    def mask_mod(self, *indices):
        rng = random.Random(-self.seed)
        return self.flag(rng, 2, indices[3] * 0.37, indices) | self.flag(rng, 2, indices[2] / 3, indices)

    def _kinds(self, rng, depth, *values):
        return [lambda of=of: of(rng, depth - 1, *values) for of in (self.real, self.whole, self.flag)]

    def real(self, rng, depth, score, indices):
        x, i, c = self._kinds(rng, depth, score, indices)
        table, row, scalar = self.floats
        if depth <= 0:
            return rng.choice([lambda: score, lambda: row[i()], lambda: scalar * i(), lambda: i() / 7])()
        forms = [
            *(lambda: x() + x(), lambda: x() - i(), lambda: x() * x(), lambda: x() / (1.5 + abs(x()))),
            *(lambda: -x(), lambda: 0.3 - x(), lambda: 2 / (x().square() + 1), lambda: x() * c()),
            *(
                lambda: torch.where(c(), x(), 0.1),
                lambda: torch.where(c(), 0.1, 0.7),
                lambda: x().where(c(), x()),
            ),
            *(
                lambda: x().clamp(-0.5, 0.8),
                lambda: torch.clamp(x(), max=x()),
                lambda: x().masked_fill(c(), 0.2),
            ),
            *(lambda: torch.minimum(x(), x()), lambda: torch.max(x(), x()), lambda: torch.sigmoid(i())),
            *(lambda: x().tanh().exp(), lambda: torch.exp2(-x().abs()), lambda: torch.log(x() ** 2 + 0.5)),
            *(
                lambda: (x().abs() + 0.1).sqrt(),
                lambda: 1.3 ** x().tanh(),
                lambda: (1 + x().sigmoid()) ** x().tanh(),
            ),
            *(
                lambda: x() % 0.731,
                lambda: torch.div(x(), -0.613, rounding_mode="floor"),
                lambda: i().to(score.dtype),
            ),
            *(
                lambda: table[i(), i()],
                lambda: table[i()][i()],
                lambda: table[-1][i()],
                lambda: table[i(), 2],
            ),
        ]
        return rng.choice(forms)()

    def whole(self, rng, depth, score, indices):
        x, i, c = self._kinds(rng, depth, score, indices)
        if depth <= 0:
            return rng.choice([*indices, *indices[2:]]) + 0  # A bare argument may not leave a table.
        forms = [
            *(lambda: i() + i(), lambda: i() - i(), lambda: 3 - i(), lambda: i() * -2, lambda: abs(i() - 4)),
            *(lambda: (i() - 5) // 3, lambda: i() // -2, lambda: (i() - 5) % 3, lambda: 7 % (-1 - abs(i()))),
            *(
                lambda: i() & i(),
                lambda: i() ^ 5,
                lambda: ~i(),
                lambda: (i() % 4) ** 2,
                lambda: i().clamp(min=2),
            ),
            *(lambda: c().int(), lambda: (x() * 2.17).long(), lambda: torch.where(c(), i(), 1)),
            lambda: self.ints[i(), i()],
        ]
        return rng.choice(forms)()

    def flag(self, rng, depth, score, indices):
        x, i, c = self._kinds(rng, depth, score, indices)
        forms = [
            lambda: i() < i(),
            lambda: i() >= 2,
            lambda: i() == i(),
            lambda: i() != 3,
            lambda: i() <= 2.5,
        ]
        deeper = [
            *(lambda: c() & c(), lambda: c() | c(), lambda: c() ^ c(), lambda: ~c(), lambda: x() > 0.123),
            *(lambda: torch.logical_and(i(), c()), lambda: i().logical_not(), lambda: self.flags[i()]),
        ]
        return rng.choice(forms + deeper * 2 if depth > 0 else forms)()
