"""compat.varlen_attn, and torch's own varlen_attn and flex_attention where they are patched."""

import inspect
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention as switch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

from attn_dispatch import InputError, compat, patch_model, patch_sdpa
from attn_dispatch._integrations.pytorch import reach
from attn_dispatch._integrations.pytorch.patch import Patch
from attn_dispatch._tools.cli import main

from .checks import counted, relative_error, served

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:return_lse is deprecated"
)

Q_BOUNDS, KV_BOUNDS = [0, 3, 12, 13], [0, 5, 14, 20]


def packed(device="cpu", dtype=torch.float64):
    shapes = (13, 4, 64), (20, 2, 64), (20, 2, 64)
    tensors = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    bounds = [torch.tensor(x, device=device, dtype=torch.int32) for x in (Q_BOUNDS, KV_BOUNDS)]
    return *tensors, *bounds, 9, 9


def by_hand(q, k, v, window=(-1, -1), used=(5, 9, 6)):
    outs, lses = [], []
    for (first, last), start, count in zip(itertools.pairwise(Q_BOUNDS), KV_BOUNDS, used, strict=False):
        keys, values = (x[start : start + count].repeat_interleave(2, 1).double() for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q[first:last].double(), keys) / 8
        ahead = (torch.arange(count) - torch.arange(count - (last - first), count)[:, None]).to(q.device)
        left, right = (99 if side < 0 else side for side in window)
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
        outs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), values))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses, 1)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0), (1, 2)])
def test_varlen_attn(window):
    given = packed()
    found = compat.varlen_attn(
        *given, window_size=window, enable_gqa=True, return_aux=SimpleNamespace(lse=True)
    )
    expected = by_hand(*given[:3], window)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), given[:3]) for out, _ in (found, expected)))


@torch.no_grad()
def test_varlen_attn_on_a_cache():
    q, k, v, q_bounds, *rest = packed()
    options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": torch.tensor([4, 9, 2]).int()}
    expected, _ = by_hand(q, k, v, (-1, 0), (4, 9, 2))
    assert_close(compat.varlen_attn(q, k, v, q_bounds, *rest, **options, num_splits=1), expected)
    table = (torch.tensor(KV_BOUNDS[:3])[:, None] + torch.arange(9)).clamp(max=19).int()
    pages = k[:, None], v[:, None]
    assert_close(compat.varlen_attn(q, *pages, q_bounds, None, 9, 9, **options, block_table=table), expected)
    with pytest.raises(InputError, match="seqused_k"):
        compat.varlen_attn(q, *pages, q_bounds, None, 9, 9, enable_gqa=True, block_table=table)
    with pytest.raises(InputError, match="enable_gqa=True"):
        compat.varlen_attn(q, k, v, q_bounds, *rest)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier releases have fewer arguments")
def test_varlen_attn_has_torchs_signature():
    from torch.nn.attention.varlen import varlen_attn

    ours, theirs = (inspect.signature(f).parameters.values() for f in (compat.varlen_attn, varlen_attn))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_switch_reaches_varlen_attn_and_sdpa(compiled, device):
    varlen_attn = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
    if "window_size" not in inspect.signature(varlen_attn).parameters:
        pytest.skip("this torch's varlen_attn has no window")
    q, k, v, *rest = packed(device, torch.bfloat16)
    given = q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), *rest
    torch.compiler.reset()
    function = torch.compile(varlen_attn, backend="aot_eager", fullgraph=True) if compiled else varlen_attn
    switch.activate_flash_attention_impl("attn_dispatch")
    try:
        with counted(2):
            out = function(*given, window_size=(-1, 0))
            torch.nn.functional.scaled_dot_product_attention(q, q, q)
    finally:
        switch.restore_flash_attention_impl()
    assert relative_error(out.detach(), by_hand(q, k, v, (-1, 0))[0].detach()) < 1e-2
    with counted(0):
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
        if device == "cuda":
            assert relative_error(out.detach(), varlen_attn(*given, window_size=(-1, 0)).detach()) < 1e-2


def flex_inputs(device="cpu", dtype=torch.float32, length=20):
    torch.compiler.reset()
    mask = flex.create_block_mask(lambda b, h, p, j: p >= j, None, None, length, length, device=device)
    return *torch.randn(3, 2, 2, length, 64, device=device, dtype=dtype), mask


def tilted(score, b, h, p, j):
    return score + (j - p) * 0.1


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_is_served_unless_only_torch_can(compiled):
    q, k, v, mask = flex_inputs()
    slopes = torch.rand(9).unbind()

    def captures_too_many(score, b, h, p, j):
        for slope in slopes:
            score = score + slope * j * 0.01
        return score

    whole = torch.__version__ >= "2.8"  # Earlier, Dynamo breaks the graph at an exception class of ours.
    function = (
        torch.compile(flex_attention, backend="aot_eager", fullgraph=whole) if compiled else flex_attention
    )
    for score_mod, calls in ((tilted, 1), (captures_too_many, 0)):
        with patch_sdpa(), counted(0):
            expected = function(q, k, v, score_mod, block_mask=mask)
        with Patch(reach.EVERYTHING), counted(calls):
            assert_close(function(q, k, v, score_mod, block_mask=mask), expected)


def test_patch_model_reaches_a_compiled_flex_attention():
    class Layer(torch.nn.Module):
        def forward(self):
            return function(q, k, v, block_mask=mask)

    q, k, v, mask = flex_inputs()
    layer, function = Layer(), torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    with patch_model(layer, backend="math"):
        with counted(0):
            expected = Layer()()
        with served("math"):
            assert_close(layer(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("dtype", "calls"), [(torch.bfloat16, 1), (torch.float64, 0)])
def test_a_compiled_flex_attention_is_served_only_by_fused_kernels(dtype, calls, dynamic):
    q, k, v, mask = flex_inputs("cuda", dtype, 256)
    expected = compat.flex_attention(q.double(), k.double(), v.double(), tilted, mask)
    with Patch(reach.EVERYTHING), counted(calls):
        function = torch.compile(flex_attention, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        out = function(q, k, v, tilted, mask)
    assert relative_error(out, expected) < 1e-2


PROGRAM = """
import functools, sys, torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

assert not {"torch._dynamo", "torch.nn.attention.flex_attention"} & set(sys.modules)
if sys.argv[1:] and hasattr(torch.nn.attention, "activate_flash_attention_impl"):
    torch.nn.attention.activate_flash_attention_impl("FA3")
    assert torch.nn.attention.current_flash_attention_impl() == "FA3"

def policy(context, operator, *args, **kwargs):
    saved = operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

def layer(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).sin()

x = torch.arange(128.0).cos().view(1, 2, 4, 16).requires_grad_()
contexts = functools.partial(create_selective_checkpoint_contexts, policy)
for function in (checkpoint, torch.compile(lambda *a, **k: checkpoint(*a, **k), backend="aot_eager")):
    function(layer, x, use_reentrant=False, context_fn=contexts).sum().backward()

from torch.nn.attention.flex_attention import flex_attention
out = flex_attention(*[x.detach()] * 3, lambda score, b, h, p, j: score - j)
print((x.grad + out).flatten().tolist())
"""


def test_a_program_with_selective_checkpointing_with_and_without_run(tmp_path, capfd):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    expected = subprocess.run([sys.executable, program], capture_output=True, check=True).stdout
    assert main(["run", "--json", str(program), "on Hopper"]) == 0
    out, err = capfd.readouterr()
    assert_close(*(torch.tensor(json.loads(text)) for text in (out, expected)))
    (report,) = [json.loads(line) for line in err.splitlines() if line.startswith("{")]
    assert sum(report["calls"].values()) == 3
