"""How calls are put to FlashAttention-4, checked on the CPU with a stand-in that has its conventions."""

from itertools import pairwise

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.device import absent_gpu
from attn_dispatch._execution import route
from attn_dispatch.backends import fa4
from attn_dispatch.backends.fa4 import library

from ..contract import test_key_mean, test_max_seqlen, test_unseen_keys
from ..core.conftest import fresh  # noqa: F401
from ..support.cases import BF16, F16, OptionSet, packed, qkv
from ..support.targets import Target


def sequences(q, k, cu_seqlens_q=None, cu_seqlens_k=None, seqused_k=None, **_):
    """Yield indices of each sequence's queries, keys and statistics."""
    if cu_seqlens_q is not None:
        for queries, keys in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
            yield slice(*queries), slice(*keys), (slice(None), slice(*queries))
    else:
        for row in range(len(q)):
            yield row, (row, slice(None if seqused_k is None else seqused_k[row])), row


def scores_of(q, k, *, softmax_scale, softcap, window_size_left, window_size_right, **_):
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)) * softmax_scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    for side, distance in ((window_size_left, -ahead), (window_size_right, ahead)):
        if side is not None:
            assert 0 <= side < 2**31
            scores = scores.masked_fill(distance > side, -torch.inf)
    return scores


def weighted(weights, v):
    return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(len(weights) // v.shape[1], 1))


def attend(q, k, v, sink, **options):
    alone = torch.full((q.shape[1],), -1e30) if sink is None else sink
    scores = torch.cat([scores_of(q, k, **options), alone[:, None, None].expand(-1, len(q), 1)], -1)
    lse = scores.logsumexp(-1)
    return weighted(scores.softmax(-1)[..., :-1], v), lse.masked_fill(lse < -1e29, -torch.inf)


def forward(q, k, v, *, out, lse, learnable_sink, **options):
    assert v.isfinite().all(), "a kernel multiplies the values past a sequence's end by 0"
    learnable_sink = None if learnable_sink is None else learnable_sink.nan_to_num()
    out.fill_(torch.nan)
    lse = torch.empty(*q.shape[:-3], q.shape[-2], q.shape[-3]) if lse is None else lse.fill_(torch.nan)
    for queries, keys, rows in sequences(q, k, **options):
        inputs = q[queries].float(), k[keys].float(), v[keys].float()
        out[queries], lse[rows] = attend(*inputs, learnable_sink, **options)


def backward(q, k, v, out, d_out, lse, *, dlse, learnable_sink, **options):
    """Like the kernel, this takes the probabilities from the given LSE, and delta from the rounded output."""
    assert k.dtype == q.dtype
    grads = [torch.full_like(x, torch.nan) for x in (q, k, v)]
    delta = (out.float() * d_out).sum(-1).mT - (0 if dlse is None else dlse)
    for queries, keys, rows in sequences(q, k, **options):
        inputs = [x.float().requires_grad_() for x in (q[queries], k[keys], v[keys])]
        with torch.enable_grad():
            weights = (scores_of(*inputs[:2], **options) - lse[rows].nan_to_num(neginf=0)[..., None]).exp()
            results = [weighted(weights, inputs[2]), weights.sum(-1)]
        torch.autograd.backward(results, [d_out[queries].float(), -delta[rows]])
        for grad, at, x in zip(grads, (queries, keys, keys), inputs, strict=True):
            grad[at] = x.grad.to(grad.dtype)
    if learnable_sink is None:
        return grads
    return [*grads, -((learnable_sink[:, None] - lse).exp() * delta).sum((0, 2))]


@pytest.fixture
def installed(fresh, monkeypatch):  # noqa: F811
    monkeypatch.setattr(library, "load", lambda: library.Library(forward, backward))
    attn_dispatch.configure(on_error="raise")


@pytest.fixture
def target(installed, monkeypatch):
    monkeypatch.setattr(route, "describe_device", lambda *_: absent_gpu(90))
    monkeypatch.setattr(fa4.BACKEND, "_compiled", set())
    return Target("fa4-cpu", "fa4", "cpu")


@pytest.mark.parametrize(
    "mix",
    [
        OptionSet(BF16, 64, "causal gqa lse"),
        OptionSet(F16, 40, "window offset softcap"),
        OptionSet(F16, 32, "top_left window"),
        OptionSet(BF16, 32, "lens causal sinks lse"),
        OptionSet(BF16, 32, "packed causal window gqa lse"),
        OptionSet(F16, 192, "packed", value_dim=128),
    ],
    ids=str,
)
def test_matches_float64(target, mix):
    assert len(target.compare_options(mix, examples=6)) < 6


@pytest.mark.parametrize(
    "case",
    ["window", "top left", "window and kv_lens", "one query", "packed window", "packed without queries"],
)
def test_nan_in_unseen_keys(target, case):
    test_unseen_keys.compare_with_nan(target, test_unseen_keys.CASES[case]())


@pytest.mark.parametrize("case", ["causal", "float16", "padded", "packed", "sinks", "lse", "sinks and lse"])
def test_large_key_mean(target, case):
    test_key_mean.test_gradients_are_within_twice_eagers_error(target, case)


def test_keys_without_a_mean_keep_their_bits(target):
    test_key_mean.test_keys_without_a_mean_keep_their_bits(target)


def test_a_sequence_that_does_not_share_the_mean(target):
    test_key_mean.test_a_sequence_that_does_not_share_the_mean(target)


@pytest.mark.parametrize("hints", test_max_seqlen.HINTS, ids=str)
def test_max_seqlen_too_small(target, hints):
    test_max_seqlen.test_too_small_gives_the_right_rows_or_nan(target, hints)


def test_nan_past_the_lengths_is_never_read(target):
    arguments = qkv(2, 2, 9, 20) | {"kv_lens": torch.tensor([20, 7])}
    for name in "kv":
        arguments[name].detach()[1, :, 7:] = torch.nan
    target.compare(arguments)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_bad_value_shows_in_its_own_sequence_and_head_alone(target, value):
    arguments = packed([4, 5], [4, 5], grad=False, tail=2)
    arguments["v"][4, 1, 3] = arguments["v"][9:] = value
    expected = torch.zeros(11, 4, dtype=torch.bool)
    expected[4:9, 1] = True
    assert torch.equal(target.attention(**arguments).isnan().any(-1), expected)


def test_a_nan_sink_shows_in_its_head(target):
    out = target.attention(**qkv(1, 2, 8, grad=False), sinks=torch.tensor([0, torch.nan]))
    assert out.isnan().float().mean((0, 2, 3)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"v": torch.ones(9, 4, 96, dtype=BF16)}, "over the head dim"),
        ({"kv_lens": torch.tensor([2, 3])}, "both"),
    ],
)
def test_declines_what_it_would_get_wrong(target, changes, reason):
    assert reason in target.refusal(packed([4, 5], [4, 5], grad=False) | changes)


def test_a_backward_pass_that_does_not_compile_falls_back_in_time(target, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: library.Library(forward, None))
    arguments = qkv(1, 2, 8)
    with (
        attn_dispatch.configure(priority=["fa4"], disable=["flash", "fp32", "sdpa"], on_error="fallback"),
        pytest.warns(RuntimeWarning, match="fa4"),
    ):
        out = attn_dispatch.attention(**arguments)
    assert attn_dispatch.stats()["fa4"].calls == 0
    out.sum().backward()
    assert arguments["q"].grad.isfinite().all()


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("settings", "length", "backend"),
    [
        ({"arch": "sm_100"}, 4096, "fa4"),
        ({"arch": "sm_103"}, 512, "fa4"),
        ({"arch": "sm_100"}, 128, "flash"),
        ({"arch": "sm_90"}, 4096, "flash"),
        ({"arch": "sm_120"}, 4096, "flash"),
        ({"arch": "sm_100", "no_flash_attn": True}, 4096, "fp32"),
    ],
    ids=str,
)
def test_it_is_first_for_long_calls_on_data_centre_blackwell(settings, length, backend):
    q = torch.empty(2, 4, length, 128, dtype=BF16, device="meta")
    with attn_dispatch.configure(**settings):
        assert attn_dispatch.explain(q, q, q, softcap=30.0).backend == backend


@pytest.mark.usefixtures("installed")
def test_softcap_training_is_left_to_kernels_with_an_exact_delta():
    q = torch.empty(2, 4, 4096, 128, dtype=BF16, device="meta", requires_grad=True)
    with attn_dispatch.configure(arch="sm_100"):
        assert [attn_dispatch.explain(q, q, q, softcap=cap).backend for cap in (30.0, 0)] == ["flash", "fa4"]
