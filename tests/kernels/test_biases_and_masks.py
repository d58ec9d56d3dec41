"""The ways in which our kernels read masks and biases, and sum the gradient of a broadcast bias."""

import pytest
import torch

import attn_dispatch
from attn_dispatch._selection.pins import pin

from ..support.cases import qkv, randn
from ..support.targets import TARGETS, on_targets

# Too long for the kernels of short sequences, and few tiles all the same.
QUERIES, KEYS, DIM = 137, 200, 16


def targets(*backends):
    """One emulated family is enough, since sm90 has every path that sm80 has."""
    chosen = [t for t in TARGETS if any(b in t.backend for b in backends) and t.emulates != ("flash", 80)]
    return on_targets(chosen)


@pytest.fixture(autouse=True)
def _deterministic():
    """So that the kernels are those of test_turns.py."""
    with attn_dispatch.configure(deterministic=True):
        yield


@targets("flash", "fp32")
@pytest.mark.parametrize(("batch", "heads", "shared"), [(29, 1, (1, 1)), (2, 13, (2, 1))])
def test_bias_gradient_in_parts_of_unequal_size(target, batch, heads, shared):
    target.check(qkv(batch, heads, 9, KEYS, DIM) | {"bias": randn(*shared, 9, KEYS)})


BIASES = {
    "aligned": lambda: randn(2, 1, QUERIES, KEYS),
    "unaligned": lambda: randn(1, 1, QUERIES, KEYS + 1, grad=False)[..., 1:].requires_grad_(),
    "expanded, with gaps between rows": lambda: randn(QUERIES, 208, grad=False)[:, :KEYS].expand(
        2, 2, QUERIES, KEYS
    ),
}


@targets("flash")
@pytest.mark.parametrize("layout", BIASES)
def test_bias_layouts(target, layout):
    target.check(qkv(2, 2, QUERIES, KEYS, DIM) | {"bias": BIASES[layout]()})


def random_mask(*shape):
    return torch.rand(1, 1, *shape) < 0.7


MASKS = {
    "aligned rows that end inside a chunk": lambda: random_mask(QUERIES, 208)[..., :KEYS],
    "rows that start anywhere": lambda: random_mask(QUERIES, KEYS + 3)[..., 3:],
    "transposed": lambda: random_mask(KEYS, QUERIES).mT,
    "one row": lambda: random_mask(1, KEYS),
    "one column": lambda: random_mask(QUERIES, 1),
    "only empty tiles for some queries": lambda: (
        random_mask(QUERIES, KEYS) & (torch.arange(QUERIES) >= 128)[:, None]
    ),
}


@targets("flash")
@pytest.mark.parametrize("layout", MASKS)
def test_mask_layouts(target, layout):
    target.check(qkv(1, 1, QUERIES, KEYS, DIM) | {"mask": MASKS[layout]()})


def padded(length, dim):
    """Each row and head has its own keys: some, none, all, and some that follow an empty tile."""
    mask = torch.rand(2, 2, 1, length) < 0.7
    mask[0, 1], mask[1, 0], mask[1, 1, :, :128] = False, True, False
    return qkv(2, 2, length, dim=dim, kv_heads=1) | {"mask": mask}


@on_targets([t for t in TARGETS if "flash" in t.backend and not t.short])
@pytest.mark.parametrize("dim", [DIM, 136])
def test_a_mask_of_keys_alone(target, dim):
    with attn_dispatch.configure(deterministic=False):
        target.check(padded(QUERIES, dim))


@targets("flash")
def test_a_mask_that_is_not_packed_into_bits(target):
    mask = random_mask(129, 131) & (torch.arange(129) >= 128)[:, None]
    with pin("* mask_bits=false"):
        target.check(qkv(1, 1, 129, 131, DIM) | {"mask": mask})
