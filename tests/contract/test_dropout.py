"""Dropout's statistics, and that every way of running a call again finds the mask that it should."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ..support.cases import F16, qkv


def dropout_arguments(target, p, **sizes):
    return target.require(qkv(dim=128, dtype=F16, **sizes) | {"dropout_p": p})


@pytest.mark.parametrize("p", [0.002, 0.1, 0.5])
def test_rate_and_independence(target, p):
    arguments = dropout_arguments(target, p, q_len=256)
    kept = torch.stack([target.dropout_factors(arguments, seed) > 0 for seed in (1, 2)]).double().cpu()
    noise = (kept - (1 - p)) / (p * (1 - p)) ** 0.5
    five_sigma = 5 / (noise.numel() / 2) ** 0.5
    assert abs(noise.mean()) < five_sigma
    for axis, shift in [
        (0, 1),
        (1, 1),
        (2, 1),
        *((axis, shift) for axis in (3, 4) for shift in (1, 8, 16, 64)),
    ]:
        assert abs((noise * noise.roll(shift, axis)).mean()) < five_sigma, (axis, shift)


def test_follows_the_generator(target):
    arguments = dropout_arguments(target, 0.3)
    torch.manual_seed(5)
    first, second = target.attention(**arguments), target.attention(**arguments)
    torch.manual_seed(5)
    assert torch.equal(target.attention(**arguments), first)
    assert not torch.equal(first, second)


def test_everything_dropped(target):
    results = target.check(qkv(dim=128, dtype=F16) | {"dropout_p": 1.0})
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(target, reentrant):
    arguments = dropout_arguments(target, 0.3)
    inputs = [arguments[name] for name in "qkv"]

    def layer(q, k, v):
        return target.attention(q, k, v, dropout_p=0.3)

    def d_values(function):
        torch.manual_seed(1)
        inputs[2].grad = None
        function(*inputs).float().square().sum().backward()
        return inputs[2].grad

    expected = d_values(layer)
    torch.testing.assert_close(d_values(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)), expected)
