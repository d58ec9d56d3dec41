"""Each library is declined on the versions and architectures where it is wrong, and only there."""

from types import SimpleNamespace

import pytest
import torch

import attn_dispatch
from attn_dispatch.backends import _additive
from attn_dispatch.backends.cudnn import library
from attn_dispatch.backends.sdpa import cpu

from ..support.cases import BF16, qkv


def meta(*shape, dtype=BF16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def reasons(backend, arch="sm_90", q_len=128, kv_len=128, kv_heads=4, grad=False, **options):
    q, k = meta(2, 4, q_len, 64, grad=grad), meta(2, kv_heads, kv_len, 64)
    with attn_dispatch.configure(arch=arch):
        return "; ".join(attn_dispatch.explain(q, k, k, backend=backend, **options).candidates[0].reasons)


MASKED = {"mask": meta(1, 1, 1, 128, dtype=torch.bool), "q_len": 7}
ONE_QUERY = {"q_len": 1, "kv_heads": 2, "causal": True, "kv_lens": meta(2, dtype=torch.int32)}


@pytest.mark.parametrize(
    ("version", "call", "expected"),
    [
        ((9, 10, 1), {}, "(fixed in 9.10.2)"),
        ((9, 10, 2), {}, ""),
        ((9, 1, 0), {}, ""),
        ((9, 1, 0), {"grad": True}, "wrong LSE"),
        ((9, 5, 1), {"window": (3, 0)}, "needs cuDNN 9.10.2 for a window"),
        ((9, 13, 1), {"dropout_p": 0.1}, "with dropout (fixed in 9.14)"),
        ((9, 14, 0), {"dropout_p": 0.1}, ""),
        ((9, 19, 0), {"dropout_p": 0.125, "arch": "sm_100"}, ""),
        ((9, 19, 0), {"dropout_p": 0.1, "arch": "sm_100"}, "multiple of 1/16"),
        ((9, 13, 0), {"q_len": 261, "grad": True}, "multiple of 128 (fixed in 9.15.1)"),
        ((9, 15, 1), {"q_len": 261, "grad": True}, ""),
        ((9, 20, 0), {"q_len": 1, "arch": "sm_100"}, "a single query on data-centre Blackwell"),
        ((9, 25, 1), {"q_len": 1, "arch": "sm_100"}, ""),
        ((9, 14, 0), {"q_len": 2048, "kv_len": 2048, "window": (3, None)}, "over more than 1024 keys"),
        ((9, 14, 1), {"q_len": 2048, "kv_len": 2048, "window": (3, None)}, ""),
        ((9, 19, 0), MASKED, ""),
        ((9, 19, 0), MASKED | {"arch": "sm_100"}, "on Blackwell"),
        ((9, 19, 0), MASKED | {"dropout_p": 0.1}, "dropout with a mask"),
        ((9, 19, 0), {"bias": meta(1, 4, 128, 128, grad=True)}, ""),
        ((9, 19, 0), {"bias": meta(1, 4, 128, 128, dtype=torch.float32, grad=True)}, "only in q's dtype"),
        ((9, 19, 0), ONE_QUERY, ""),
        ((9, 19, 0), ONE_QUERY | {"window": (3, 0)}, "single query with grouped heads"),
        ((9, 19, 0), {"q_len": 2**24, "grad": True}, "2**31 elements"),
        ((9, 19, 0), {"q_len": 2**24}, ""),
    ],
)
def test_cudnn(monkeypatch, version, call, expected):
    monkeypatch.setattr(library, "load", lambda: library.Library(None, version))
    found = reasons("cudnn", **call)
    assert expected in found
    assert bool(found) == bool(expected)


def test_cudnn_keeps_deterministic_training_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: library.Library(None, (9, 19, 0)))
    with attn_dispatch.configure(deterministic=True):
        assert reasons("cudnn", q_len=8192, kv_len=8192) == reasons("cudnn", grad=True) == ""
        assert "quadratic memory" in reasons("cudnn", q_len=8192, kv_len=8192, grad=True)


def test_efficient_kernel_gives_no_lse_under_a_mask():
    assert reasons("sdpa", **MASKED) == ""
    assert "a finite LSE" in reasons("sdpa", **MASKED, return_lse=True)


@pytest.mark.parametrize(("version", "serves"), [((2, 8, 0), False), ((2, 9, 0), True)])
def test_grouped_heads_on_the_cpu(monkeypatch, version, serves):
    monkeypatch.setattr(cpu, "TORCH_VERSION", version)
    assert bool(attn_dispatch.explain(**qkv(kv_heads=2), backend="sdpa").backend) == serves


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("keys", [5, 16])
def test_additive_mask_bounds_finfo_min_and_changes_nothing_else(dtype, keys):
    bias = torch.randn(1, 2, 3, keys).to(dtype)
    bias[..., :4] = torch.tensor([torch.finfo(dtype).min, -torch.inf, -1e9, 1e-30])
    t = SimpleNamespace(q=bias, bias=bias, mask=None)
    built = _additive.build(SimpleNamespace(q_len=3, kv_len=keys), t, bias.shape, dtype)
    assert built.stride(2) == 16
    assert (built[..., 0] == -(2.0**126)).all()
    assert torch.equal(built[..., 1:], bias[..., 1:])


def test_a_bias_that_is_constant_in_each_row_gets_none_of_the_kernels_rounding_error():
    d_scores, bias = torch.randn(2, 2, 3, 16).to(BF16), torch.randn(1, 2, 3, 1).to(BF16)
    assert torch.equal(_additive.bias_gradient(d_scores, bias), torch.zeros_like(bias))
