import pytest
import torch
from torch.testing import assert_close

from attn_dispatch import InputError, attention, quantize_kv

each_format = pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])


@each_format
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32])
def test_values_are_within_half_a_step(dtype, source):
    x = (torch.randn(2, 3, 9, 16) * torch.logspace(-4, 4, 9)[:, None]).to(source)
    values, scale = quantize_kv(x, dtype)
    assert (values.dtype, scale.dtype, scale.shape) == (dtype, torch.float32, (2, 3, 9, 1))
    x, peak = x.double(), x.double().abs().amax(-1, keepdim=True)
    # e4m3 keeps three bits of mantissa, and its subnormals are 2**-9 apart.
    half_step = peak / 254 if dtype == torch.int8 else torch.maximum(x.abs() / 16, peak / 448 / 2**10)
    assert ((values.double() * scale - x).abs() <= half_step + peak * 1e-6).all()


@each_format
def test_extreme_tokens_stay_in_their_rows(dtype):
    x = torch.tensor([[0.0, 0.0], [1e-44, 0.0], [3e38, -3e38], [torch.nan, 1.0], [torch.inf, 1.0]])
    values, scale = quantize_kv(x, dtype)
    restored = values.float() * scale
    assert_close(restored[:3], x[:3], rtol=1e-6, atol=1e-40)
    assert not restored[3:].isfinite().any()


@each_format
def test_attention_reads_the_result(dtype):
    q, k, v = torch.randn(3, 2, 2, 7, 16)
    (k, k_scale), (v, v_scale) = quantize_kv(k.requires_grad_(), dtype), quantize_kv(v, dtype)
    out = attention(q, k, v, k_scale=k_scale, v_scale=v_scale)
    assert not out.requires_grad
    assert_close(out, attention(q, k.float() * k_scale, v.float() * v_scale))


@pytest.mark.parametrize(
    ("x", "dtype", "message"),
    [
        (torch.ones(2, 4), torch.uint8, "dtype: expected torch.int8"),
        (torch.ones(2, 4), "int8", "got 'int8'"),
        (torch.ones(2, 4, dtype=torch.int8), torch.int8, "x: expected float16"),
        (torch.ones(2, 0), torch.int8, "head dim"),
        ([1.0], torch.int8, "a tensor"),
    ],
)
def test_bad_input(x, dtype, message):
    with pytest.raises(InputError, match=message):
        quantize_kv(x, dtype)
