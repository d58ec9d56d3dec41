"""Backward passes that a program calls by itself use its output and LSE, and run no forward pass."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch
from attn_dispatch import InputError, UnsupportedError
from attn_dispatch._execution.route import Route
from attn_dispatch._integrations.imports import flash_attn_3 as fa3
from attn_dispatch._integrations.imports import passes

from .checks import relative_error
from .test_compat import by_row, randn

no_forward_pass = mock.patch.object(Route, "run", mock.Mock(side_effect=AssertionError("a forward pass ran")))


@pytest.mark.parametrize("packed", [False, True])
def test_a_block_of_a_ring(target, packed):
    """The second block of keys is causal and shorter than the queries, so some queries see none of it."""
    dtype = torch.float32 if "fp32" in target.backend else torch.float16
    q, kv, d_out = (randn(*x).to(dtype).double() for x in ((2, 40, 4, 64), (2, 2, 80, 2, 64), (2, 40, 4, 64)))
    q.requires_grad_()
    for keys, causal in ((slice(48), False), (slice(48, 80), True)):
        ahead = torch.arange(80) - torch.arange(40, 80)[:, None]
        bias = torch.zeros(40, 80).masked_fill((ahead > 0) & (torch.arange(80) >= 48), -torch.inf)
        # A gradient of the bias, which is that of the scores, gives this block's share of q's gradient.
        bias = bias.double().expand(2, 4, -1, -1).clone().requires_grad_()
        rows = [by_row(q[i, None], *kv.requires_grad_()[:, i, None], bias=bias[i]) for i in range(2)]
        out, lse = (torch.cat(x) for x in zip(*rows, strict=True))
        d_scores, d_kv = torch.autograd.grad(out, (bias, kv), d_out)
        d_q = torch.einsum("bhqk,bkhd->bqhd", d_scores[..., keys], kv[0, :, keys].repeat_interleave(2, 2)) / 8

        given = [x.detach().to(target.device, dtype) for x in (d_out, q, *kv[:, :, keys], out)]
        lse, sequences = lse.detach().to(target.device, torch.float32), {}
        if packed:
            steps = torch.arange(3, dtype=torch.int32, device=target.device)
            sequences = {"cu_seqlens_q": steps * 40, "cu_seqlens_k": steps * given[2].shape[1]}
            given, lse = [x.flatten(0, 1) for x in given], lse.transpose(0, 1).flatten(1)
        into = {name: torch.empty_like(x) for name, x in zip(("dq", "dk", "dv"), given[1:], strict=False)}
        with attn_dispatch.configure(backend=target.backend), no_forward_pass:
            try:
                fa3._flash_attn_backward(*given, lse, **sequences, **into, is_causal=causal)
            except UnsupportedError as error:
                if target.backend not in ("sdpa", "cudnn", "fa4", "xformers"):
                    raise
                pytest.skip(str(error))
        for actual, expected in zip(into.values(), (d_q, *d_kv[:, :, keys]), strict=True):
            difference = relative_error(actual.cpu().double().reshape_as(expected), expected.detach())
            assert difference < (1e-5 if dtype == torch.float32 else 2e-3)


def backward(d_out, q, k, v, out, lse, softcap=0.0):
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    options = 0.0, q.shape[-1] ** -0.5, True, -1, -1, softcap, None, False
    passes.flash_attn_backward(d_out, q, k, v, out, lse, *gradients, *options)
    return gradients


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_query_with_no_keys_may_have_either_infinite_lse(softcap, compiled):
    inputs = [randn(2, length, 2, 8).requires_grad_() for length in (6, 4, 4)]
    out, lse = attn_dispatch.compat.flash_attn_func(
        *inputs, causal=True, softcap=softcap, return_attn_probs=True
    )[:2]
    d_out = randn(*out.shape)
    expected = torch.autograd.grad(out, inputs, d_out)
    function = torch.compile(backward, fullgraph=True, backend="aot_eager") if compiled else backward
    for given in (lse, lse.nan_to_num(neginf=torch.inf)):
        with no_forward_pass, torch.no_grad():
            assert_close(function(d_out, *inputs, out, given, softcap), expected)


def test_xformers_gives_each_copy_of_an_expanded_key_its_gradient():
    q, d_out = randn(2, 2, 5, 2, 3, 8)
    inputs = [x.requires_grad_() for x in (q, *randn(2, 2, 5, 2, 1, 8).expand(-1, -1, -1, -1, 3, -1))]
    expected = torch.autograd.grad(attn_dispatch.compat.memory_efficient_attention(*inputs), inputs, d_out)
    results = attn_dispatch.compat.memory_efficient_attention_forward_requires_grad(*inputs)
    with no_forward_pass:
        assert_close(passes.memory_efficient_attention_backward(d_out, *results, *inputs), expected)


def test_results_of_another_shape_are_refused():
    x = randn(2, 6, 4, 8)
    with pytest.raises(InputError, match=r"softmax_lse: expected shape \(2, 4, 6\)"):
        backward(x, x, x, x, x, randn(2, 6, 4))
    with pytest.raises(InputError, match="dout: expected shape"):
        backward(x[:1], x, x, x, x, randn(2, 4, 6))
