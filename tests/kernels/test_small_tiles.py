"""GPUs with 99 or 64 KB of shared memory get tiles of their own, and Turing its own instructions."""

import pytest

from ..support.cases import F16, OptionSet, qkv, randn
from ..support.pins import short_kernels
from ..support.targets import emulated, on_targets


def on(*architectures):
    targets = [emulated("flash", arch) for arch in architectures]
    return on_targets(targets)


@on(75, 86)
@pytest.mark.parametrize(("dim", "value_dim", "q_len"), [(80, 80, 150), (256, 48, 150), (128, 128, 3)])
def test_matches_float64(target, dim, value_dim, q_len):
    target.compare(qkv(1, 4, q_len, 170, dim, kv_heads=2, value_dim=value_dim) | {"causal": True})


@on(75)
@pytest.mark.parametrize("options", ["paged int8", "dropout bias mask softcap window lens"])
def test_options_on_turing(target, options):
    assert not target.compare_options(OptionSet(F16, 24, options), 2)


@on(75)
def test_short_sequences_on_turing(target):
    """The bias's rows end inside a chunk."""
    with short_kernels(True):
        target.compare(qkv(2, 2, 21, 21, 32, dtype=F16) | {"bias": randn(1, 2, 21, 21, dtype=F16, grad=True)})
