"""Paths of `fp32` that the contract tests' drawn shapes seldom take."""

import pytest
import torch

import attn_dispatch

from ..support.cases import BF16, F16, F32, paged, qkv, quantized, randn

INT8, FLOAT8 = torch.int8, torch.float8_e4m3fn


# Each gives a warp another shape of team.
@pytest.mark.parametrize(
    ("q_len", "group", "dim", "value_dim", "dtype", "kv_dtype"),
    [
        (1, 1, 96, 96, F16, None),
        (1, 4, 128, 128, F16, INT8),
        (1, 2, 512, 512, F32, None),
        (3, 3, 80, 48, BF16, INT8),
        (16, 1, 256, 256, BF16, FLOAT8),
        (2, 2, 16, 32, F32, INT8),
    ],
    ids=str,
)
def test_decoding_over_ragged_pages(target, q_len, group, dim, value_dim, dtype, kv_dtype):
    arguments = qkv(3, group, q_len, 700, dim, kv_heads=1, value_dim=value_dim, dtype=dtype, grad=False)
    arguments |= paged(arguments["k"], arguments["v"], torch.tensor([700, 0, 333]), 7)
    arguments = quantized(arguments, kv_dtype) if kv_dtype else arguments
    target.check(arguments | {"causal": True, "return_lse": True})


def test_decoding_with_every_option(target):
    options = {
        "mask": torch.rand(2, 1, 3, 900) < 0.7,
        "bias": randn(1, 4, 3, 900, grad=False),
        "alibi_slopes": torch.rand(4) / 64,
        "sinks": randn(4, grad=False),
        "kv_starts": torch.tensor([0, 500]),
        "window": (700, 1),
        "softcap": 5.0,
    }
    target.check(qkv(2, 4, 3, 900, kv_heads=2, grad=False) | options)


@pytest.mark.parametrize(
    ("dim", "value_dim", "deterministic"), [(512, 4, True), (4, 512, False), (200, 136, True)]
)
def test_lopsided_head_dims_with_a_trained_bias(target, dim, value_dim, deterministic):
    arguments = qkv(1, 2, 40, 70, dim, kv_heads=1, value_dim=value_dim, dtype=F32)
    with attn_dispatch.configure(deterministic=deterministic):
        target.check(arguments | {"bias": randn(1, 1, 40, 70, dtype=F32), "causal": True})


@pytest.mark.parametrize("q_len", [1, 40])
class TestPlanesOfQueries:
    def cache(self, q_len):
        return quantized(qkv(1, 4, q_len, 150, 128, kv_heads=1, dtype=F16, grad=False), INT8)

    def test_small_elements_beside_an_outlier_still_count(self, target, q_len):
        """One plane of int8 would round every other element of these rows to zero."""
        arguments = self.cache(q_len)
        arguments["q"][..., 0] = 1000
        arguments["k"][..., 0] = 0
        results = target.compare(arguments | {"return_lse": True}, finite_only=("out", "lse"))
        k = arguments["k"] * arguments["k_scale"]
        scores = arguments["q"].float() @ k.mT / 128**0.5
        # Each element is off by up to half a unit, and a unit is 1000 / 32639.
        torch.testing.assert_close(results["lse"], scores.logsumexp(-1), rtol=0, atol=0.5 * 1000 / 32639)

    def test_extreme_rows(self, target, q_len):
        arguments = self.cache(q_len)
        arguments["q"][0, 0], arguments["q"][0, 1], arguments["q"][0, 2] = 0, 6e-8, -1
        arguments["k"][:, :, 0] = -128
        target.check(arguments | {"return_lse": True})

    @pytest.mark.parametrize("poison", [torch.nan, torch.inf])
    def test_a_row_that_is_not_finite_shows(self, target, q_len, poison):
        arguments = self.cache(q_len)
        arguments["q"][0, 1, 0, 77] = poison
        finite = target.attention(**target.require(arguments)).isfinite().all(-1)
        assert (~finite).nonzero().tolist() == [[0, 1, 0]]
