"""A NaN in a key that the window or causality hides from every query of its row reaches no result."""

from unittest import mock

import pytest
import torch

from attn_dispatch._contract.reference import reference

from ..support.cases import F32, boundaries, packed, paged, qkv, randn
from ..support.targets import TARGETS, Declined, Target, on_targets

WINDOW = {"causal": True, "window": (20, 0)}


def rows(*values):
    return torch.tensor(values)


def in_pages(arguments):
    pages = paged(arguments["k"], arguments["v"], arguments["kv_lens"], 16)
    return arguments | pages | {name: pages[name].nan_to_num() for name in "kv"}


def decoding(q_len=1, **sizes):
    return qkv(3, 2, q_len, 150, grad=False, **sizes) | WINDOW | {"kv_lens": rows(150, 70, 101)}


CASES = {
    "window": lambda: qkv(2, 2, 40, 150) | WINDOW,
    "window in float32": lambda: qkv(1, 2, 40, 150, dtype=F32) | WINDOW,
    "wide heads": lambda: qkv(1, 1, 20, 150, 320) | WINDOW,
    "49 keys": lambda: qkv(2, 2, 9, 49, 32) | WINDOW,
    "197 keys": lambda: qkv(1, 2, 49, 197) | {"window": (20, 5), "q_offset": 70},
    "top left": lambda: qkv(2, 2, 40, 150) | {"causal": "top_left"},
    "both ends": lambda: qkv(2, 2, 40, 150) | {"window": (20, 5), "q_offset": 50},
    "both ends with a bias": lambda: (
        qkv(1, 2, 43, 150) | WINDOW | {"q_offset": 50, "bias": randn(1, 2, 43, 150)}
    ),
    "both ends with a mask": lambda: (
        qkv(1, 2, 40, 150) | WINDOW | {"q_offset": 50, "mask": torch.rand(1, 1, 40, 150) < 0.8}
    ),
    "all keys": lambda: qkv(1, 2, 40, 150) | WINDOW | {"q_offset": 171},
    "one query": lambda: qkv(2, 4, 1, 150, kv_heads=2, grad=False) | WINDOW,
    "window and kv_lens": lambda: qkv(3, 2, 9, 150) | WINDOW | {"kv_lens": rows(150, 70, 101)},
    "an offset for each row": lambda: qkv(3, 2, 9, 150) | WINDOW | {"q_offset": rows(100, 3, 57)},
    "causal with an offset for each row": lambda: (
        qkv(2, 2, 9, 150) | {"causal": True, "q_offset": rows(100, 3)}
    ),
    "decoding": decoding,
    "decoding in float32": lambda: decoding(dtype=F32),
    "decoding from pages": lambda: in_pages(decoding()),
    "a chunk from pages": lambda: in_pages(decoding(40)),
    "listed keys": lambda: decoding() | {"kv_indices": rows(3, 65, 95, 140).repeat(3, 1, 1, 1)},
    "packed window": lambda: packed([9, 40, 3], [100, 40, 70], 2) | WINDOW,
    "packed top left": lambda: packed([9, 40, 3], [100, 40, 70], 2) | {"causal": "top_left"},
    "packed without queries": lambda: packed([9, 0, 3], [30, 40, 7], 2, tail=5),
    "packed queries on pages": lambda: (
        in_pages(decoding()) | {"q": randn(14, 2, 64, grad=False), "cu_seqlens_q": boundaries([1, 9, 4])}
    ),
}


def nan_where_unseen(arguments):
    """A key is seen if its value has a gradient when all scores are equal."""
    q, k, v = (torch.zeros(arguments[name].shape, requires_grad=True) for name in "qkv")
    bounds = {name: x for name, x in arguments.items() if name not in ("q", "k", "v", "mask", "bias")}
    (d_v,) = torch.autograd.grad(reference(F32, q, k, v, **bounds)[0].sum(), v)
    assert (d_v == 0).any()
    return torch.where(d_v == 0, torch.nan, 0)


def compare_with_nan(target, arguments):
    """The backend gets NaN in those keys and values, and the reference does not."""
    nan, attention = nan_where_unseen(arguments), Target.attention

    def with_nan(self, k, v, **others):
        return attention(self, k=k + nan.to(k), v=v + nan.to(v), **others)

    with mock.patch.object(Target, "attention", with_nan):
        target.compare(arguments)


@pytest.mark.parametrize("case", CASES)
def test_nan_reaches_no_result_or_gradient(target, case):
    try:
        compare_with_nan(target, CASES[case]())
    except Declined as reasons:
        pytest.skip(f"{target.backend} declines: {reasons}")


@on_targets(t for t in TARGETS if t.name == "math-cpu")
@pytest.mark.parametrize("case", ["window and kv_lens", "an offset for each row", "decoding from pages"])
def test_where_the_host_cannot_read_the_bounds(target, case, monkeypatch):
    monkeypatch.setattr("attn_dispatch.backends._spans._may_read", lambda tensors: False)
    compare_with_nan(target, CASES[case]())


@on_targets(t for t in TARGETS if t.name in ("auto-cpu", "auto-cuda"))
@pytest.mark.parametrize("case", ["window", "top left", "window and kv_lens"])
def test_nan_reaches_no_forward_mode_derivative(target, case):
    arguments = CASES[case]()
    nan = nan_where_unseen(arguments).to(target.device, arguments["k"].dtype)
    arguments = target.local(arguments)
    q, k, v = (arguments.pop(name).detach() for name in "qkv")

    def tangent(k, v):
        return torch.func.jvp(lambda q: target.attention(q, k, v, **arguments), (q,), (q,))[1]

    torch.testing.assert_close(tangent(k + nan, v + nan), tangent(k, v))
