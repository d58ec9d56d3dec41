"""Groups of gloo processes against one process. Starting them is slow, so each start runs many cases."""

import datetime
import itertools
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing import assert_close

import attn_dispatch
from attn_dispatch import InputError, UnsupportedError, attention
from attn_dispatch._execution.gather import gather
from attn_dispatch.distributed import _ring, context_parallel_attention
from attn_dispatch.distributed._shards import Shards
from attn_dispatch.distributed._ulysses import ulysses_attention

from . import dtensors
from .checks import relative_error, served

STRATEGIES = list(itertools.product(["ulysses", "ring"], ["contiguous", "zigzag"]))
CASES = [
    {},
    {"causal": True},
    {"causal": True, "backend": "math", "kv_heads": 1, "layout": "bshd"},
    {"causal": True, "backend": "sdpa", "scale": 0.2, "kv_heads": 4},
    {"causal": True, "q_len": 16},
    {"causal": True, "kv_len": 16},  # Half the queries see no key.
    {"causal": "top_left", "q_len": 16, "value_dim": 4},
    {"window": (5, 2), "softcap": 2.0},
    {"window": [0, 0]},
    {"causal": True, "window": (9, None), "sinks": True},
    {"causal": True, "kv_len": 16, "sinks": True},
    {"alibi_slopes": True, "heads": 12, "kv_heads": 3},
    {"bounds": ([0, 3, 3, 21, 32],) * 2},
    {"bounds": ([0, 3, 3, 21, 32],) * 2, "causal": True, "max_seqlen_q": 18, "alibi_slopes": True},
    {"bounds": ([0, 9, 10, 12, 29], [0, 2, 2, 17, 30]), "causal": True},  # With keyless and unowned tokens.
    {"bounds": ([0, 9, 16], [0, 20, 32]), "q_len": 16, "causal": "top_left", "sinks": True},
    {"bounds": ([0, 1, 2, 30, 32],) * 2, "window": (3, 1)},
]


def shard(x, axis, sharding, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    chunks = x.chunk(2 * size, axis)
    mine = (rank, -1 - rank) if sharding == "zigzag" else (2 * rank, 2 * rank + 1)
    return torch.cat([chunks[i] for i in mine], axis)


def both_ways(
    strategy,
    sharding,
    group=None,
    heads=4,
    kv_heads=2,
    q_len=32,
    kv_len=32,
    dim=8,
    value_dim=8,
    to=(),
    bounds=None,
    key_mean=0,
    **options,
):
    """Return this rank's output and gradients, and its slices of one process's in float64."""
    torch.manual_seed(0)
    axis = 1 if options.get("layout") == "bshd" else 2
    shapes = [
        (heads, q_len, dim),
        (kv_heads, kv_len, dim),
        (kv_heads, kv_len, value_dim),
        (heads, q_len, value_dim),
    ]
    *whole, d_out = (torch.randn(2, *shape).bfloat16().double().transpose(2, axis) for shape in shapes)
    if key_mean:
        whole[1] = (whole[1] + key_mean * torch.tensor([1, -1] * (dim // 2))).bfloat16().double()
    if bounds:
        *whole, d_out = (x[0].transpose(0, 1) for x in (*whole, d_out))
        axis, options["cu_seqlens_q"], options["cu_seqlens_k"] = 0, *map(torch.tensor, bounds)
    for name in options.keys() & {"sinks", "alibi_slopes"}:
        options[name] = torch.rand(heads, dtype=torch.float64, requires_grad=name == "sinks")
    sinks = [options["sinks"]] if "sinks" in options else []
    out = attention(*(t.requires_grad_() for t in whole), **options | {"backend": "math"})
    grads = torch.autograd.grad(out, whole + sinks, d_out)
    expected = [shard(t, axis, sharding, group).detach() for t in (out, *grads[:3])] + list(grads[3:])

    *mine, d_out = (shard(t.detach(), axis, sharding, group).to(*to or ["cpu"]) for t in (*whole, d_out))
    options |= {name: x.to(d_out.device) for name, x in options.items() if name.startswith("cu_")}
    options |= {"group": group, "strategy": strategy, "sharding": sharding}
    inferred = context_parallel_attention(*mine, **options)
    out = context_parallel_attention(*(t.requires_grad_() for t in mine), **options)
    grads = torch.autograd.grad(out, mine + sinks, d_out)
    for partial in grads[3:]:
        dist.all_reduce(partial, group=group)
    return [t.detach().cpu().double() for t in (inferred, out, *grads)], expected[:1] + expected


def check_results():
    for (number, case), (strategy, sharding) in itertools.product(enumerate(CASES), STRATEGIES):
        # Groups of two and of four take the shardings in turn.
        if (sharding == "zigzag") != ((number + dist.get_world_size() // 2) % 2 == 0):
            continue
        assert_close(
            *both_ways(strategy, sharding, **case), msg=f"{strategy}, {sharding}, {case}: {{}}".format
        )
    assert_close(*both_ways("auto", "zigzag", heads=3, kv_heads=3, causal=True))
    for backend in ("sdpa", "math"):
        actual, expected = both_ways(
            "ring", "zigzag", kv_heads=4, causal=True, backend=backend, to=[torch.bfloat16]
        )
        assert max(map(relative_error, actual, expected)) < 2**-7
    actual, expected = both_ways("ring", "zigzag", kv_heads=4, causal=True, to=[torch.bfloat16], key_mean=30)
    assert max(map(relative_error, actual, expected)) < 2**-7
    # Groups whose ranks are not the world's; with two processes, groups of one.
    groups = [dist.new_group(list(range(first, dist.get_world_size(), 2))) for first in (0, 1)]
    for strategy, sharding in STRATEGIES:
        assert_close(*both_ways(strategy, sharding, groups[dist.get_rank() % 2], causal=True))


def check_errors():
    """Only the last rank is wrong, and every rank must raise."""
    x = torch.randn(1, 4, 6, 8)
    for change, message in [
        ({"q": x[:, :, :4]}, r"disagree on q: \(1, 4, 6, 8\)"),
        ({"k": x[:, :, :2], "v": x[:, :, :2]}, "disagree on k"),
        (dict.fromkeys("qkv", x.double()), "float64"),
        ({"v": x.clone().requires_grad_()}, "whether v needs a gradient"),
        ({"causal": True}, "disagree on causal"),
        ({"strategy": "ring"}, "disagree on strategy"),
        ({"strategy": "rings"}, "nearest valid one is 'ring'"),
        ({"dropout_p": 0.1}, "unknown option 'dropout_p'"),
        ({"k": None}, "k: expected a tensor"),
        ({"q": x[:, :, :5], "sharding": "zigzag"}, "an even length"),
        (dict.fromkeys("qkv", x[:, :3]) | {"strategy": "ulysses"}, "a multiple of"),
    ]:
        last = dist.get_rank() == dist.get_world_size() - 1
        with pytest.raises(InputError, match=message):
            context_parallel_attention(**dict.fromkeys("qkv", x) | (change if last else {}))
    tokens, end = x[0], 4 * dist.get_world_size()
    for mine, message in [([0, 2, end], "disagree on cu_seqlens_k"), ([0, 1, end + 1], f"from 0 to {end}")]:
        bounds = torch.tensor([0, 1, end])
        packing = {"cu_seqlens_q": bounds, "cu_seqlens_k": torch.tensor(mine) if last else bounds}
        with pytest.raises(InputError, match=message):
            context_parallel_attention(tokens, tokens, tokens, **packing)
    with pytest.raises(UnsupportedError, match="softcap"):
        context_parallel_attention(x, x, x, strategy="ring", softcap=1.0, backend="sdpa")


def check_on_cpu():
    check_errors()
    check_results()
    dtensors.check()


def check_on_one_gpu():
    """The ranks share a GPU, so gloo carries the ring's tensors by way of the host."""
    pass_on = _ring.pass_on

    def by_way_of_the_host(tensors, shards, tag):
        arrival = pass_on([tensor.cpu() for tensor in tensors], shards, tag)
        return lambda: [tensor.cuda() for tensor in arrival()]

    _ring.pass_on = by_way_of_the_host
    sizes = {"q_len": 256, "kv_len": 256, "dim": 64, "value_dim": 64, "kv_heads": 4, "causal": True}
    x = torch.empty(2, 4, 64, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    eligible = [c.name for c in attn_dispatch.explain(x, x, x, causal=True).candidates if not c.reasons]
    assert "flash" in eligible
    packed = {"bounds": ([0, 3, 70, 250, 256],) * 2}
    for strategy, backend, more in [
        *(("ring", name, {}) for name in eligible),
        *itertools.product(["ulysses", "ring"], ["flash"], [{}, packed]),
    ]:
        with served():
            actual, expected = both_ways(
                strategy, "zigzag", backend=backend, to=["cuda", torch.bfloat16], **sizes, **more
            )
        assert max(map(relative_error, actual, expected)) < 2**-7, (strategy, backend, more)


def check_on_nccl():
    """NCCL takes one rank for each GPU. Alone, a rank trades with itself, so call the strategies directly."""
    torch.cuda.set_device(0)
    x = [torch.randn(2, 4, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    t, options = gather(*x, {"causal": True})
    shards, d_out = Shards(dist.group.WORLD, 0, 1, zigzag=True), torch.randn_like(x[0])
    sharded = [DTensor.from_local(part, init_device_mesh("cuda", (1,)), [Shard(1)]) for part in x]
    expected, *others = [
        (out.detach().float(), *torch.autograd.grad(out, x, d_out))
        for out in (
            attention(*x, causal=True, backend="math"),
            context_parallel_attention(*x, causal=True),
            ulysses_attention(t, options, shards),
            _ring.Ring(t, options, shards)(t),
            attention(*sharded, causal=True).full_tensor(),
        )
    ]
    for actual in others:
        assert max(map(relative_error, actual, expected)) < 2**-7


def run_rank(rank, size, store, check, transport="gloo"):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(transport, f"file://{store}", timeout, world_size=size, rank=rank)
    with attn_dispatch.configure(on_error="raise"):
        check()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_reproduce_one_process_and_fail_together(size, tmp_path):
    # The server imports for all ranks, which is most of their time. The compiler is for one DTensor case.
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    arguments = size, tmp_path / "store", check_on_cpu
    torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="forkserver")


@pytest.mark.gpu
def test_every_gpu_backend_underneath(tmp_path):
    torch.multiprocessing.spawn(run_rank, (2, tmp_path / "store", check_on_one_gpu), 2)


@pytest.mark.gpu
def test_nccl(tmp_path):
    torch.multiprocessing.spawn(run_rank, (1, tmp_path / "store", check_on_nccl, "nccl"), 1)


def test_without_a_process_group():
    with pytest.raises(InputError, match="init_process_group"):
        context_parallel_attention(*torch.zeros(3, 1, 2, 4, 8))
