"""`max_seqlen_q` and `max_seqlen_k` are hints, and packed memory follows the tokens."""

import gc

import pytest
import torch

from attn_dispatch import configure
from attn_dispatch._contract.reference import reference, run

from ..support.cases import F32, packed
from ..support.unchecked import unchecked_indices

LENGTHS = [9, 150, 12]
HINTS = [{"max_seqlen_q": 16, "max_seqlen_k": 16}, {"max_seqlen_q": 16}, {"max_seqlen_k": 140}]


def right_rows(result, expected):
    return (result.float().cpu() - expected).norm(dim=-1) <= 0.03 * expected.norm(dim=-1) + 0.05


@pytest.mark.parametrize("hints", HINTS, ids=str)
def test_too_small_gives_the_right_rows_or_nan(target, hints):
    arguments = target.fitted(packed(LENGTHS, LENGTHS, 2, tail=3) | {"causal": True})
    d_out = torch.randn_like(arguments["q"])
    with unchecked_indices():  # On the CPU the hint would be an error, so the CPU stands in for a GPU.
        local = target.require(arguments | hints)
        results = run(target.attention, local, d_out.to(target.device), None)
    expected = run(lambda **given: reference(F32, **given), arguments, d_out, None)
    for name, result in results.items():
        is_right = right_rows(result, expected[name])
        assert (is_right | result.isnan().all(-1).cpu()).all(), name
        assert is_right[: LENGTHS[0]].all(), name
        assert is_right[sum(LENGTHS) :].all(), name


def test_too_small_under_batch_invariance(target):
    arguments = target.fitted(packed([1, 2, 1], [9, 700, 12], 2, grad=False) | {"causal": True})
    expected = reference(F32, **arguments)[0]
    with unchecked_indices(), configure(batch_invariant=True):
        out = target.attention(**target.require(arguments | {"max_seqlen_q": 2, "max_seqlen_k": 16}))
    assert (right_rows(out, expected) | out.isnan().all(-1).cpu()).all()


def peak_bytes(device, function):
    if device == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def test_training_on_many_short_sequences_takes_memory_that_follows_the_tokens(target):
    if target.backend == "auto" and target.device == "cpu":
        pytest.skip("math serves it")
    lengths = [128] + [1] * (600 if target.device == "cuda" else 100)
    arguments = target.require(packed(lengths, lengths, 1) | {"max_seqlen_q": 128, "max_seqlen_k": 128})
    d_out = torch.ones_like(arguments["q"])

    def train():
        run(target.attention, arguments, d_out, None)

    train()  # A kernel's first use is checked, which takes memory of its own.
    # A tile of 64 rows of float32 for each sequence would be over 50 times the size of q.
    assert (
        0 < peak_bytes(target.device, train) < 40 * arguments["q"].nbytes + 2**20 * (target.device == "cuda")
    )
