"""The drop-ins under autocast, the `precision` setting and torch.compile."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch
from attn_dispatch import compat
from attn_dispatch._execution.route import Route
from attn_dispatch._integrations.imports import flash_attn_3 as fa3
from attn_dispatch._integrations.imports import padding, passes, rotary
from attn_dispatch.compat._sage import sageattn_varlen

BOUNDS = torch.tensor([0, 2, 6], dtype=torch.int32)
PASS = 0.0, 0.3, False, -1, -1, 0.0, None, False


def appending(q, k, v):
    k_cache, v_cache = (torch.zeros_like(x) for x in (k, v))
    return compat.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0)


def direct_backward(q, k, v):
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    passes.flash_attn_backward(q, q, k, v, *passes.flash_attn_forward(q, k, v, *PASS)[:2], *gradients, *PASS)
    return gradients[0]


FUNCTIONS = {
    "flash_attn": compat.flash_attn_func,
    "varlen": lambda q, k, v: compat.flash_attn_varlen_func(q[0], k[0], v[0], BOUNDS, BOUNDS, 4, 4),
    "kvcache": appending,
    "backward": direct_backward,
    "flash_attn_3": fa3.flash_attn_func,
    "qv": lambda q, k, v: fa3.flash_attn_func(q, k, v, qv=q / 1e5),
    "rotary": lambda q, k, v: rotary.RotaryEmbedding(8)(q.clone(), v[:, :, :, None].clone())[1],
    "xformers": compat.memory_efficient_attention,
    "xformers_lse": lambda *qkv: compat.memory_efficient_attention_forward_requires_grad(*qkv)[0],
    "sageattn": compat.sageattn,
    "sageattn_varlen": lambda q, k, v: sageattn_varlen(q[0], k[0], v[0], BOUNDS, BOUNDS, 4, 4),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_autocast_leaves_alone_what_the_original_takes(name):
    q, k, v = torch.randn(3, 1, 6, 2, 8).bfloat16()
    expected = FUNCTIONS[name](q, k, v * 1e5)
    with torch.autocast("cpu", torch.float16):
        assert_close(FUNCTIONS[name](q, k, v * 1e5), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_3", "xformers", "sageattn"])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_what_the_original_rejects(name, compiled):
    torch.compiler.reset()
    q, function = torch.randn(1, 6, 2, 8), FUNCTIONS[name]
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    with torch.autocast("cpu", torch.float16):
        assert function(q, q, q).dtype == (torch.float32 if name == "xformers" else torch.float16)
        mixed = function(q, q, (q * 1e5).bfloat16())
    assert mixed.dtype == torch.bfloat16
    assert mixed.isfinite().all()


def test_autocast_casts_new_tokens_to_their_cache():
    tokens, caches = torch.randn(3, 1, 2, 2, 8), torch.zeros(2, 1, 4, 2, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.float16):
        out = compat.flash_attn_with_kvcache(tokens[0], *caches, *tokens[1:], cache_seqlens=0)
    assert_close(out, compat.flash_attn_func(*tokens.bfloat16()))


@pytest.mark.parametrize("compiled", [False, True])
def test_sageattn_is_8_bit_unless_exact_is_set(compiled, monkeypatch):
    seen, run = [], Route.run
    monkeypatch.setattr(Route, "run", lambda route, *rest: seen.append(route.call) or run(route, *rest))
    sageattn = (
        torch.compile(compat.sageattn, fullgraph=True, backend="eager") if compiled else compat.sageattn
    )

    def is_8_bit():
        sageattn(*torch.randn(3, 1, 2, 6, 8))
        return "8bit" in seen[-1].features

    assert is_8_bit()
    with attn_dispatch.configure(precision="exact"):
        assert not is_8_bit()
        with attn_dispatch.configure(precision="8bit"):
            assert is_8_bit()
        assert not is_8_bit()
    assert is_8_bit()


@pytest.mark.parametrize("source", ["variable", "file"])
def test_sageattn_follows_a_precision_from_outside(source, tmp_path):
    (tmp_path / "settings.toml").write_text('precision = "exact"')
    name, value = ("PRECISION", "exact") if source == "variable" else ("CONFIG", tmp_path / "settings.toml")
    environment = os.environ | {f"ATTN_DISPATCH_{name}": str(value), "ATTN_DISPATCH_LOG": "debug"}
    code = "import torch; from attn_dispatch.compat import sageattn; sageattn(*torch.ones(3, 1, 2, 6, 8))"
    log = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True).stderr
    assert "serves" in log
    assert "8bit" not in log


def unpadded(x, mask, cos):
    tokens, indices, bounds, longest, _ = padding.unpad_input(x, mask)
    again = bounds.diff().max().item()
    packing, q = (
        (bounds, bounds, longest, again),
        rotary.apply_rotary_emb(tokens, cos, cos, False, False, 0, bounds, longest),
    )
    out = (
        compat.flash_attn_varlen_func(q, tokens, tokens, *packing, causal=True)
        + compat.flash_attn_varlen_qkvpacked_func(torch.stack([q, tokens, tokens], 1), bounds, again)
        + fa3.flash_attn_varlen_func(q, tokens, tokens, *packing)
        + sageattn_varlen(q, tokens, tokens, *packing)
    )
    return padding.pad_input(out, indices, *mask.shape)


def test_a_longest_length_that_is_read_from_a_tensor_needs_one_graph():
    torch.compiler.reset()
    x, cos = torch.randn(2, 6, 2, 8, requires_grad=True), torch.randn(6, 4)
    compiled = torch.compile(unpadded, fullgraph=True, backend="aot_eager")
    # Newer releases of torch imply the first two with fullgraph=True.
    settings = "capture_scalar_outputs", "capture_dynamic_output_shape_ops", "error_on_recompile"
    with torch._dynamo.config.patch(dict.fromkeys(settings, True)):
        for lengths in ([3, 6], [5, 1]):
            mask = torch.arange(6) < torch.tensor(lengths)[:, None]
            outs = compiled(x, mask, cos), unpadded(x, mask, cos)
            assert_close(*[(out, *torch.autograd.grad(out.square().sum(), x)) for out in outs])


@pytest.mark.parametrize("lengths", [3, [3, 5]])
@pytest.mark.parametrize("paged", [False, True])
def test_a_decoding_step_needs_one_graph(lengths, paged):
    torch.compiler.reset()
    (q, k, v), caches, cos = torch.randn(3, 2, 1, 2, 8), torch.randn(2, 2, 8, 2, 8), torch.randn(8, 4)
    lengths = lengths if isinstance(lengths, int) else torch.tensor(lengths)
    table, results = torch.tensor([[1], [0]]) if paged else None, []
    compiled = torch.compile(compat.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    for function in (compiled, compat.flash_attn_with_kvcache):
        own = [cache.clone() for cache in caches]
        results.append((function(q, *own, k, v, cos, cos, lengths, block_table=table, causal=True), own))
    assert_close(*results)
