"""The FLOP counter, the profiler, torch.jit.trace and ONNX export see attention."""

import io
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from attn_dispatch import UnsupportedError, attention, patch_sdpa

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def inputs(batch=2, q_len=5, kv_len=7):
    shapes = (batch, 4, q_len, 8), (batch, 2, kv_len, 8), (batch, 2, kv_len, 6)
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_flops_of_both_passes():
    q, k, v = inputs()
    with sdpa_kernel(SDPBackend.MATH):
        forward = flops(lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True))
    backward = 2 * (2 * 4 * 5 * 7) * (3 * 8 + 2 * 6)
    assert flops(lambda: attention(q, k, v, causal=True)) == forward
    assert flops(lambda: attention(*[x.transpose(1, 2) for x in (q, k, v)], layout="bshd")) == forward
    assert flops(lambda: attention(*[x.to("meta") for x in (q, k, v)])) == forward
    assert flops(lambda: attention(q, k, v).sum().backward()) == forward + backward
    assert flops(attention(q, k, v).sum().backward) == backward


def test_flops_of_packed_and_paged_calls():
    x, bounds = torch.randn(9, 2, 8), torch.tensor([0, 2, 9])
    packed = flops(lambda: attention(x, x, x, cu_seqlens_q=bounds, cu_seqlens_k=bounds))
    assert packed == 2 * 2 * (2**2 + 7**2) * 16
    pages, table = torch.randn(50, 2, 4, 8), {"block_table": torch.tensor([[3, 1]]), "kv_lens": bounds[1:2]}
    assert flops(lambda: attention(pages[:1, :, :1], pages, pages, **table)) == 2 * 2 * 8 * 16


def test_flops_count_only_listed_keys():
    x, listed = inputs(), torch.arange(3).expand(2, 1, 5, 3)
    expected = flops(lambda: attention(*inputs(kv_len=3)).sum().backward())
    assert flops(lambda: attention(*x, kv_indices=listed).sum().backward()) == expected


def test_flops_of_a_processs_first_call():
    program = """
import torch, attn_dispatch
from torch.utils.flop_counter import FlopCounterMode
with torch.inference_mode(), FlopCounterMode(display=False) as counter:
    attn_dispatch.attention(*torch.ones(3, 1, 1, 2, 8))
print(counter.get_total_flops())
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == "128\n"


def test_the_profiler_names_the_backend():
    with torch.profiler.profile() as profile:
        attention(*inputs(), backend="math").sum().backward()
    ours = {event.key: event.count for event in profile.key_averages() if "attn_dispatch" in event.key}
    assert ours == {"attn_dispatch::math": 1, "attn_dispatch::math_backward": 1}


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options, self.sinks = options, torch.nn.Parameter(torch.randn(4))

    def forward(self, q, k, v, lens):
        return attention(q, k, v, kv_lens=lens, sinks=self.sinks, return_lse=True, **self.options)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_trace_serves_other_inputs_and_trains():
    model = Model(causal=True, window=(3, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(model, (*inputs(1), torch.tensor([4])))
    torch.jit.save(traced, file := io.BytesIO())
    traced, x, lens = torch.jit.load(io.BytesIO(file.getvalue())), inputs(3, 4, 9), torch.tensor([9, 0, 5])
    results = [f(*x, lens) for f in (traced, model)]
    assert_close(*results)
    assert_close(*[torch.autograd.grad(out.sin().sum() + lse.sum(), x) for out, lse in results])


def through_onnx(model, example, other, dynamo):
    """Export with every batch and length dynamic, and run on `other`."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if not (dynamo or hasattr(torch.jit, "trace")):
        pytest.skip("this torch has no exporter that traces")
    if dynamo and torch.__version__ < "2.7":
        pytest.skip("this torch's dynamo exporter does not tell a model that it is being exported to ONNX")
    names = [f"x{i}" for i in range(len(example))]
    axes = [
        {0: "batch", 2: "q" if i == 0 else "k"} if x.dim() > 1 else {0: "batch"}
        for i, x in enumerate(example)
    ]
    if dynamo:
        shapes = [dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes]
        graph = torch.onnx.export(
            model, example, input_names=names, dynamic_shapes=shapes, dynamo=True
        ).model_proto
    else:
        options = {"input_names": names, "dynamic_axes": dict(zip(names, axes, strict=True))}
        torch.onnx.export(model, example, file := io.BytesIO(), dynamo=False, **options)
        graph = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in graph.graph.node} == {""}
    feed = {name: x.detach().numpy() for name, x in zip(names, other, strict=True)}
    return [*map(torch.from_numpy, runtime.InferenceSession(graph.SerializeToString()).run(None, feed))]


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo):
    model = Model(causal=True, window=(3, 0), softcap=2.0, alibi_slopes=torch.rand(4)).eval()
    other = (*inputs(3, 4, 9), torch.tensor([9, 0, 5]))
    assert_close(through_onnx(model, (*inputs(), torch.tensor([7, 3])), other, dynamo), [*model(*other)])


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_knows_padded_self_attention_by_the_sizes_that_it_runs_on(dynamo):
    model, other = Model(causal=True).eval(), (*inputs(3, 9, 9), torch.tensor([9, 0, 5]))
    assert_close(through_onnx(model, (*inputs(), torch.tensor([7, 3])), other, dynamo), [*model(*other)])


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_under_the_patch(dynamo):
    class Patched(torch.nn.Module):
        def forward(self, q):
            return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    other = inputs(3, 4)[0]
    with patch_sdpa():
        assert_close(through_onnx(Patched().eval(), inputs()[:1], [other], dynamo), [Patched()(other)])


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_with_listed_keys(dynamo):
    class Sparse(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, causal=True, kv_indices=(q[:, :2] @ k.transpose(2, 3)).topk(3)[1] - 1)

    other = inputs(3, 4, 9)
    assert_close(through_onnx(Sparse().eval(), inputs(), other, dynamo), [Sparse()(*other)])


def test_onnx_refuses_dropout():
    with pytest.raises(UnsupportedError, match="dropout"):
        through_onnx(Model(dropout_p=0.1), (*inputs(), torch.tensor([7, 3])), (), False)
