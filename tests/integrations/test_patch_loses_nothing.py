"""A program that works without patch_sdpa() gives the same result with it."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attn_dispatch import patch_model, patch_sdpa

from .checks import served

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Block(nn.Module):
    def __init__(self, causal, biased):
        super().__init__()
        self.qkv, self.causal = nn.Linear(8, 24), causal
        self.register_buffer("bias", torch.randn(1, 2, 1, 1) if biased else None)

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], self.bias, is_causal=self.causal)


MODELS = {
    "causal": lambda: Block(True, False),
    "biased": lambda: Block(False, True),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True),
}


def trained(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    return out, torch.autograd.grad(out.sin().sum(), x)


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def penalty(model, x):
    x = x.clone().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


def tangent(model, x):
    with sdpa_kernel(SDPBackend.MATH):
        return func.jvp(model, (x,), (x.cos(),))


def by_sample(model, x):
    def loss(weights, row):
        return func.functional_call(model, weights, row[None]).sin().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def under(context):
    def program(model, x):
        with context():
            return model(x)

    return program


def shape_on_meta(model, x):
    return trained(copy.deepcopy(model).to("meta"), x.to("meta"))[0].shape


PROGRAMS = {
    "script": lambda m, x: trained(reloaded(torch.jit.script(m)), x),
    "trace": lambda m, x: trained(reloaded(torch.jit.trace(m, x, check_trace=False)), x[:, :3]),
    "fx": lambda m, x: trained(torch.fx.symbolic_trace(nn.Sequential(m)), x),
    "pickled fx": lambda m, x: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(nn.Sequential(m))))(x),
    "make_fx": lambda m, x: trained(make_fx(m)(x), x),
    "export": lambda m, x: trained(torch.export.export(m, (x,)).module(), x),
    "functionalize": lambda m, x: func.grad(lambda x: func.functionalize(m)(x).sin().sum())(x),
    "gradient penalty": penalty,
    "forward mode": tangent,
    "gradients by sample": by_sample,
    "jacrev": lambda m, x: func.jacrev(m)(x[:1, :2]),
    "checkpoint": lambda m, x: trained(lambda x: checkpoint(m, x, use_reentrant=False), x),
    "inference mode": under(torch.inference_mode),
    "default device": under(lambda: torch.device("cpu")),
    "flop counter": under(lambda: FlopCounterMode(display=False)),
    "saved on the CPU": under(torch.autograd.graph.save_on_cpu),
    "meta": shape_on_meta,
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("patch", ["of the process", "of another model"])
def test_same_result(program, build, patch):
    if program in ("script", "trace") and not hasattr(torch.jit, program):
        pytest.skip("this torch has no TorchScript")
    model, x = MODELS[build]().double(), torch.randn(3, 5, 8, dtype=torch.float64)
    # First, since TorchScript remembers what it has compiled.
    with patch_model(nn.Identity()) if patch == "of another model" else patch_sdpa():
        patched = PROGRAMS[program](model, x)
    assert_close(patched, PROGRAMS[program](model, x))


def test_fx_traces_arguments_that_are_symbolic():
    def attend(q, mask, rate, causal):
        return F.scaled_dot_product_attention(q, q, q, mask, rate, causal, scale=q.shape[-1] ** -1)

    try:
        torch.fx.symbolic_trace(attend)
    except TypeError:
        pytest.skip("this torch can't trace them even without the patch")
    q = torch.randn(1, 2, 3, 4)
    with patch_sdpa():
        graph = torch.fx.symbolic_trace(attend)
    assert_close(graph(q, None, 0.0, True), attend(q, None, 0.0, True))


def test_dropout_under_torchs_plain_kernel_is_torchs():
    q = torch.randn(1, 2, 8, 4)

    def program():
        torch.manual_seed(0)
        return penalty(lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), q)

    with patch_sdpa():
        patched = program()
    assert_close(patched, program())


def test_a_function_mode_can_replace_the_call():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is F.scaled_dot_product_attention else result

    q = torch.randn(1, 2, 3, 4)
    expected = 2 * F.scaled_dot_product_attention(q, q, q)
    with patch_sdpa(), Doubling(), served():
        assert_close(F.scaled_dot_product_attention(q, q, q), expected)
