"""Half-precision gradients stay accurate when K and V have large means, as projection biases give them.

A backward pass that takes delta from the rounded output leaves a residue in each row of dS, and dQ multiplies
it by the mean of K. The yardstick is eager attention wholly in the inputs' dtype, its softmax included.
"""

import functools
from unittest import mock

import pytest
import torch

from attn_dispatch._contract.reference import reference, run
from attn_dispatch._execution.gather import gather
from attn_dispatch._execution.route_cache import find_route
from attn_dispatch._selection.pins import pin
from attn_dispatch._selection.settings import active_number

from ..support.cases import BF16, F16, F64, packed, qkv, randn
from ..support.targets import TARGETS, emulated, moved, on_targets

CAUSAL = {"causal": True}


def biased(arguments, channels=8, mean=30):
    arguments["k"].detach()[..., :channels] += mean
    arguments["v"].detach().add_(3)
    return arguments


def with_nan_padding():
    arguments = biased(qkv(2, 2, 64, 160)) | {"kv_lens": torch.tensor([160, 70])}
    for name in "kv":
        arguments[name].detach()[1, :, 70:] = torch.nan
    return arguments


def with_masked_zeros():
    arguments = biased(qkv(1, 2, 64, 160)) | {"mask": torch.arange(160).view(1, 1, 1, -1) % 3 > 0}
    arguments["k"].detach()[:, :, ::3] = 0
    return arguments


CASES = {
    "causal": lambda: biased(qkv(1, 2, 512)) | CAUSAL,
    "float16": lambda: biased(qkv(1, 4, 64, 192, kv_heads=2, dtype=F16)),
    "a small mean in every channel": lambda: biased(qkv(1, 2, 64, 256), 64, 1),
    "49 tokens": lambda: biased(qkv(2, 2, 49, dim=32)),
    "197 tokens": lambda: biased(qkv(1, 2, 197)),
    "few queries": lambda: biased(qkv(2, 4, 4, 300, kv_heads=2)),
    "wide heads": lambda: biased(qkv(1, 1, 64, 130, 320)),
    "window": lambda: biased(qkv(1, 2, 64, 192)) | CAUSAL | {"window": (90, 0)},
    "padded": with_nan_padding,
    "masked": with_masked_zeros,
    "packed": lambda: biased(packed([130, 70], [130, 70], 2)) | CAUSAL,
    "bias": lambda: biased(qkv(1, 2, 64, 192)) | {"bias": randn(1, 2, 64, 192)},
    "a bias for each key": lambda: biased(qkv(1, 2, 64, 192)) | {"bias": randn(1, 2, 1, 192)},
    "sinks": lambda: (
        biased(qkv(1, 2, 64, 192)) | {"sinks": torch.tensor([-9.0, 4.0], dtype=BF16, requires_grad=True)}
    ),
    "lse": lambda: biased(qkv(1, 2, 64, 192)) | {"return_lse": True},
    "sinks and lse": lambda: CASES["sinks"]() | {"return_lse": True},
    "softcap": lambda: biased(qkv(1, 2, 64, 192)) | {"softcap": 50.0},
}


def is_gpu_library(target):
    return target.device == "cuda" and target.backend in ("sdpa", "cudnn", "xformers", "fa4")


def eager_attention(**arguments):
    dtype = arguments["q"].dtype

    def finish(terms):
        weights = terms.scores.to(dtype).softmax(-1)[..., :-1]
        return (weights.float() @ terms.v.float()).to(dtype), terms.lse

    return reference(dtype, **arguments, finish=finish)


def errors(target, arguments, rows=slice(None)):
    """Return each gradient's error against float64, with that of eager attention in the same dtype."""
    arguments = target.fitted(arguments)
    local = target.require(arguments)
    d_out = torch.randn_like(arguments["q"])
    d_lse = torch.randn(d_out.shape[:3]) if "return_lse" in arguments else None
    actual = run(target.attention, local, **moved({"d_out": d_out, "d_lse": d_lse}, target.device))
    eager = run(eager_attention, arguments, d_out, d_lse)
    wide = {n: x.detach().double().requires_grad_() for n, x in arguments.items() if f"d_{n}" in eager}
    exact = run(lambda **given: reference(F64, **given), arguments | wide, d_out, d_lse)
    return {
        name: [float((result[name].cpu() - exact[name])[rows].norm()) for result in (actual, eager)]
        for name in exact
        if name.startswith("d_")
    }


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_within_twice_eagers_error(target, case):
    if (target.backend, case) == ("fa4", "softcap"):
        pytest.skip("only forcing it sends such a call to fa4")
    found = errors(target, CASES[case]())
    assert all(error <= 2 * eager for error, eager in found.values()), found


@on_targets(t for t in TARGETS if not is_gpu_library(t))
@pytest.mark.parametrize(("dtype", "window"), [(BF16, None), (BF16, (30, 0)), (F16, None)], ids=str)
def test_a_mean_that_turns_with_the_position(target, dtype, window):
    """RoPE does this to a projection's bias. Subtracting one mean, as GPU libraries must, does not help."""
    arguments = biased(qkv(1, 2, 192, dtype=dtype), 0) | CAUSAL | {"window": window}
    angles = torch.arange(192)[:, None] / 30
    arguments["k"].detach()[..., :8] += 30 * torch.cat([angles.cos(), angles.sin()], 1).repeat(1, 4)
    found = errors(target, arguments)
    assert all(error <= 2 * eager for error, eager in found.values()), found


@on_targets(t for t in TARGETS if t.name == "sdpa-cpu")
@pytest.mark.parametrize("q_len", [1, 40])
def test_a_compiled_graph_gives_the_same_gradients(target, q_len):
    arguments = biased(qkv(2, 2, q_len, 70, 20))
    d_out = torch.randn_like(arguments["q"])
    compiled = torch.compile(target.attention, backend="aot_eager", fullgraph=True)
    results = [run(attend, arguments, d_out, None) for attend in (compiled, target.attention)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_sequence_that_does_not_share_the_mean(target):
    """Subtracting the mean of all keys would harm it."""
    arguments = packed([50, 150], [50, 150], 2)
    arguments["k"].detach()[50:, :, :8] += 60
    found = errors(target, arguments, slice(50))
    assert all(error <= 2 * eager for error, eager in found.values()), found


@on_targets(t for t in TARGETS if is_gpu_library(t))
def test_keys_without_a_mean_keep_their_bits(target):
    arguments = target.require(qkv(2, 2, 128))
    d_out = torch.randn_like(arguments["q"])
    results = run(target.attention, arguments, d_out, None)
    with mock.patch("attn_dispatch.backends._safeguards.can_center", return_value=False):
        # Another scale, equal in float32, makes another plan.
        uncentered = run(target.attention, arguments | {"scale": 0.125 + 1e-12}, d_out, None)
    assert torch.equal(results["d_k"], uncentered["d_k"])
    assert torch.equal(results["d_v"], uncentered["d_v"])


def test_a_trained_table_is_within_twice_eagers_error(target):
    """Each of its entries sums most of a row of dS, as the far buckets of a relative bias do."""
    arguments = target.fitted(biased(qkv(1, 2, 128, 192, dtype=BF16)))
    d_out = torch.randn_like(arguments["q"])

    def options(table):
        return {"score_mod": lambda score, b, h, p, j: score + table[h, p, (j >= 4).long()], "q_offset": 0}

    def gradient(attend, device, dtype):
        leaf = torch.zeros(2, 128, 2, device=device, dtype=dtype, requires_grad=True)
        out = attend(leaf)
        return torch.autograd.grad(out, leaf, d_out.to(out))[0].cpu()

    def with_a_bias(attend):
        buckets = (torch.arange(192) >= 4).long()
        return lambda leaf: attend(**arguments, bias=leaf[None, :, :, buckets])[0]

    def by_target(leaf):
        return target.attention(**target.require(arguments | options(leaf)))

    actual = gradient(by_target, target.device, torch.float32)
    eager = gradient(with_a_bias(eager_attention), "cpu", torch.float32)
    exact = gradient(with_a_bias(functools.partial(reference, F64)), "cpu", F64)
    assert (actual - exact).norm() <= 2 * (eager - exact).norm()


@on_targets(t for t in TARGETS if ("flash" in t.name or "fp32" in t.name) and not t.short)
@pytest.mark.parametrize(("kv_len", "dim", "dtype", "gain"), [(90, 72, BF16, 10), (2100, 264, F16, 100)])
def test_the_saved_bits_undo_the_outputs_rounding(target, kv_len, dim, dtype, gain):
    """With equal scores the weights are exact, so only the output is rounded. Long rows keep more bits."""
    arguments = qkv(1, 2, 20, kv_len, dim, dtype=dtype)
    arguments["q"].detach().zero_()
    q, k, v = target.require(biased(arguments)).values()
    tensors, options = gather(q, k, v, {"backend": target.backend})
    route = find_route(tensors, options, active_number())
    out, _, saved, _ = route.run(tensors)
    exact = v.detach().double().mean(2, keepdim=True)
    assert gain * (route.own_plan.unrounded(out, saved) - exact).norm() < (out - exact).norm()


@on_targets([emulated("flash", 90), *(t for t in TARGETS if t.name == "flash-cuda")])
@pytest.mark.parametrize("dim", [264, 512])
def test_so_do_those_of_wide_heads_with_lists(target, dim):
    arguments, keys = qkv(1, 40, 3, 90, dim, kv_heads=1), torch.randperm(90)[:70]
    arguments["q"].detach().zero_()
    q, k, v, lists = target.require(biased(arguments) | {"kv_indices": keys.repeat(1, 1, 3, 1)}).values()
    with pin("wide/wgmma num_splits=1"):
        tensors, options = gather(q, k, v, {"backend": target.backend, "kv_indices": lists})
        route = find_route(tensors, options, active_number())
        out, _, saved, _ = route.run(tensors)
    exact = v.detach()[:, :, keys].double().mean(2, keepdim=True)
    no_tie = (exact * 64 % 1 - 0.5).abs() > 1e-4  # The outputs lie between 2 and 4.
    assert 10 * ((route.own_plan.unrounded(out, saved) - exact) * no_tie).norm() < (out - exact).norm()
