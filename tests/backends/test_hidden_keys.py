"""On the CPU, work and memory follow the keys that queries can see. These tests count, and time nothing."""

import gc
import math

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.reference import run

from ..support.cases import F32, boundaries, packed, paged, qkv, quantized
from ..support.targets import TARGETS, moved, on_targets

LENGTH = 1024
KEYS = torch.arange(LENGTH)
WINDOW = {"causal": True, "window": (31, 0)}
on_cpu = pytest.mark.parametrize(
    "target", [t for t in TARGETS if t.name in ("math-cpu", "sdpa-cpu")], ids=lambda t: t.name, indirect=True
)


def rows(*values):
    return torch.tensor(values)


# Each leaves under a tenth of the scores visible.
SPARSE = {
    "window": WINDOW,
    "window and kv_lens": WINDOW | {"kv_lens": rows(LENGTH, 700)},
    "window and offsets": WINDOW | {"q_offset": rows(-300, 500)},
    "window and ALiBi": WINDOW | {"alibi_slopes": torch.rand(2, 1)},
    "causal from far back": {"causal": True, "q_offset": rows(-800, -900)},
    "kv_lens": {"kv_lens": rows(150, 0)},
    "kv_starts": {"kv_starts": rows(900, 1000)},
    "kv_starts and kv_lens": {"kv_starts": rows(0, 950), "kv_lens": rows(70, LENGTH)},
    "padding mask": {"mask": torch.stack([KEYS < 90, KEYS >= 950])[:, None, None]},
}


def events(target, arguments, **recorded):
    d_out = torch.ones_like(arguments["q"]) if arguments["q"].requires_grad else None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **recorded) as profile:
        run(target.attention, arguments, d_out, None)
    # The raw records: building the profiler's own tree of them takes longer than the call.
    return profile.profiler.kineto_results.events()


def scores_computed(target, arguments):
    """Count the scores of both passes: those that reach torch's kernel, or that `math` exponentiates."""
    count = 0
    for event in events(target, arguments, record_shapes=True):
        if event.name() == "aten::exp_":
            count += math.prod(event.shapes()[0])
        elif "flash_attention_for_cpu" in event.name():
            count += math.prod(event.shapes()[0][:3]) * event.shapes()[2][2]
    return count


@on_cpu
@pytest.mark.parametrize("case", SPARSE)
def test_hidden_keys_are_not_computed(target, case):
    arguments = qkv(2, 1, LENGTH, dim=8, dtype=F32) | SPARSE[case]
    assert 0 < scores_computed(target, arguments) < 0.15 * 2 * (2 * LENGTH**2)
    target.check(arguments)


@pytest.mark.parametrize("target", [t for t in TARGETS if t.name == "math-cpu"], indirect=True)
def test_packed_sequences_with_bounds(target):
    arguments = packed([LENGTH] * 2, [LENGTH] * 2, 1, 8, dtype=F32) | SPARSE["window and kv_lens"]
    assert 0 < scores_computed(target, arguments) < 0.15 * 2 * (2 * LENGTH**2)
    target.check(arguments)


@on_cpu
@pytest.mark.parametrize("length", [12, 300], ids=["rows together", "rows apart"])
def test_rows_with_every_kind_of_bound(target, length):
    arguments = qkv(4, 2, length, dim=8, dtype=F32) | {
        "window": (length // 3, 2),
        "kv_starts": rows(1, 1, length // 2, 5),
        "kv_lens": rows(length - 2, length - 2, length, 5),
        "alibi_slopes": torch.rand(4, 2) / 8,
        "mask": torch.rand(4, 1, length, length) < 0.7,
    }
    keys = torch.arange(length)
    padding = (keys < arguments["kv_starts"][:, None]) | (keys >= arguments["kv_lens"][:, None])
    for name in "kv":
        arguments[name].detach().masked_fill_(padding[:, None, :, None], torch.nan)
    target.check(arguments)
    extra = {"bias": torch.randn(4, 1, 1, length), "return_lse": True}
    with torch.no_grad():
        arguments["q"][3] = torch.nan
        out, lse = target.attention(**arguments | extra)
    assert not out[3].any()
    assert lse[3].isneginf().all()
    arguments["q"].detach()[3] = 0
    target.check(arguments | extra | {name: arguments[name].detach() for name in "qkv"})


def test_rows_computed_apart_draw_their_own_dropout_masks():
    arguments = qkv(2, 1, 300, dim=8, dtype=F32) | {"dropout_p": 0.5, "backend": "math"}
    outs = []
    for lengths in (rows(300, 300), rows(10, 300)):
        torch.manual_seed(1)
        outs.append(attn_dispatch.attention(**arguments, kv_lens=lengths)[1])
    torch.testing.assert_close(*outs)


@pytest.mark.parametrize("options", [{"kv_lens": rows(5, 9)}, {"alibi_slopes": torch.rand(4)}, WINDOW])
def test_the_fused_kernel_is_chosen(options):
    assert attn_dispatch.explain(**qkv(q_len=8192, dim=8), **options).backend == "sdpa"


def short_rows_of_a_wide_table(form, width):
    dense = qkv(4, 2, 1, 32, dtype=F32, grad=False)
    arguments = dense | paged(dense["k"], dense["v"], torch.full((4,), 20), 16)
    arguments["block_table"] = torch.nn.functional.pad(arguments["block_table"], (0, width - 2), value=-1)
    if form == "packed":
        arguments |= {"q": dense["q"][:, :, 0], "cu_seqlens_q": boundaries([1] * 4)}
    return quantized(arguments, torch.int8) if form == "int8" else arguments


@pytest.mark.parametrize("form", ["plain", "int8", "packed"])
@on_targets(t for t in TARGETS if t.backend == "math")
def test_memory_follows_the_keys_and_not_the_table(target, form):
    def allocated(width):
        arguments = moved(short_rows_of_a_wide_table(form, width), target.device)
        target.check(arguments)
        if target.device == "cpu":
            return sum(max(event.nbytes(), 0) for event in events(target, arguments, profile_memory=True))
        gc.collect()  # Garbage that was freed during the call would hide what the call takes.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        target.attention(**arguments)
        return torch.cuda.max_memory_allocated() - before

    assert 0 < allocated(256) <= 1.1 * allocated(2)


@pytest.mark.parametrize("target", [t for t in TARGETS if t.name == "math-cpu"], indirect=True)
def test_math_where_bounds_cannot_be_read(target, monkeypatch):
    """As on a GPU, or in a CUDA graph."""
    monkeypatch.setattr("attn_dispatch.backends._spans._may_read", lambda tensors: False)
    bounds = {"kv_starts": rows(3, 0), "kv_lens": rows(70, 50)}
    target.check(qkv(2, 2, 70, dim=8, dtype=F32) | WINDOW | bounds)
    target.check(short_rows_of_a_wide_table("int8", 5))
