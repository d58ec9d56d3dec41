"""What FlashAttention-3's interface adds to flash-attn 2's, against a formula for one sequence."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from attn_dispatch import InputError, UnsupportedError
from attn_dispatch._integrations.imports import flash_attn_3 as fa3
from attn_dispatch._integrations.imports import flash_attn_3_options

from .checks import relative_error
from .test_compat import by_row, formula, randn

FLOAT8 = torch.float8_e4m3fn
each_device = pytest.mark.parametrize(
    ("device", "dtype", "error"),
    [("cpu", torch.float64, 1e-12), pytest.param("cuda", torch.float16, 3e-3, marks=pytest.mark.gpu)],
)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def bounds(lengths, device="cpu"):
    return ints([0, *itertools.accumulate(lengths)], device)


def on(device, dtype, *tensors):
    return [x.to(device, dtype, copy=True) for x in tensors]


def assert_near(actual, expected, error):
    assert actual.shape == expected.shape
    assert relative_error(actual.detach().cpu().double(), expected.detach().double()) < error


def turned(x, positions, angles):
    """Rotate neighbouring dims of (length, heads, dim), as complex numbers."""
    factors = torch.polar(torch.ones_like(angles), angles)[positions, None]
    return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2))) * factors).flatten(2)


@each_device
@pytest.mark.parametrize("packed", [False, True])
def test_used_queries_and_keys(packed, device, dtype, error):
    exact, d_out = randn(3, 3, 7, 2, 64).to(dtype).double().requires_grad_(), randn(3, 7, 2, 64)
    used_q, used_k, expected = [4, 0, 7], [6, 3, 7], torch.zeros_like(d_out)
    for row in (0, 2):
        q, k, v = exact[0, row, : used_q[row]], *exact[1:, row, : used_k[row]]
        expected[row, : used_q[row]] = formula(q, k, v, causal=True)[0]
    gradients = torch.autograd.grad(expected, exact, d_out)[0]

    qkv, d_out = on(device, dtype, exact.detach(), d_out)
    qkv[0, 0, 4:] = qkv[0, 1] = d_out[1] = torch.nan
    sequences = [bounds([7] * 3, device)] * 2 if packed else [None, None]
    used = ints(used_q, device), ints(used_k, device)
    qkv, d_out = (qkv.flatten(1, 2), d_out.flatten(0, 1)) if packed else (qkv, d_out)
    out = fa3.flash_attn_varlen_func(*qkv.requires_grad_(), *sequences, 7, 7, *used, causal=True)
    assert_near(out.reshape_as(expected), expected, error)
    assert_near(torch.autograd.grad(out, qkv, d_out)[0].reshape_as(exact), gradients, error)

    named = dict(
        zip(("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"), (*sequences, *used), strict=True)
    )
    qkv, direct, into = qkv.detach(), torch.empty_like(qkv), torch.empty_like(out)
    out, lse, _, _ = fa3._flash_attn_forward(*qkv, out_=into, **named, causal=True)
    assert out is into
    fa3._flash_attn_backward(d_out, *qkv, out, lse, *sequences, *used, None, None, *direct, is_causal=True)
    assert_near(direct.reshape_as(exact), gradients, error)


def test_used_keys_keep_the_last_query_at_the_last_key():
    q, k, v = randn(3, 1, 6, 2, 8)
    out = fa3._flash_attn_forward(q, k, v, seqused_k=ints([4]), causal=True)[0]
    assert_close(out, by_row(q, k[:, :4], v[:, :4], causal=True)[0])


@each_device
@pytest.mark.parametrize("cache", ["rows", "indexed", "paged"])
@pytest.mark.parametrize(("causal", "own_positions"), [(True, False), (False, True)])
def test_packed_queries_on_a_cache(cache, causal, own_positions, device, dtype, error):
    before, counts, angles = [20, 0, 5], [3, 4, 1], randn(40, 32)
    first = [7, 30, 2] if own_positions else before
    q, new, rows = randn(8, 4, 64), randn(2, 8, 2, 64), randn(2, 3, 32, 2, 64)
    expected, after = [], rows.clone()
    for row, (own_q, (k, v)) in enumerate(zip(q.split(counts), new.split(counts, 1), strict=True)):
        positions, end = torch.arange(len(k)) + first[row], before[row] + len(k)
        after[:, row, before[row] : end] = torch.stack([turned(k, positions, angles), v])
        own_q = turned(own_q, positions if causal else positions[:1], angles)
        expected.append(formula(own_q, *after[:, row, :end], causal=causal))

    options = {"rotary_seqlens": ints(first, device) if own_positions else None, "causal": causal}
    if cache == "indexed":
        rows, after, options["cache_batch_idx"] = rows.flip(1), after.flip(1), ints([2, 1, 0], device)
    elif cache == "paged":
        rows, after = (x.view(2, 6, 16, 2, 64).flip(1) for x in (rows, after))
        options["page_table"] = ints([[5, 4], [3, 2], [1, 0]], device)
    q, new, rows, cos, sin = on(device, dtype, q, new, rows, angles.cos(), angles.sin())
    options |= {"cu_seqlens_q": bounds(counts, device), "max_seqlen_q": 4, "return_softmax_lse": True}
    out, lse, _, _ = fa3.flash_attn_with_kvcache(
        q,
        *rows,
        *new,
        None,
        cos,
        sin,
        ints(before, device),
        cu_seqlens_k_new=bounds(counts, device),
        **options,
    )
    assert_near(rows, after, error)
    assert_near(out, torch.cat([part[0] for part in expected]), error)
    assert_near(lse, torch.cat([part[1] for part in expected], 1), error)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["dense", "packed", "cache"])
@pytest.mark.parametrize("scaled", [False, True])
def test_float8(form, scaled, device):
    q, k, v = (randn(2, 16, heads, 64).to(FLOAT8) for heads in (4, 2, 2))
    descales = torch.rand(3, 2, 2) + 0.5 if scaled else torch.ones(3, 2, 2)
    real = [
        x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, descale in zip((q, k, v), descales, strict=True)
    ]
    expected, options = by_row(*real, causal=True)[0], {"causal": True}
    if scaled:
        options |= dict(zip(("q_descale", "k_descale", "v_descale"), descales.to(device), strict=True))
    q, k, v = on(device, FLOAT8, q, k, v)
    if form == "dense":
        out = fa3.flash_attn_func(q, k, v, **options)
    elif form == "packed":
        sequences = bounds([16, 16], device)
        out = fa3.flash_attn_varlen_func(
            *(x.flatten(0, 1) for x in (q, k, v)), sequences, sequences, 16, 16, **options
        )
    else:
        caches, expected = [x.clone() for x in (k, v)], expected[:, 13:]
        for cache in caches:
            cache.view(torch.uint8)[:, 13:] = 0
        out = fa3.flash_attn_with_kvcache(
            q[:, 13:], *caches, k[:, 13:], v[:, 13:], cache_seqlens=13, **options
        )
        assert torch.equal(caches[0].float(), k.float())
    assert out.dtype == torch.bfloat16
    assert_near(out.reshape_as(expected), expected, 2 * torch.finfo(torch.bfloat16).eps)


def test_descales_are_for_float8_alone():
    q, k, v = randn(3, 2, 5, 2, 8)
    assert_close(fa3.flash_attn_func(q, k, v, v_descale=torch.full((2, 2), 3.0)), by_row(q, k, v)[0])


@each_device
@pytest.mark.parametrize("one_cache", [False, True])
def test_qv(one_cache, device, dtype, error):
    q, qv, latent = randn(2, 1, 16, 64), randn(2, 1, 16, 512), randn(2, 40, 1, 576)
    v, k = latent[:, :33].split([512, 64], 3)
    bias = torch.einsum("bqhd,bkd->bhqk", qv, v[:, :, 0]) / 24
    expected = torch.stack([formula(q[i], k[i], v[i], 1 / 24, bias=bias[i])[0] for i in range(2)])
    q, qv, latent = on(device, dtype, q, qv, latent)
    v, k = (x if one_cache else x.contiguous() for x in latent.split([512, 64], 3))
    assert_near(fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=33), expected, error)
    assert_near(fa3.flash_attn_func(q, k[:, :33], v[:, :33], qv=qv), expected, error)
    assert (flash_attn_3_options._side_by_side(v, k).data_ptr() == latent.data_ptr()) == one_cache


@pytest.mark.parametrize("causal", [False, True])
def test_attention_chunk(causal):
    q, k, v = randn(1, 7, 2, 8), *randn(2, 1, 12, 2, 8)
    apart = torch.arange(3, 10)[:, None] // 4 != torch.arange(10) // 4
    bias = torch.zeros(7, 10).masked_fill(apart, -torch.inf)
    expected = by_row(q, k[:, 2:], v[:, 2:], causal=causal, bias=bias)[0]
    assert_close(fa3.flash_attn_func(q, k[:, 2:], v[:, 2:], causal=causal, attention_chunk=4), expected)
    padded = fa3.flash_attn_with_kvcache(q, k, v, cache_leftpad=ints([2]), causal=causal, attention_chunk=4)
    assert_close(padded, expected)


def test_combine():
    q, k, v = randn(3, 2, 6, 4, 8)
    parts = [by_row(q, *half) for half in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    assert_close([out, lse.mT], by_row(q, k, v))


def test_compiled():
    def step(q, k, v, used, sequences, descale):
        out = fa3.flash_attn_varlen_func(q, k, v, sequences, sequences, 4, 4, used, causal=True)
        caches = [x.view(2, 4, 2, 8).to(FLOAT8) for x in (k, v)]
        packing = {"cu_seqlens_q": sequences, "max_seqlen_q": 4, "k_descale": descale}
        return out, fa3.flash_attn_with_kvcache(q.to(FLOAT8), *caches, cache_seqlens=used, **packing)

    arguments = *torch.randn(3, 8, 2, 8), ints([3, 2]), bounds([4, 4]), torch.rand(2, 2)
    assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments), step(*arguments))


def test_bad_input():
    q, eight_bit = randn(2, 4, 2, 8), randn(2, 4, 2, 8).to(FLOAT8)
    with pytest.raises(InputError, match=r"k_descale: expected shape \(2, 2\)"):
        fa3.flash_attn_func(eight_bit, eight_bit, eight_bit, k_descale=torch.ones(2))
    with pytest.raises(InputError, match="qv: expected shape"):
        fa3.flash_attn_func(q, q, q, qv=q[:, :3])
    with pytest.raises(InputError, match=r"seqused_q: expected shape \(2,\)"):
        fa3._flash_attn_forward(q, q, q, seqused_q=ints([1]))
    with pytest.raises(InputError, match="q: expected rank 3"):
        fa3.flash_attn_with_kvcache(q, q, q, cu_seqlens_q=bounds([4, 4]))
    with pytest.raises(UnsupportedError, match="both cu_seqlens_q and cu_seqlens_k"):
        fa3._flash_attn_forward(q, q[0], q[0], cu_seqlens_k=bounds([2, 2]))
