"""Options as people write them mean the same as plain ones, on a first call and on a later one."""

import warnings
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import attn_dispatch
from attn_dispatch import InputError, attention, compat, explain

from ..support.cases import F32, packed, qkv, quantized

pytestmark = pytest.mark.usefixtures("fresh")

DENSE = qkv(2, 2, 16, dim=32, dtype=F32, grad=False)
# An option, its plain value, and other ways to write that.
SPELLINGS = [
    (
        "window",
        (2, 0),
        [(2.0, 0), [2, 0], torch.tensor([2, 0]), np.array([2.0, 0]), (torch.tensor(2), False)],
    ),
    ("causal", True, [np.True_, 1, 1.0, torch.tensor(True)]),
    ("q_offset", 2, [2.0, np.int8(2), np.float32(2), torch.tensor(2), np.array(2), Fraction(2), 2 + 0j]),
    ("q_offset", 1, [True]),
    ("scale", 0.25, [torch.tensor(0.25), np.float16(0.25), np.array(0.25), Decimal("0.25")]),
    ("softcap", 2.0, [2, torch.tensor(2), np.int64(2)]),
    ("dropout_p", 1.0, [1, torch.tensor(1.0), np.float32(1)]),
    ("dropout_p", 0.0, [0, False, torch.tensor(0.0)]),
    ("return_lse", True, [np.True_, 1.0]),
]


@pytest.mark.parametrize(
    ("name", "plain", "loose"), [(n, p, each) for n, p, others in SPELLINGS for each in others], ids=repr
)
def test_first_and_later_calls(name, plain, loose):
    base = DENSE | ({"causal": True} if name == "q_offset" else {})
    first = attention(**base, **{name: loose})
    expected = attention(**base, **{name: plain})
    assert_close(first, expected, rtol=0, atol=0)
    assert_close(attention(**base, **{name: loose}), expected, rtol=0, atol=0)
    assert explain(**base, **{name: loose}) == explain(**base, **{name: plain})


@pytest.mark.parametrize("name", ["scale", "window", "side"])
def test_a_tensor_is_read_at_each_call(name):
    number = torch.tensor([1, 1]) if name == "window" else torch.tensor(1)
    for value in (1, 2):
        number.fill_(value)
        given = {"window": (number, number)} if name == "side" else {name: number}
        plain = {"scale": value} if name == "scale" else {"window": (value, value)}
        assert torch.equal(attention(**DENSE, **given), attention(**DENSE, **plain))


def test_bounds_of_packed_sequences():
    arguments = packed([2, 4], [3, 7], dim=8, grad=False)
    loose = attention(**arguments, max_seqlen_q=torch.tensor(4), max_seqlen_k=7.0)
    assert torch.equal(loose, attention(**arguments, max_seqlen_q=4, max_seqlen_k=7))


def test_scales_of_an_8_bit_cache_may_be_floats():
    arguments = quantized(DENSE, torch.int8)
    for scale in (0.01, 0.02):
        expected = attention(DENSE["q"], arguments["k"] * scale, arguments["v"] * 0.5)
        assert_close(attention(**arguments | {"k_scale": scale, "v_scale": np.float32(0.5)}), expected)


def test_drop_ins():
    q, k, v = DENSE.values()
    scale, window = torch.tensor(0.25), torch.tensor([3, 0])
    expected = attention(q, k, v, scale=0.25, window=(3, 0), layout="bshd")
    assert_close(compat.flash_attn_func(q, k, v, softmax_scale=scale, window_size=window), expected)
    assert_close(
        compat.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=np.int64(2), softmax_scale=scale, window_size=window
        ),
        expected,
    )
    assert_close(
        compat.memory_efficient_attention(q, k, v, scale=scale), compat.flash_attn_func(q, k, v, 0, 0.25)
    )
    assert_close(
        attn_dispatch.scaled_dot_product_attention(q, k, v, is_causal=np.True_, scale=scale),
        attention(q, k, v, causal=True, scale=0.25),
    )
    with pytest.raises(InputError, match="multiply q"):
        compat.flash_attn_func(q, k, v, softmax_scale=scale.clone().requires_grad_())


def test_compiled():
    torch.compiler.reset()
    function = torch.compile(attention, backend="aot_eager")
    loose = function(**DENSE, scale=torch.tensor(0.25), window=[2.0, 0], causal=np.int64(1))
    assert_close(loose, attention(**DENSE, scale=0.25, window=(2, 0)))


@pytest.mark.parametrize("name", ["kv_lens", "mask", "bias", "alibi_slopes", "k"])
def test_training_with_a_tensor_from_inference_mode(name):
    plain = {
        "kv_lens": torch.tensor([16, 9]),
        "mask": (torch.rand(16, 16) < 0.7).expand(2, 2, -1, -1),
        "bias": torch.randn(1, 2, 16, 16),
        "alibi_slopes": torch.rand(2),
        "k": DENSE["k"],
    }[name]
    q = DENSE["q"].clone().requires_grad_()
    with torch.inference_mode():
        made = plain.clone()
    outs = [attention(**DENSE | {"q": q, name: x}) for x in (made, plain)]
    with torch.inference_mode():
        made.zero_()
    assert_close(*(torch.autograd.grad(out.square().sum(), q) for out in outs))


@pytest.mark.parametrize("compiled", [False, True])
def test_slopes_that_require_a_gradient_warn_once(compiled):
    torch.compiler.reset()
    function = torch.compile(attention, fullgraph=True, backend="aot_eager") if compiled else attention
    slopes = torch.rand(2, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.no_grad():
            function(**DENSE, alibi_slopes=slopes)
        assert not [each for each in caught if "alibi" in str(each.message)]
        for causal in (False, True):
            assert not function(**DENSE, alibi_slopes=slopes, causal=causal).requires_grad
    assert ["`bias`" in str(each.message) for each in caught if "alibi" in str(each.message)] == [True]


def test_deterministic_in_compat_changes_no_setting():
    class Looks(attn_dispatch.Backend):
        name = "looks"

        def support(self, device):
            seen.append(attn_dispatch.get_config().deterministic)
            return self.Support(devices=())

        def prepare(self, call, tensors):
            raise AssertionError

    seen = []
    attn_dispatch.register_backend(Looks)
    attn_dispatch.configure(priority=["looks"])
    compat.flash_attn_func(*DENSE.values(), deterministic=True)
    assert seen == [False]
