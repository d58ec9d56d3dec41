"""Each way in which our kernels for few queries share keys among blocks and join the parts again."""

from types import SimpleNamespace

import pytest
import torch

from attn_dispatch._execution import route_cache
from attn_dispatch._selection.pins import pin
from attn_dispatch.backends.kernels import split_kv

from .. import emulator
from ..support.cases import BF16, boundaries, packed, paged, qkv, quantized, randn
from ..support.targets import TARGETS, on_targets

pytestmark = on_targets(t for t in TARGETS if "flash" in t.name or "fp32" in t.name)


@pytest.fixture(autouse=True)
def _enough_blocks_to_split(monkeypatch):
    monkeypatch.setattr(emulator, "MULTIPROCESSORS", 14)


@pytest.fixture(params=["combined by a block", "combined by a kernel"])
def _meeting(request):
    """Also give these short rows Stream-K, as if they were long."""
    with pin(f"* stream_k=true fused_combine={'block' in request.param}"):
        yield


def cache(batch, kv_len, heads=4, kv_heads=2, q_len=1, dim=64):
    return qkv(batch, heads, q_len, kv_len, dim, kv_heads=kv_heads, grad=False)


def by_token(arguments, names="qkv"):
    """Put the heads of one token side by side in memory."""
    return arguments | {name: arguments[name].transpose(1, 2).contiguous().transpose(1, 2) for name in names}


def with_lengths(lengths, **sizes):
    return cache(len(lengths), max(lengths), **sizes) | {"kv_lens": torch.tensor(lengths)}


def in_pages(arguments, page_size=16):
    return arguments | paged(arguments["k"], arguments["v"], arguments["kv_lens"], page_size)


def server_step(q_lens, kv_lens, page_size=16, heads=4, kv_heads=1, dim=64):
    """Packed queries on a paged cache. The last three tokens are no sequence's."""
    arguments = in_pages(with_lengths(kv_lens, kv_heads=kv_heads, dim=dim), page_size)
    q = randn(sum(q_lens) + 3, heads, dim, grad=False)
    return arguments | {"q": q, "cu_seqlens_q": boundaries(q_lens), "causal": True}


def blocks_mask(*shape):
    """Hide runs of keys that are longer than a tile, and single scores in the rest."""
    runs = (torch.rand(*shape[:2], 1, shape[3] // 256) < 0.5).repeat_interleave(256, 3)
    return runs & (torch.rand(shape) < 0.9)


SLOPES = torch.tensor([0.001, 0.002, 0.004, 0.008])
CASES = {
    "more parts than loads in flight": lambda: cache(1, 9000, heads=2, kv_heads=1),
    "equal rows that fill no whole wave": lambda: cache(9, 1100),
    "equal rows, in several tiles of heads": lambda: cache(5, 1100, heads=71, kv_heads=1),
    "empty rows at both ends": lambda: with_lengths([0, 0, 2500, 1, 0, 700, 17, 0]),
    "only empty rows": lambda: cache(3, 600) | {"kv_lens": torch.zeros(3, dtype=torch.int32)},
    "several rows for each block": lambda: with_lengths(torch.randint(400, (70,)).tolist()),
    "more rows than a block has threads": lambda: with_lengths([*torch.randint(9, (299,)).tolist(), 600]),
    "rows that end where blocks do": lambda: with_lengths([640] * 7),
    "rows so alike that they are split evenly": lambda: with_lengths([1000, 990, 1003]),
    "left padding, drafts and sinks": lambda: (
        with_lengths([1500, 900, 1203], q_len=3)
        | {"kv_starts": torch.tensor([333, 899, 0]), "causal": True, "sinks": randn(4, grad=False)}
    ),
    "many waves of rows with a bias": lambda: (
        cache(1100, 70, heads=2, kv_heads=1, dim=128) | {"bias": randn(1100, 2, 1, 70, grad=False)}
    ),
    "a window": lambda: with_lengths([2000, 100, 1300]) | {"window": (700, 0)},
    "pages": lambda: in_pages(with_lengths([1200, 5, 2000])),
    "packed, with a sequence of no queries": lambda: (
        packed([2, 0, 1, 3], [900, 400, 0, 1500], kv_heads=2, grad=False, tail=2)
        | {"cu_seqlens_q": boundaries([2, 0, 1, 3]), "max_seqlen_q": 3, "causal": True}
    ),
    "neighbouring heads": lambda: by_token(cache(1, 1500, heads=8, kv_heads=4, dim=96)),
    "neighbouring 8-bit heads": lambda: (
        quantized(by_token(cache(3, 900, heads=4, kv_heads=4, dim=96)), torch.int8)
        | {"kv_lens": torch.tensor([900, 30, 411])}
    ),
    "pairs of heads in pages": lambda: by_token(in_pages(with_lengths([700, 45], dim=96))),
    "neighbouring keys, and values by head": lambda: by_token(cache(2, 300, kv_heads=4, dim=80), "k"),
    "neighbouring heads with masks of their own": lambda: (
        by_token(cache(2, 1024, heads=4, kv_heads=4, dim=32))
        | {"mask": (torch.rand(2, 4, 1, 16) < 0.5).repeat_interleave(64, 3)}
    ),
}

# On Hopper these put several heads in a tile, split the keys, or both.
CHUNKS = {
    "drafts for eight heads": lambda: cache(1, 1500, heads=8, kv_heads=1, q_len=9) | {"causal": True},
    "a group of seven": lambda: cache(2, 900, heads=14, q_len=30) | {"causal": True},
    "several tiles of queries": lambda: cache(1, 2100, heads=4, kv_heads=1, q_len=70) | {"causal": True},
    "one head to a tile": lambda: cache(1, 2100, heads=3, kv_heads=3, q_len=130),
    "parts with no keys": lambda: (
        with_lengths([2600, 100, 0], kv_heads=1, q_len=20)
        | {"kv_starts": torch.tensor([1400, 3, 0]), "causal": True, "sinks": randn(4, grad=False)}
    ),
    "a window and alibi": lambda: cache(1, 3000, q_len=40) | {"window": (1500, 0), "alibi_slopes": SLOPES},
    "a mask for all heads": lambda: cache(1, 2048, q_len=24) | {"mask": blocks_mask(1, 1, 24, 2048)},
    "a mask for each head": lambda: cache(1, 2048, q_len=24) | {"mask": blocks_mask(1, 4, 24, 2048)},
    "a bias": lambda: cache(1, 1500, q_len=24) | {"bias": randn(1, 4, 24, 1500, grad=False)},
    "wide heads": lambda: cache(1, 1500, kv_heads=1, q_len=20, dim=256) | {"causal": True},
    "training": lambda: qkv(1, 6, 40, 1500, kv_heads=2) | {"causal": True},
    "dropout": lambda: qkv(1, 4, 20, 400, kv_heads=1) | {"dropout_p": 0.25},
    "pages": lambda: in_pages(with_lengths([2100, 77], kv_heads=1, q_len=20)) | {"causal": True},
    "pages and a mask": lambda: (
        in_pages(with_lengths([2048], q_len=24), 64) | {"mask": blocks_mask(1, 1, 24, 2048)}
    ),
    "pages of wide heads": lambda: in_pages(with_lengths([700], kv_heads=1, q_len=20, dim=256), 24),
    "pages of the widest heads": lambda: in_pages(with_lengths([200, 31], kv_heads=1, dim=512)),
    "packed, with split keys": lambda: server_step([20, 1], [2500, 1900]),
    "packed, within max_seqlen_q": lambda: server_step([1, 0, 18], [40, 9, 2200], 8) | {"max_seqlen_q": 18},
    "a prompt among decoding steps": lambda: server_step(
        [1, 1, 150, 0, 1, 33], [300, 1, 400, 50, 129, 33], heads=14, kv_heads=2
    ),
    "packed training": lambda: packed([20, 3], [1800, 700], kv_heads=1, tail=4) | {"causal": True},
}


@pytest.mark.parametrize("case", CHUNKS)
def test_short_chunk_matches_float64(target, case):
    target.check(CHUNKS[case]() | {"return_lse": True})


@pytest.mark.parametrize("page_size", [8, 16, 48, 256])
@pytest.mark.parametrize("q_len", [1, 140])
def test_pages_behind_the_window_may_be_gone(target, q_len, page_size):
    """Servers free those pages, and leave anything in the table."""
    arguments = in_pages(with_lengths([1000], q_len=q_len), page_size) | {"window": (300, 0)}
    expected = target.check(arguments)["out"]
    gone = arguments["block_table"][0, : (1000 - q_len - 300) // page_size]
    for name in "kv":
        arguments[name][gone] = torch.nan
    gone[::2] = -1
    assert torch.equal(target.attention(**target.require(arguments)).cpu(), expected)


@pytest.mark.usefixtures("_meeting")
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(target, case):
    target.check(CASES[case]() | {"return_lse": True})


@pytest.mark.usefixtures("_meeting")
@pytest.mark.parametrize("q_len", [1, 24])
@pytest.mark.parametrize("far", [torch.finfo(BF16).min, -torch.inf, -3e6, 200.0])
def test_parts_whose_scores_lie_far_apart(target, q_len, far):
    """The bias moves all keys of one head, the first parts of another, and the last parts of a third."""
    bias = torch.zeros(1, 4, 1, 2000, dtype=BF16)
    bias[:, 0] = bias[:, 1, :, :1300] = bias[:, 2, :, 500:] = far
    target.check(cache(1, 2000, q_len=q_len) | {"bias": bias, "return_lse": True})


def test_results_repeat_whatever_the_scratch_space_held(target, monkeypatch):
    """Blocks count their arrivals in memory that nothing clears. It may be another call's, or anyone's."""
    arguments = target.require(with_lengths([2500, 40, 1700]))
    first = target.attention(**arguments)
    scratch = torch.empty(2**19, device=first.device)
    monkeypatch.setattr(split_kv, "Blank", lambda *form: SimpleNamespace(new=lambda: scratch))
    route_cache.forget_routes()
    for fill in (0, 1, -1, None, None):
        if fill is not None:
            scratch.view(torch.int64).fill_(fill)
        assert torch.equal(target.attention(**arguments), first)
    route_cache.forget_routes()
    assert (scratch.view(torch.int64) != -1).any()


@pytest.mark.parametrize("sizes", [{"dim": 128}, {"dim": 96, "kv_heads": 4}], ids=str)
@pytest.mark.parametrize("lengths", [[1500], [4000, 9, 2100]], ids=str)
def test_blocks_never_join_stale_parts(target, sizes, lengths):
    """Two calls take turns in the same scratch space, so a part that is read too early is the other's."""
    if target.emulates:
        pytest.skip("the emulator runs one block at a time")
    calls = [target.require(by_token(with_lengths(lengths, **sizes))) for _ in range(2)]
    expected = torch.stack([target.check(arguments)["out"] for arguments in calls])
    outs = torch.stack([target.attention(**arguments) for _ in range(1000) for arguments in calls])
    assert (outs.unflatten(0, (-1, 2)) == expected).all()


@pytest.mark.usefixtures("_meeting")
@pytest.mark.parametrize("_meeting", ["combined by a kernel"], indirect=True)
@pytest.mark.parametrize("name", ["more parts than loads in flight", "left padding, drafts and sinks"])
def test_the_combine_kernel_for_a_large_output(target, name):
    with pin("* combine_runs=4"):
        target.check(CASES[name]() | {"return_lse": True})
