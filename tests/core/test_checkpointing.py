"""A checkpoint's recomputation runs as its forward pass did, whichever blocks have begun or ended since."""

import contextlib
import functools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attn_dispatch
from attn_dispatch import configure, get_config, patch_model, patch_sdpa

TORCHS = functional.scaled_dot_product_attention


class Recomputed(torch.autograd.Function):
    """A reentrant checkpoint of the kind that DeepSpeed and Megatron have."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.state = function, torch.get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, d_out):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            return None, *torch.autograd.grad(ctx.function(x), x, d_out)


KINDS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "not reentrant": functools.partial(checkpoint, use_reentrant=False),
    "another library's": Recomputed.apply,
}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.settings_seen = []

    def forward(self, x):
        self.settings_seen.append(get_config())
        return functional.scaled_dot_product_attention(x, x.sin(), x.cos(), dropout_p=0.3)


def outside(layer):
    return contextlib.nullcontext()


BLOCKS = {
    "patch_sdpa": lambda layer: patch_sdpa(),
    "patch_model": lambda layer: patch_model(layer, backend="math"),
}


def gradient(function, forward, backward=outside, run=lambda function, x: function(x)):
    torch.manual_seed(0)
    x = torch.randn(1, 2, 16, 8, requires_grad=True)
    with forward(function):
        out = run(function, x)
    with backward(function):
        out.square().sum().backward()
    return x.grad


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", BLOCKS)
def test_backward_after_the_block(block, kind, recwarn):
    expected = gradient(Layer(), BLOCKS[block])
    assert not torch.allclose(expected, gradient(Layer(), outside))  # torch draws another mask.
    assert_close(gradient(Layer(), BLOCKS[block], run=KINDS[kind]), expected)
    assert functional.scaled_dot_product_attention is TORCHS
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
@pytest.mark.parametrize("block", BLOCKS)
def test_only_backward_inside_the_block(block, kind):
    assert_close(gradient(Layer(), outside, BLOCKS[block], KINDS[kind]), gradient(Layer(), outside))


@pytest.mark.parametrize("kind", KINDS)
def test_the_settings_are_those_of_the_forward_pass(kind):
    layer, before = Layer(), get_config()
    with patch_sdpa():
        gradient(
            layer, lambda _: configure(backend="math"), lambda _: configure(deterministic=True), KINDS[kind]
        )
    assert layer.settings_seen == [before.model_copy(update={"backend": "math"})] * 2
    assert get_config() == before


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_inside_the_checkpointed_function(kind):
    def function(x):
        with patch_sdpa(), configure(deterministic=True):
            x = layer(x)
        return attn_dispatch.attention(*[layer(x)] * 3, dropout_p=0.1)

    def block(_):
        return configure(backend="math")

    layer = Layer()
    expected = gradient(function, block)
    assert_close(gradient(function, block, run=KINDS[kind]), expected)
    assert layer.settings_seen == layer.settings_seen[:2] * 3


def _with_a_table(x):
    return {"score_mod": lambda s, b, h, p, j: s + x[b, h, p, j]}


TRAINED = {
    "a bias": lambda x: {"bias": x},
    "a shared bias": lambda x: {"bias": x[:1, :, :1].float()},
    "a bias with lists": lambda x: {"bias": x, "kv_indices": x.new_empty(2, 1, 300, 8, dtype=torch.int32)},
    "a captured table": _with_a_table,
}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("arch", ["sm_61", "sm_86", "sm_90", "sm_100"])
@pytest.mark.parametrize("case", TRAINED)
def test_with_dropout_the_backend_does_not_depend_on_what_is_trained(case, arch, deterministic):
    """A reentrant checkpoint's first run has no gradients, and backends draw different masks."""
    q = torch.empty(2, 4, 300, 64, device="meta", dtype=torch.float16)

    def backend(grad):
        x = q.new_empty(2, 4, 300, 300).requires_grad_(grad)
        with attn_dispatch.configure(arch=arch, deterministic=deterministic):
            return attn_dispatch.explain(q, q, q, dropout_p=0.25, **TRAINED[case](x)).backend

    assert backend(False) == backend(True)
