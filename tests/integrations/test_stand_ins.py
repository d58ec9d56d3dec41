"""The functions that only the stand-in packages have, against formulas."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from attn_dispatch import InputError, UnsupportedError, compat
from attn_dispatch._integrations.imports.contents import MODULES

from .checks import relative_error
from .test_compat import by_row, formula, randn

fa2, fa3, padding, rotary, xops, sage = (
    SimpleNamespace(**MODULES[name])
    for name in (
        *("flash_attn.flash_attn_interface", "flash_attn_interface", "flash_attn.bert_padding"),
        *("flash_attn.layers.rotary", "xformers.ops", "sageattention"),
    )
)
BOUNDS = torch.tensor([0, 3, 3, 8], dtype=torch.int32)
OPTIONS = {"softmax_scale": 0.3, "causal": True, "window_size": (2, 0), "softcap": 2.0}


def by_sequence(q, k, v, **options):
    parts = [formula(q[part], k[part], v[part], **options) for part in (slice(3), slice(3, 8))]
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)


def test_the_packed_functions_of_flash_attn_2():
    qkv = randn(8, 3, 4, 8).requires_grad_()
    expected = by_sequence(*qkv.unbind(1), **OPTIONS)[0]
    for actual in (
        compat.flash_attn_varlen_qkvpacked_func(qkv, BOUNDS, 5, **OPTIONS),
        compat.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], BOUNDS, BOUNDS, 5, 5, **OPTIONS),
    ):
        assert_close(actual, expected)
        assert_close(
            *(torch.autograd.grad(x.square().sum(), qkv, retain_graph=True) for x in (actual, expected))
        )
    q, kv = randn(2, 3, 4, 8), randn(2, 7, 2, 2, 8)
    assert_close(compat.flash_attn_kvpacked_func(q, kv, **OPTIONS), by_row(q, *kv.unbind(2), **OPTIONS)[0])
    off = {"causal": None, "window_size": [-2, -5], "softcap": -1.0, "return_attn_probs": None}
    assert_close(compat.flash_attn_kvpacked_func(q, kv, **off), by_row(q, *kv.unbind(2))[0])
    with pytest.raises(InputError, match=r"kv: expected shape \(tokens, 2, heads, dim\)"):
        compat.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv, BOUNDS, BOUNDS, 5, 5)


def test_flash_attention_3():
    q, k, v = randn(2, 8, 4, 8), randn(2, 8, 2, 8), randn(2, 8, 2, 8)
    out, lse = by_row(q, k, v, **OPTIONS)
    assert_close(fa3.flash_attn_func(q, k, v, **OPTIONS, return_attn_probs=True), (out, lse))
    assert_close(fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), **OPTIONS, num_heads_q=4), out)
    pages = {"page_table": torch.tensor([[1], [0]]), "cache_seqlens": 7, **OPTIONS}
    caches = [torch.cat([x[:, :7], x[:, :1]], 1).flip(0) for x in (k, v)]
    assert_close(fa3.flash_attn_with_kvcache(q[:, 7:], *caches, k[:, 7:], v[:, 7:], **pages), out[:, 7:])

    packed = functools.partial(fa3.flash_attn_varlen_func, q[0], k[0], v[0], BOUNDS, BOUNDS, 5, 5)
    assert_close(packed(**OPTIONS), by_sequence(q[0], k[0], v[0], **OPTIONS)[0])
    assert_close(packed(seqused_k=torch.tensor([3, 0, 2]))[3:], formula(q[0, 3:], k[0, 3:5], v[0, 3:5])[0])


def test_sageattn():
    q, k, v = randn(3, 2, 8, 4, 8)
    out, lse = by_row(q, k, v, causal=True, softmax_scale=0.3)
    assert_close(compat.sageattn(q, k, v, "NHD", True, 0.3, True, smooth_k=False), (out, lse))
    assert_close(sage.sageattn_qk_int8_pv_fp8_cuda(q, k, v, "NHD", is_causal=True, sm_scale=0.3), out)
    packed = sage.sageattn_varlen(q[0], k[0], v[0], BOUNDS, BOUNDS, 5, 5, True)
    assert_close(packed, by_sequence(q[0], k[0], v[0], causal=True)[0])

    q, k, v = q[:, :5].transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    for options in (
        {"is_causal": True},
        {"attn_mask": randn(5, 8), "scale": 0.2},
        {"attn_mask": randn(5, 8) > -1},
    ):
        actual = compat.sageattn(q, k, v, dropout_p=0.0, **options)
        assert_close(actual, torch.nn.functional.scaled_dot_product_attention(q, k, v, **options))
        assert actual.is_contiguous()
    with pytest.raises(UnsupportedError, match="'window'"):
        compat.sageattn(q, k, v, window=3)
    with pytest.raises(InputError, match="tensor_layout"):
        compat.sageattn(q, k, v, "BHSD")


def test_xformers_forward_passes_and_the_local_mask():
    q, k, v = randn(2, 5, 4, 8).requires_grad_(), randn(2, 7, 4, 8), randn(2, 7, 4, 8)
    mask = compat.LocalAttentionFromBottomRightMask(window_left=2, window_right=1)
    out, lse = by_row(q, k, v, window_size=(2, 1))
    assert_close(by_row(q, k, v, bias=mask.materialize((5, 7)))[0], out)
    actual = compat.memory_efficient_attention_forward(q, k, v, mask)
    assert_close(actual, out)
    assert not actual.requires_grad
    assert_close(compat.memory_efficient_attention_forward_requires_grad(q, k, v, mask), (out, lse))
    grouped = compat.memory_efficient_attention_forward_requires_grad(
        *(x.unflatten(2, (2, 2)) for x in (q, k, v)), mask
    )
    assert_close(grouped, (out.unflatten(2, (2, 2)), lse.unflatten(1, (2, 2))))
    with pytest.raises(InputError, match="window_left"):
        compat.LocalAttentionFromBottomRightMask(-1, 0)


def test_a_users_own_mask_class_is_not_taken_for_no_mask():
    class Checkered(xops.AttentionBias):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            return torch.zeros(shape)

    with pytest.raises(UnsupportedError, match="Checkered"):
        xops.memory_efficient_attention(*randn(3, 1, 4, 2, 8), Checkered())


@pytest.mark.parametrize("shape", [(2, 6, 4, 8), (2, 6, 2, 2, 8)])
def test_xformers_over_parts_of_the_keys(shape):
    q, k, v = inputs = randn(3, *shape).requires_grad_()
    whole, d_out = xops.memory_efficient_attention(q, k, v), randn(*shape)
    halves = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    out, lse = xops.memory_efficient_attention_forward_requires_grad(q, k, v)
    d_q, d_k, d_v = zip(
        *(xops.memory_efficient_attention_backward(d_out, out, lse, q, *half) for half in halves), strict=True
    )
    expected = torch.autograd.grad(whole, inputs, d_out)[0]
    assert_close(torch.stack([sum(d_q), torch.cat(d_k, 1), torch.cat(d_v, 1)]), expected)


@pytest.mark.parametrize(
    ("device", "dtype", "error"),
    [("cpu", torch.float64, 1e-12), pytest.param("cuda", torch.float16, 2e-3, marks=pytest.mark.gpu)],
)
def test_a_ring_of_flash_attns_own_passes(device, dtype, error):
    exact, d_out = randn(3, 2, 12, 4, 64).to(dtype).double().requires_grad_(), randn(2, 6, 4, 64)
    out, lse = by_row(exact[0, :, 6:], exact[1], exact[2], causal=True)
    expected = torch.autograd.grad(out, exact, d_out)[0]
    (q, k, v), out, d_out = (x.detach().to(device, dtype) for x in (exact, out, d_out))
    lse = lse.detach().to(device, torch.promote_types(dtype, torch.float32))
    actual = torch.zeros_like(exact, device=device, dtype=dtype)
    for keys, causal in ((slice(6), False), (slice(6, 12), True)):
        inputs, d_q = (q[:, 6:], k[:, keys], v[:, keys]), torch.empty_like(out)
        options = (0.0, 64**-0.5, causal, -1, -1, 0.0, None, False)
        part = by_row(*(x.cpu().double() for x in inputs), causal=causal)
        for ours, theirs in zip(fa2._flash_attn_forward(*inputs, *options), part, strict=False):
            assert relative_error(ours.cpu().double(), theirs) < error
        fa2._flash_attn_backward(d_out, *inputs, out, lse, d_q, *actual[1:, :, keys], *options)
        actual[0, :, 6:] += d_q
    assert relative_error(actual.cpu().double(), expected) < error


def test_flash_attns_own_passes_on_packed_sequences():
    qkv, d_out = randn(3, 8, 4, 8).requires_grad_(), randn(8, 4, 8)
    expected = by_sequence(*qkv, **OPTIONS)
    options = [BOUNDS, BOUNDS, 5, 5, 0.0, 0.3, True, 2, 0, 2.0, None, False]
    out, lse, _, _ = fa2._flash_attn_varlen_forward(*qkv, *options)
    assert_close((out, lse), expected)
    gradients = torch.empty_like(qkv)
    fa2._flash_attn_varlen_backward(d_out, *qkv, out, lse, *gradients, *options)
    assert_close(gradients, torch.autograd.grad(expected[0], qkv, d_out)[0])
    options[4] = 0.1
    with pytest.raises(UnsupportedError, match="dropout"):
        fa2._flash_attn_varlen_backward(d_out, *qkv, out, lse, *gradients, *options)


def test_padding():
    x, mask = randn(3, 4, 2, 8).requires_grad_(), torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]])
    tokens, indices, bounds, longest, used = padding.unpad_input(x, mask)
    assert_close(tokens, x[mask.bool()])
    assert (indices.tolist(), bounds.tolist(), longest) == ([1, 2, 3, 8, 10], [0, 3, 3, 5], 3)
    assert (used.tolist(), bounds.dtype, type(longest)) == ([3, 0, 2], torch.int32, int)
    assert_close(padding.index_first_axis(x.flatten(0, 1), indices), tokens)
    restored = padding.pad_input(tokens, indices, 3, 4)
    assert_close(restored, x * mask[..., None, None])
    assert_close(torch.autograd.grad(restored.sum(), x)[0], mask[..., None, None].expand_as(x).double())

    *_, bounds, longest, used = padding.unpad_input(x, mask, unused_mask=1 - mask)
    assert (bounds.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [3, 0, 2])
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    _, indices, bounds, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 8, 9, 10, 11], [0, 1, 3, 7], 4)
    with pytest.raises(InputError, match="attention_mask"):
        padding.unpad_input(x, mask[:, :3])


ANGLES = torch.arange(12.0)[:, None] * 100 ** -(torch.arange(3.0) / 3)
COS, SIN = ANGLES.cos(), ANGLES.sin()


def turned(x, positions, interleaved=False, size=1):
    """Multiply the first three pairs of (..., length, heads, dim), as complex numbers."""
    real, imaginary = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(3), slice(3, 6))
    factors = (torch.complex(COS, SIN)[positions] * size)[..., None, :]
    product, out = torch.complex(x[..., real], x[..., imaginary]) * factors, x.clone()
    out[..., real], out[..., imaginary] = product.real, product.imag
    return out


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_functions(interleaved):
    x, steps, starts = torch.randn(2, 4, 3, 8), torch.arange(4), torch.tensor([5, 1])
    apply = functools.partial(rotary.apply_rotary_emb, cos=COS, sin=SIN, interleaved=interleaved)
    assert_close(apply(x, seqlen_offsets=2), turned(x, steps + 2, interleaved))
    assert_close(apply(x, seqlen_offsets=starts), turned(x, steps + starts[:, None], interleaved))
    assert_close(rotary.apply_rotary_emb_torch(x, COS[:4], SIN[:4], interleaved), apply(x))
    assert_close(rotary.apply_rotary(apply(x), COS, SIN, interleaved=interleaved, conjugate=True), x)
    packed = apply(x.flatten(0, 1), cu_seqlens=BOUNDS, max_seqlen=5, seqlen_offsets=torch.tensor([1, 9, 0]))
    assert_close(packed, turned(x.flatten(0, 1), torch.tensor([1, 2, 3, 0, 1, 2, 3, 4]), interleaved))
    with pytest.raises(InputError, match="13 positions"):
        apply(x, seqlen_offsets=9)


def test_rotary_offsets_past_the_tables_give_no_plausible_numbers():
    x, starts = torch.randn(2, 4, 3, 8), torch.tensor([9, 1])
    with pytest.raises(InputError, match="from 1 to 12"):
        rotary.apply_rotary_emb(x, COS, SIN, seqlen_offsets=starts)
    compiled = torch.compile(rotary.apply_rotary_emb, fullgraph=True, backend="eager")
    lost = compiled(x, COS, SIN, seqlen_offsets=starts).isnan().flatten(2).any(2)
    assert lost.nonzero().tolist() == [[0, 3]]
    spare = rotary.apply_rotary_emb(torch.randn(30, 3, 8), COS, SIN, cu_seqlens=BOUNDS, max_seqlen=5)
    assert spare.isfinite().all()


@pytest.mark.parametrize("grad", [False, True])
def test_rotary_in_place(grad):
    leaf, d_out = torch.randn(2, 4, 2, 3, 8, requires_grad=grad), torch.randn(2, 4, 3, 8)
    expected, x = turned(leaf[:, :, 0], torch.arange(4)), leaf.clone().unbind(2)[0]
    out = rotary.apply_rotary_emb(x, COS, SIN, inplace=True)
    assert_close((out, x), (expected, expected))
    if grad:
        assert_close(*(torch.autograd.grad(y, leaf, d_out) for y in (out, expected)))


@pytest.mark.parametrize("scale_base", [None, 16])
def test_rotary_embedding(scale_base):
    module, positions = rotary.RotaryEmbedding(6, 100, scale_base=scale_base), torch.arange(2, 6)
    qkv = torch.randn(2, 4, 3, 2, 8, requires_grad=True)
    decay = ((torch.arange(3) / 3 + 0.4) / 1.4) ** ((positions[:, None] - 3) / 16) if scale_base else 1
    q, k, v = qkv.unbind(2)
    expected = torch.stack([turned(q, positions, size=decay), turned(k, positions, size=1 / decay), v], 2)
    with torch.inference_mode():
        assert_close(module(qkv.clone(), seqlen_offset=2), expected)
    actual = module(qkv.clone().flatten(2, 3), seqlen_offset=torch.tensor([2, 2]), num_heads_q=2).view_as(qkv)
    assert_close(*(torch.autograd.grad(x.square().sum(), qkv) for x in (actual, expected)))
    assert_close(module(q.clone(), qkv[:, :, 1:].clone(), 2), (expected[:, :, 0], expected[:, :, 1:]))
    assert not module.state_dict()


def test_a_rotary_embedding_in_half_precision_keeps_distant_positions():
    module, x = rotary.RotaryEmbedding(8), torch.randn(1, 2, 3, 1, 8)
    halved = copy.deepcopy(module).bfloat16()
    assert_close(halved(x.clone(), seqlen_offset=5000), module(x.clone(), seqlen_offset=5000))


def test_what_dinov2_takes_from_xformers():
    x, rows, update, scaling = randn(4, 3, 8), torch.tensor([2, 0]), randn(2, 3, 8), randn(8)
    assert_close(xops.unbind(x, 1), x.unbind(1))
    assert_close(
        xops.index_select_cat([x[:, 0], x[:, 1]], [rows, rows[:1]]).view(3, 8), x[[2, 0, 2], [0, 0, 1]]
    )
    expected = x.clone()
    expected[rows] += 0.5 * scaling * update
    assert_close(xops.scaled_index_add(x, rows, update, scaling, 0.5), expected)

    layer = xops.SwiGLU(8, 5, 7).double()
    (w1, w2), (b1, b2) = layer.w12.weight.chunk(2), layer.w12.bias.chunk(2)
    gate = x @ w1.T + b1
    expected = layer.w3(gate * gate.sigmoid() * (x @ w2.T + b2))
    assert_close(layer(x), expected)
    assert_close(xops.swiglu(x, w1, b1, w2, b2, layer.w3.weight, layer.w3.bias), expected)
    unpacked = xops.SwiGLU(8, 5, bias=False, _pack_weights=False)
    assert list(unpacked.state_dict()) == ["w1.weight", "w2.weight", "w3.weight"]
