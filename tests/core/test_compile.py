"""torch.compile, torch.export and the operators beneath them."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attn_dispatch
from attn_dispatch import attention
from attn_dispatch._contract.reference import run
from attn_dispatch._contract.tolerance import judge

from ..support.cases import BF16, F16, F32, key_lists, packed, paged, qkv, quantized, randn, sharing
from ..support.targets import moved
from .plugins import Spy

# Dynamo gives equal sizes one symbol, and sizes 0 and 1 graphs of their own, so none of these is used twice.
LENGTHS = [(9, 70), (30, 17), (77, 77), (140, 300)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _compiles_once():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def dense(q_len, kv_len, grad=True):
    return qkv(3, 4, q_len, kv_len, kv_heads=2, grad=grad)


def swapped(arguments):
    views = {name: x.detach().transpose(1, 2).requires_grad_() for name, x in arguments.items()}
    return views | {"layout": "bshd"}


def lens(kv_len):
    return torch.tensor([kv_len, kv_len // 2, 1])


def cache(q_len, kv_len):
    arguments = dense(q_len, kv_len, grad=False)
    return quantized(arguments | paged(arguments["k"], arguments["v"], lens(kv_len), 7), torch.int8)


CALLS = {
    "inference": lambda q, k: dense(q, k, grad=False) | {"causal": True},
    "decode": lambda q, k: dense(1, k, grad=False) | {"causal": True, "kv_lens": lens(k)},
    "training": lambda q, k: dense(q, k) | {"causal": "top_left", "scale": 0.2},
    "lse": lambda q, k: swapped(dense(q, k)) | {"return_lse": True, "window": (q, None), "q_offset": k - 3},
    "scores": lambda q, k: (
        dense(q, k)
        | {"bias": randn(1, 4, q, k), "mask": torch.rand(3, 1, 1, k) < 0.8, "sinks": randn(4, dtype=F32)}
        | {"softcap": 20.0, "alibi_slopes": torch.rand(4) / 8}
    ),
    "packed": lambda q, k: (
        packed([q, 0, 6, 1], [k, 5, 6, 2])
        | {"causal": True, "max_seqlen_q": q, "max_seqlen_k": k, "return_lse": True}
    ),
    "paged": lambda q, k: cache(q, k) | {"causal": True},
    "shared prefix": lambda q, k: sharing(cache(q, k), k - 4, 7),
    "runs": lambda q, k: dense(q, k) | {"kv_indices": key_lists((3, 2, q, 2), -(-k // 2)), "index_block": 2},
    "listed": lambda q, k: dense(q, k) | {"kv_indices": key_lists((3, 2, q, q + 2), k)},
}


def assert_right(function, arguments):
    q, d_out, d_lse = arguments["q"], None, None
    if q.requires_grad:
        d_out = torch.randn(q.shape, device=q.device).to(q.dtype)
        if arguments.get("return_lse"):
            d_lse = torch.randn(q.shape[:-1], device=q.device).mT
    verdicts = judge(run(function, arguments, d_out, d_lse), arguments, d_out, d_lse)
    assert all(verdict.ok for verdict in verdicts.values()), verdicts


def call(**arguments):
    return attention(**arguments)


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_length(device, name):
    function = compiled(call)
    for q_len, kv_len in LENGTHS:
        assert_right(function, moved(CALLS[name](q_len, kv_len), device))


def test_inductor_gets_the_promised_strides(device):
    function = compiled(call, "inductor")
    for q_len, kv_len in LENGTHS[:2]:
        assert_right(function, moved(CALLS["lse"](q_len, kv_len), device))


def test_a_changed_float_is_not_frozen_into_the_graph():
    function = compiled(call)
    with torch._dynamo.config.patch(error_on_recompile=False):
        for scale in (0.2, 0.05):
            assert_right(function, dense(9, 21, grad=False) | {"scale": scale})


def identity_values(length, device):
    """The output is then the dropped probabilities. With the values as d_out, dV is its transpose."""
    arguments = moved(qkv(3, 4, length, dim=length, dtype=F16), device)
    return arguments, arguments["v"].detach().copy_(torch.eye(length))


def assert_backward_shares_the_mask(results):
    torch.testing.assert_close(results["d_v"].mT, results["out"], rtol=4e-3, atol=1e-5)


@pytest.mark.parametrize(
    "wrap",
    [lambda f, *x: f(*x), lambda f, *x: checkpoint(f, *x, use_reentrant=False)],
    ids=["plain", "checkpointed"],
)
def test_dropout_draws_anew_and_backward_shares_the_mask(device, wrap):
    function = compiled(lambda q, k, v: wrap(lambda *x: attention(*x, dropout_p=0.5), q, k, v))
    for length in (64, 56):
        arguments, d_out = identity_values(length, device)
        first, second = (run(function, arguments, d_out, None) for _ in range(2))
        assert 0.45 < (first["out"] == 0).float().mean() < 0.55
        assert not torch.equal(first["out"] == 0, second["out"] == 0)
        assert_backward_shares_the_mask(second)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (3, 0)}], ids=["plain", "window"])
def test_two_checkpoints_in_a_dynamic_graph(options):
    def twice(x):
        for _ in range(2):
            x = checkpoint(
                lambda y: attention(y, y, y, scale=0.5, softcap=9.0, **options), x, use_reentrant=False
            )
        return x

    x = torch.randn(2, 2, 6, 8, requires_grad=True)
    actual = torch.compile(twice, dynamic=True, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (actual, twice(x))))


def test_equal_dropout_calls_in_one_graph_get_their_own_masks(device):
    function = compiled(lambda q, k, v: [attention(q, k, v, dropout_p=0.5) for _ in range(2)])
    first, second = function(**identity_values(64, device)[0])
    assert not torch.equal(first == 0, second == 0)


@pytest.mark.parametrize("inside", [True, False])
def test_autocast(device, inside):
    def mixed(q, k, v):
        with torch.autocast(device, BF16):
            return attention(q, k, v)

    arguments = moved(qkv(dtype=F32) | {"v": qkv(dtype=F16)["v"]}, device)
    with torch.autocast(device, BF16, enabled=not inside):
        out = compiled(mixed if inside else call)(**arguments)
    assert out.dtype == BF16
    assert torch.equal(out, mixed(**arguments))
    out.sum().backward()
    assert [x.grad.dtype for x in arguments.values()] == [F32, F32, F16]


def test_compiled_code_follows_the_settings(fresh):
    attn_dispatch.register_backend(spy := Spy())
    attn_dispatch.configure(priority=["math"])
    function = compiled(call)
    arguments = dense(9, 21)
    function(**arguments)
    assert spy.stages == []
    with attn_dispatch.configure(backend="spy"):
        function(**arguments)
    assert spy.stages[-1] == "forward"


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("compiling", [False, True])
def test_backward_uses_the_backend_of_its_own_forward(fresh, device, compiling, copied):
    attn_dispatch.register_backend(spy := Spy())
    attn_dispatch.configure(priority=["math"])
    function, arguments = compiled(call) if compiling else call, moved(dense(9, 21), device)
    function(**arguments).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.detach().clone() if copied else x.detach(), lambda x: x
    ):
        with attn_dispatch.configure(priority=["spy"]):
            first = function(**arguments)
        second = function(**arguments)
    second.sum().backward()
    assert "backward" not in spy.stages
    first.sum().backward()
    assert spy.stages.count("backward") == 1


def test_compiled_backward_keeps_no_flash_attn_and_the_plan(fresh):
    attn_dispatch.register_backend(spy := Spy())
    with attn_dispatch.configure(priority=["spy"], no_flash_attn=True):
        compiled(call)(**dense(9, 21)).sum().backward()
    assert [call.allow_flash for call in spy.calls] == [False]


def test_bad_input_is_named_when_compiling():
    with pytest.raises(attn_dispatch.InputError, match="dropout_p"):
        torch.compile(call, backend="eager")(**dense(9, 21), dropout_p=1.5)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.attn_dispatch.forward.default:
            self.arguments = args
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["inference", "lse", "scores", "packed"])
def test_opcheck(device, name):
    arguments = moved(CALLS[name](9, 21), device)
    if arguments["q"].requires_grad:
        # opcheck compares results as numbers, but in half precision the saved tensor also holds raw bits.
        arguments |= {
            x: arguments[x].detach().float().requires_grad_()
            for x in ("q", "k", "v", "bias")
            if x in arguments
        }
    with _Recorder() as recorder, attn_dispatch.configure(deterministic=True):
        attention(**arguments)
    with attn_dispatch.configure(deterministic=True):
        results = torch.library.opcheck(torch.ops.attn_dispatch.forward.default, recorder.arguments)
    assert set(results.values()) == {"SUCCESS"}


class _Model(torch.nn.Module):
    def forward(self, q, k, v):
        return attention(q, k, v, causal=True)


@pytest.mark.parametrize("strict", [True, False])
def test_export_with_dynamic_lengths(device, strict, tmp_path):
    q_len, kv_len = torch.export.Dim("q_len", min=2), torch.export.Dim("kv_len", min=2)
    example = tuple(moved(dense(9, 21, grad=False), device).values())
    shapes = ({2: q_len}, {2: kv_len}, {2: kv_len})
    torch.export.save(
        torch.export.export(_Model(), example, dynamic_shapes=shapes, strict=strict), tmp_path / "m.pt2"
    )
    module = torch.export.load(tmp_path / "m.pt2").module()
    arguments = moved(dense(140, 77, grad=False), device)
    assert_right(lambda q, k, v, causal: module(q, k, v), arguments | {"causal": True})


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
def test_reduce_overhead_replays_cuda_graphs(grad):
    # The negations cancel, and give Inductor a kernel of its own in the graph.
    def negated(q, k, v, causal):
        return attention(-q, -k, v, causal=causal)

    function = torch.compile(negated, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    calls = []
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        assert_right(function, moved(dense(140, 300, grad), "cuda") | {"causal": True})
        calls.append(sum(counts.calls for counts in attn_dispatch.stats().values()))
    assert not counters["inductor"]["cudagraph_skips"]
    assert calls[-1] == calls[-2], "the operator ran in Python, not in a replay"


@pytest.mark.gpu
def test_reduce_overhead_draws_a_new_dropout_mask_in_each_replay():
    function = torch.compile(lambda q, k, v: attention(q, k, v, dropout_p=0.5), mode="reduce-overhead")
    arguments, d_out = identity_values(64, "cuda")
    masks = []
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        results = run(function, arguments, d_out, None)
        assert_backward_shares_the_mask(results)
        masks.append(results["out"] == 0)
    assert not torch.equal(masks[-1], masks[-2])


@pytest.mark.gpu
def test_compiled_backward_does_not_synchronise():
    function, arguments = compiled(call), moved(dense(140, 300), "cuda")
    function(**arguments).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(**arguments).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert arguments["q"].grad.isfinite().all()
