"""Edge cases that only a GPU has: grid limits, 64-bit offsets, memory, graphs, streams and determinism."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.reference import run
from attn_dispatch._contract.tolerance import judge
from attn_dispatch._execution import route_cache

from ..support.cases import BF16, F16, paged, qkv
from ..support.targets import TARGETS, moved, takes_gigabytes

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        "target", [t for t in TARGETS if t.device == "cuda"], ids=lambda t: t.name, indirect=True
    ),
]


def cuda_randn(*shape, grad=True):
    return torch.randn(shape, device="cuda", dtype=BF16, requires_grad=grad)


def assert_matches(results, arguments, d_out=None):
    verdicts = judge(results, arguments, d_out)
    assert all(verdict.ok for verdict in verdicts.values()), verdicts


@takes_gigabytes
@pytest.mark.parametrize("shape", [(65536, 1, 4, 64), (1, 65600, 4, 64), (65600, 1, 20, 64)], ids=str)
def test_axis_past_a_grid_limit(target, shape):
    target.check({name: cuda_randn(*shape) for name in "qkv"})


@takes_gigabytes
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits_in_the_inputs(target, axis):
    shape = (2, 2, 130, 64)
    strides = [2 * 130 * 64 * 3, 64 * 3, 2 * 64 * 3, 1]
    strides[axis] = (2**31 // (shape[axis] - 1) // 1024 + 1024) * 1024
    buffer = torch.empty(
        sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 192,
        device="cuda",
        dtype=BF16,
    )
    views = [buffer.as_strided(shape, strides, offset).normal_() for offset in (0, 64, 128)]
    target.check({name: view.detach().requires_grad_() for name, view in zip("qkv", views, strict=True)})


@takes_gigabytes
def test_offsets_past_32_bits_in_outputs_and_scratch(target):
    if target.backend in ("auto", "math"):
        pytest.skip("covered through the fused backends")
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GB of free GPU memory")
    batch, heads, q_len = 33, 16, 2**16
    assert batch * heads * q_len * 64 > 2**31
    arguments = {name: cuda_randn(batch, heads, q_len if name == "q" else 24, 64) for name in "qkv"}
    arguments = target.require(arguments)
    d_out = cuda_randn(1, heads, q_len, 64, grad=False).to(arguments["q"].dtype)
    results = run(target.attention, arguments, d_out.expand(batch, -1, -1, -1), None)
    last = {name: x.detach()[-1:, -1:].requires_grad_() for name, x in arguments.items()}
    assert_matches({name: x[-1:, -1:] for name, x in results.items()}, last, d_out[:, -1:])


@takes_gigabytes
def test_memory_is_linear_with_grouped_heads_and_a_mask(target):
    length = 16384
    arguments = {name: cuda_randn(1, 32 if name == "q" else 8, length, 64) for name in "qkv"}
    arguments = target.require(
        arguments | {"mask": torch.ones(1, 1, length, length, device="cuda", dtype=torch.bool).tril_()}
    )
    gc.collect()  # Garbage that was freed during the call would hide what the call takes.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = target.attention(**arguments)
    forward = torch.cuda.max_memory_allocated() - before
    out.backward(out.detach())
    both = torch.cuda.max_memory_allocated() - before
    # K and V repeated for each query head would weigh two outputs; one head's scores, eight.
    residual = out.numel()  # The backward pass gets one more byte of each element.
    assert forward - residual < (8 if target.backend == "math" else 1.5) * out.nbytes
    assert both < (16 if target.backend == "math" else 7) * out.nbytes


def test_first_call_inside_graph_capture(target, tmp_path):
    with attn_dispatch.configure(cache_dir=tmp_path):
        arguments = target.require(qkv(dim=56, grad=False) | {"causal": True})
        torch.eye(8, device="cuda").square() @ torch.eye(
            8, device="cuda"
        )  # cuBLAS can't start during a capture.
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph):
                out = target.attention(**arguments)
        except attn_dispatch.UnsupportedError as reasons:
            assert target.backend != "auto"
            pytest.skip(str(reasons))
    arguments["v"].normal_()
    graph.replay()
    assert_matches({"out": out}, arguments)


def test_each_replay_draws_a_new_mask_that_backward_shares(target):
    arguments = target.require(qkv(dim=128, dtype=F16) | {"dropout_p": 0.3})
    arguments["v"].detach().copy_(torch.eye(128))
    d_out = arguments["v"].detach()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(target.attention, arguments, d_out, None)
    with torch.cuda.graph(graph, stream=stream):
        results = run(target.attention, arguments, d_out, None)
    masks = []
    for _ in range(2):
        graph.replay()
        # With identity values, the output is the dropped probabilities, and dV is their transpose.
        torch.testing.assert_close(results["d_v"].mT, results["out"], rtol=4e-3, atol=1e-5)
        masks.append(results["out"] == 0)
    assert not torch.equal(*masks)


def test_one_graph_follows_changing_lengths_and_pages(target):
    dense = qkv(3, 8, 1, 2048, kv_heads=2, grad=False)
    cache = paged(dense["k"], dense["v"], torch.full((3,), 2048), 16)
    arguments = target.require(dense | cache)
    target.attention(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = target.attention(**arguments)
    for lengths in ([2048, 1, 700], [0, 2047, 17], [5, 5, 5]):
        arguments["kv_lens"].copy_(torch.tensor(lengths))
        arguments["block_table"].copy_(arguments["block_table"].roll(7))
        graph.replay()
        assert_matches({"out": out}, arguments)


@pytest.mark.parametrize("extra", ["", "bias"])
def test_deterministic_backward(target, extra):
    arguments = qkv(2, 4, 4096, kv_heads=2) | {"causal": True}
    if extra:
        arguments["bias"] = cuda_randn(1, 1, 1, 4096)
    d_out = cuda_randn(2, 4, 4096, 64, grad=False)
    with attn_dispatch.configure(deterministic=True):
        arguments = target.require(arguments)
        d_out = d_out.to(arguments["q"].dtype)
        first = run(target.attention, arguments, d_out, None)
        for _ in range(29):
            again = run(target.attention, arguments, d_out, None)
            assert all(torch.equal(again[name], first[name]) for name in first)


def test_growing_keys_in_threads_with_their_own_streams(target, caplog):
    cache = target.require(qkv(1, 8, 1, 4096, kv_heads=2, grad=False))

    def step(length):
        return cache | {name: cache[name][:, :, :length] for name in "kv"}

    def decode(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = {length: target.attention(**step(length)) for length in range(first, 4097, 8)}
            torch.cuda.current_stream().synchronize()
        return outs

    target.attention(**cache)
    torch.cuda.synchronize()
    with attn_dispatch.configure(log="info"), ThreadPoolExecutor(8) as pool:
        outs = {length: out for part in pool.map(decode, range(1, 9)) for length, out in part.items()}
    assert len(caplog.records) < 30, "a decision, compile or plan for each length"
    assert route_cache._routes.count <= route_cache._MOST_ROUTES
    for length in [*range(1, 4097, 341), 4096]:
        assert_matches({"out": outs[length].cpu()}, moved(step(length), "cpu"))


def test_gpu_that_is_not_the_current_one(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    target.check({name: x.detach().to("cuda:1").requires_grad_() for name, x in qkv().items()})
    assert torch.cuda.current_device() == 0
