"""The kernels for kv_indices that list runs: each of their tiles, with the options that they take."""

import pytest
import torch

import attn_dispatch
from attn_dispatch._selection.pins import pin

from ..support.cases import BF16, F16, key_lists, packed, paged, qkv, randn
from ..support.targets import TARGETS, on_targets
from ..support.unchecked import unchecked_indices

FORWARD, BY_KEYS, BY_QUERIES = "sm90/forward_runs", "runs/backward_by_keys", "runs/backward_by_queries"
NAMES = ("emulated-flash-90", "emulated-flash-80", "flash-cuda", "flash-sm80-cuda", "flash-sm86-cuda")
OURS = [target for target in TARGETS if target.name in NAMES]
ON_HOPPER = [target for target in OURS if target.name in ("emulated-flash-90", "flash-cuda")]


def runs(run, count, group, q_len, kv_len, dim=64, batch=1, kv_heads=2, **options):
    arguments = qkv(batch, group * kv_heads, q_len, kv_len, dim, kv_heads=kv_heads, **options)
    lists = key_lists((batch, kv_heads, q_len, count), -(-kv_len // run))
    return arguments | {"kv_indices": lists.int(), "index_block": run, "causal": True}


def padded(run, count):
    """Keys that are padding, or that no query lists, are NaN."""
    arguments = runs(run, count, 12, 23, 300, batch=2, kv_heads=1)
    arguments["kv_indices"].masked_fill_(arguments["kv_indices"] == 1, -1)
    for name in "kv":
        values = arguments[name].data
        values[:, :, run : 2 * run] = values[0, :, :3] = values[1, :, 201:] = torch.nan
    bounds = {"kv_starts": torch.tensor([3, 0]), "kv_lens": torch.tensor([300, 201])}
    return arguments | bounds | {"sinks": randn(12, dtype=torch.float32, grad=True), "return_lse": True}


def in_sequences(run, count):
    q_lens, kv_lens = [21, 0, 1, 30], [150, 9, 0, 200]
    arguments = packed(q_lens, kv_lens, 12, kv_heads=1, tail=3)
    sizes = zip([*q_lens, 3], [*kv_lens, 0], strict=True)
    lists = torch.cat([key_lists((1, queries, count), -(-keys // run)) for queries, keys in sizes], 1)
    return arguments | {"kv_indices": lists, "index_block": run, "causal": True}


def odd_sizes(run, count):
    arguments = runs(run, count, 3, 70, 211, 72, value_dim=40, dtype=F16)
    return arguments | {"window": (90, 20), "causal": False, "softcap": 2.0, "scale": -0.2}


def wrong_indices(run, count):
    arguments = runs(run, count + 4, 12, 23, 300, kv_heads=1)
    arguments["kv_indices"] = arguments["kv_indices"].long()
    arguments["kv_indices"][..., :4] = torch.tensor([-2, 300, 2**32, 2**63 - 1])
    return arguments


CALLS = {
    "padded": padded,
    "packed": in_sequences,
    "wrong": wrong_indices,
    "odd": odd_sizes,
    "d128": lambda run, count: runs(run, count, 16, 45, 400, 128),
    "d256": lambda run, count: runs(run, count, 12, 25, 300, 256, kv_heads=1),
}


# Compiling takes most of the time, and the first three calls share their kernels.
USUAL_CALLS = {
    "emulated-flash-90": ("padded", "packed", "wrong"),
    "flash-cuda": tuple(CALLS),
    "flash-sm86-cuda": ("padded", "packed", "d128"),
}


def wild_calls():
    """Yield calls with repeated entries and wrong boundaries, each with the backward kernel to pin."""
    for backward, run, count in [(BY_KEYS, 80, 2), (BY_QUERIES, 4, 20)]:
        arguments = in_sequences(run, count)
        yield arguments | {"kv_indices": arguments["kv_indices"] % 2}, backward
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            yield arguments | {name: torch.tensor([9, 50, -4, 2**30, 20], dtype=torch.int32)}, backward


def check(target, arguments, *pins):
    """Each pin must be met, unless the target's GPU has no such kernel for this call."""
    with pin(pins[0]), pin(pins[-1]), unchecked_indices():
        explained = attn_dispatch.explain(**target.local(arguments), backend=target.backend)
        for family in (text.split()[0] for text in pins):
            reason = explained.kernels[family] or ""
            assert reason in ("", "runs on sm_90 alone") or "too little shared memory" in reason
        assert all(result.isfinite().any() for result in target.compare(arguments).values())


@on_targets(OURS)
@pytest.mark.parametrize(("backward", "run", "count"), [(BY_KEYS, 80, 2), (BY_QUERIES, 4, 20)])
@pytest.mark.parametrize("name", CALLS)
def test_both_passes_match_float64(target, name, backward, run, count, request):
    if name not in USUAL_CALLS.get(target.name, ()) and not request.config.getoption("--emulate-all"):
        pytest.skip("needs --emulate-all")
    check(target, CALLS[name](run, count), FORWARD, backward)


@on_targets(ON_HOPPER)
@pytest.mark.parametrize(
    ("run", "forward", "backward"),
    [
        (64, "groups=3 keys=64", f"{BY_KEYS} rows=64 warps=4"),
        (16, "groups=3 keys=64", f"{BY_KEYS} keys=64 rows=64 warps=8"),
        (200, "groups=2", f"{BY_QUERIES} rows=64"),
    ],
)
def test_other_tiles(target, run, forward, backward, request):
    if target.emulates and not request.config.getoption("--emulate-all"):
        pytest.skip("needs --emulate-all")
    check(target, runs(run, 3, 16, 70, 1100, 128), f"{FORWARD} {forward}", backward)


@on_targets(ON_HOPPER)
def test_a_paged_prompt_with_more_runs_than_the_table_of_a_union_holds(target):
    arguments = runs(2, 40, 4, 40, 9000, batch=2, kv_heads=1, grad=False)
    check(target, arguments | paged(arguments["k"], arguments["v"], torch.tensor([9000, 8500]), 48), FORWARD)


@on_targets(ON_HOPPER)
def test_wrong_values_do_no_harm(target):
    for arguments, backward in wild_calls():
        local = target.local(arguments)
        with pin(FORWARD), pin(backward), unchecked_indices():
            out = target.attention(**local)
            d_v = torch.autograd.grad(out, local["v"], torch.ones_like(out))[0]
        assert d_v.isfinite().any()


@on_targets(ON_HOPPER)
def test_the_values_may_be_the_keys(target):
    local = target.local(wrong_indices(80, 2))
    k, copy = local["k"], local["k"].detach().clone().requires_grad_()
    with pin(FORWARD), pin(BY_KEYS), unchecked_indices():
        tied = torch.autograd.grad(target.attention(**local | {"v": k}).sum(), k)[0]
        d_k, d_v = torch.autograd.grad(target.attention(**local | {"v": copy}).sum(), (k, copy))
    assert (tied - d_k - d_v).norm() < 0.01 * tied.norm()


@pytest.mark.parametrize(
    ("arch", "group", "q_len", "run", "expected"),
    [
        (90, 16, 8192, 128, [FORWARD, BY_KEYS]),
        (90, 12, 8192, 4, [FORWARD, BY_QUERIES]),
        (86, 16, 8192, 64, ["wide/mma", BY_KEYS]),
        (90, 16, 1, 64, ["wide/mma"]),
    ],
)
def test_the_choice_of_kernels(arch, group, q_len, run, expected):
    q, k = (
        torch.empty(1, *sizes, 128, dtype=BF16, device="meta") for sizes in [(2 * group, q_len), (2, 8192)]
    )
    lists = torch.empty(1, 2, q_len, 16, dtype=torch.int32, device="meta")
    with attn_dispatch.configure(arch=f"sm_{arch}"):
        explained = attn_dispatch.explain(
            q.requires_grad_(q_len > 1), k, k, kv_indices=lists, index_block=run
        )
    assert [config.split()[0] for config in explained.configs] == expected
