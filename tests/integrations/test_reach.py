"""patch_sdpa() reaches every caller of torch's operator, and jagged tensors."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attn_dispatch import configure, patch_sdpa

from .checks import counted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors")

EARLY = F.scaled_dot_product_attention
aten = torch.ops.aten


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def early(x):
    return EARLY(x, x.sin(), x.cos(), is_causal=True, scale=0.3)


def by_name(x):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True, scale=0.3)


class Early(nn.Module):
    def forward(self, x):
        return early(x)


def trained(function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return out, torch.autograd.grad(out.square().sum(), x)


CALLERS = {
    "imported earlier": lambda x: early,
    "operator": lambda x: (
        lambda x: aten.scaled_dot_product_attention(x, x.sin(), x.cos(), None, 0, True, scale=0.3)
    ),
    "script": lambda x: torch.jit.script(by_name) if hasattr(torch.jit, "script") else pytest.skip(),
    "exported": lambda x: torch.export.export(Early(), (x,)).module(),
    "compiled": lambda x: torch.compile(early, backend="aot_eager", fullgraph=True),
    "compiled by name": lambda x: torch.compile(by_name, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_callers_of_the_operator(caller, device):
    x = torch.randn(2, 3, 9, 16, device=device)
    expected, function = trained(early, x), CALLERS[caller](x)
    with patch_sdpa(), counted(1):
        assert_near(trained(function, x), expected)
    # In inference mode, older compilers take the operator apart before any kernel of ours sees it.
    is_exempt = caller == "compiled" and torch.__version__ < "2.13"
    with patch_sdpa(), contextlib.nullcontext() if is_exempt else counted(1), torch.inference_mode():
        assert_near(function(x.clone()), expected[0])
    with counted(0):
        early(x)


def test_the_compilers_disk_cache_keeps_patched_graphs_apart(device):
    x = torch.randn(2, 3, 8, 16, device=device)
    for block, calls in ((contextlib.nullcontext, 0), (patch_sdpa, 1), (contextlib.nullcontext, 0)):
        torch.compiler.reset()
        with block(), counted(calls):
            torch.compile(lambda x: EARLY(x, x, x))(x)


def test_an_exported_graph_keeps_torchs_operators():
    with patch_sdpa():
        program = torch.export.export(Early(), (torch.randn(2, 3, 9, 16),)).run_decompositions()
    assert "attn_dispatch" not in program.graph_module.code


@pytest.mark.parametrize("function", [early, by_name])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_plain_kernel_is_torchs(function, compiled, device):
    def plain(x):
        with sdpa_kernel(SDPBackend.MATH):
            return function(x)

    x = torch.randn(2, 3, 9, 16, device=device)
    expected = plain(x)
    with patch_sdpa(), counted(0):
        assert_close(
            (torch.compile(plain, backend="aot_eager", fullgraph=True) if compiled else plain)(x), expected
        )


def test_the_sdpa_backend_does_not_come_back(device):
    x = torch.randn(2, 3, 9, 16, device=device)
    expected = trained(early, x)
    with patch_sdpa(), configure(backend="sdpa"), counted(2):
        assert_near([trained(early, x), trained(by_name, x)], [expected] * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both"])
@pytest.mark.parametrize("kind", ["attention", "layer", "encoder"])
def test_fast_paths(kind, masks, mode, device):
    layer = nn.TransformerEncoderLayer(32, 2, 16, batch_first=True, device=device).eval()
    nn.init.normal_(layer.self_attn.in_proj_bias)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(3, 7, 32, device=device)
    padding = (
        (torch.arange(7) >= torch.tensor([[7], [2], [5]])).to(device)
        if masks in ("padding", "both")
        else None
    )
    causal = (
        torch.ones(7, 7, dtype=torch.bool, device=device).triu(1) if masks in ("causal", "both") else None
    )

    @mode()
    def run():
        if kind == "attention":
            return layer.self_attn(x, x, x, padding, False, causal)
        return (layer if kind == "layer" else encoder)(x, causal, padding)

    expected = run()
    with patch_sdpa(), counted(1):
        assert_near(run(), expected)


@torch.no_grad()
def test_the_fast_path_still_returns_weights(device):
    layer = nn.MultiheadAttention(32, 2, batch_first=True, device=device).eval()
    x = torch.randn(3, 7, 32, device=device)
    expected = layer(x, x, x)
    with patch_sdpa():
        assert_close(layer(x, x, x), expected)


@pytest.mark.parametrize("way", ["by name", "imported earlier", "compiled"])
@pytest.mark.parametrize("kind", ["plain", "causal", "cross"])
def test_jagged_tensors(kind, way, device):
    lengths = [3, 9, 1]
    kv_lengths, causal = [5, 2, 4] if kind == "cross" else lengths, kind == "causal"
    leaves = [
        torch.randn(sum(n), 2, 16, device=device, requires_grad=True) for n in (lengths, *[kv_lengths] * 2)
    ]
    q_bounds = torch.tensor([0, 3, 12, 13], device=device)
    kv_bounds = torch.tensor([0, 5, 7, 11], device=device) if kind == "cross" else q_bounds

    def attend(*tensors):
        function = EARLY if way == "imported earlier" else F.scaled_dot_product_attention
        out = function(*[x.transpose(1, 2) for x in tensors], is_causal=causal)
        return (out.transpose(1, 2) + 0 * tensors[0]).values()  # The sum needs the query's own ragged size.

    rows = zip(leaves[0].split(lengths), *(x.split(kv_lengths) for x in leaves[1:]), strict=True)
    expected = torch.cat([EARLY(*[x.transpose(0, 1) for x in row], is_causal=causal) for row in rows], 1)
    expected = expected.transpose(0, 1)
    jagged = map(torch.nested.nested_tensor_from_jagged, leaves, (q_bounds, kv_bounds, kv_bounds))
    with patch_sdpa(), counted(1):
        out = (torch.compile(attend, backend="aot_eager", fullgraph=True) if way == "compiled" else attend)(
            *jagged
        )
    assert_near(out, expected)
    assert_near(*(torch.autograd.grad(x.square().sum(), leaves) for x in (out, expected)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("saved", "calls"), [(aten._scaled_dot_product_cudnn_attention.default, 1), (aten.mm.default, 2)], ids=str
)
def test_selective_checkpointing_follows_the_policy_for_torchs_attention(saved, calls, compiled, device):
    contexts = functools.partial(create_selective_checkpoint_contexts, [saved])

    def layer(x):
        return checkpoint(lambda x: by_name(x).sin(), x, use_reentrant=False, context_fn=contexts)

    x = torch.randn(2, 3, 9, 16, device=device)
    expected = trained(layer, x)
    function = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with patch_sdpa(), counted(calls):
        assert_near(trained(function, x), expected)
