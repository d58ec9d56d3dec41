"""patch_model() serves one module's attention, under its own settings, and nothing else."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from attn_dispatch import ConfigError, InputError, attention, configure, get_config, patch_model

from .checks import counted, served

TORCHS = [F.scaled_dot_product_attention]  # In a list, where patch_model() does not replace it.


class Attention(nn.Module):
    def __init__(self, early=False):
        super().__init__()
        self.project, self.early = nn.Linear(8, 8), early

    def forward(self, x, causal=True):
        function = imported_earlier if self.early else F.scaled_dot_product_attention
        return function(self.project(x), x, x, is_causal=causal)


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList([Attention(), Attention(early=True)]), reentrant

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x

    def decode(self, x):
        return self.layers[1](x)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self):
        return self.function()


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(2, 2, 5, 8)


def trained(function, x):
    x = x.clone().requires_grad_()
    out = function(x)
    out.square().sum().backward()
    return out, x.grad


def compiled(function, fullgraph=True):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def test_only_the_model_is_served_and_only_until_remove(x):
    model, other = Model(), Model()
    expected, attributes, settings = trained(model, x), set(vars(model)), get_config()
    with patch_model(model, backend="math") as handle:
        with served("math"), counted(3):
            assert_close(trained(model, x), expected)
            model.decode(x)
        with counted(0):
            other(x)
            bias = causal_lower_right(3, 5)
            for function in (F.scaled_dot_product_attention, *TORCHS):
                assert_close(
                    function(x[:, :, :3], x, x, bias), function(x[:, :, :3], x, x, bias._materialize())
                )
        with served("sdpa"):
            attention(x, x, x)
        assert get_config() == settings
        assert list(inspect.signature(model.layers[0].forward).parameters) == ["x", "causal"]
        handle.remove()
        with counted(0):
            model(x)
    assert set(vars(model)) == attributes
    assert F.scaled_dot_product_attention is imported_earlier is TORCHS[0]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_inside_the_model(reentrant, x):
    model = Model(reentrant)
    expected = trained(model, x)
    with patch_model(model, backend="math"), served("math"), counted(4):
        assert_close(trained(model, x), expected)


@pytest.mark.parametrize("reentrant", [None, False])
def test_compiled_models_of_one_class_keep_their_own_settings(reentrant, x):
    first, second, plain = (Model(reentrant) for _ in range(3))
    expected = trained(first, x)
    with patch_model(first, backend="math"), patch_model(second, backend="sdpa"):
        with served("math", 2):
            assert_close(trained(compiled(first), x), expected)
        with served("sdpa", 2):
            trained(compiled(second), x)
        with counted(0):
            trained(compiled(plain), x)
    with counted(0):
        trained(compiled(first), x)


@pytest.mark.parametrize("reentrant", [None, False])
def test_a_patched_layer_inside_a_compiled_model(reentrant, x):
    model = Model(reentrant)
    expected = trained(model, x)
    # torch 2.6 leaves such a checkpoint uncompiled.
    function = compiled(model, fullgraph=reentrant is None or torch.__version__ >= "2.8")
    with patch_model(model.layers[1], backend="math"), served("math"), counted(1 if reentrant is None else 2):
        assert_close(trained(function, x), expected)


def test_a_model_that_was_compiled_first_and_has_a_graph_break(x):
    class Broken(Model):
        def forward(self, x):
            x = self.layers[0](x)
            torch._dynamo.graph_break()
            return F.scaled_dot_product_attention(x, x, x)

    model = compiled(Broken(), fullgraph=False)
    expected = model(x)
    with patch_model(model, backend="math"), served("math"), counted(2):
        assert_close(model(x), expected)
    with counted(0):
        model(x)


def test_other_threads_are_left_alone(x):
    def in_thread():
        with counted(0):
            Model()(x)
            compiled(Model())(x)
        return get_config().backend

    with ThreadPoolExecutor(1) as pool:
        model = Calling(lambda: (get_config().backend, pool.submit(in_thread).result()))
        with patch_model(model, backend="math"):
            assert model() == ("math", "auto")


def test_the_nearest_patch_takes_precedence_and_the_process_gives_the_rest():
    inner = Calling(get_config)
    outer = Calling(inner)
    rule = {"when": {"dtype": "float32"}, "prefer": ["math"]}
    with configure(backend="math", deterministic=True, rules=[rule]) as expected:
        pass
    with patch_model(inner, backend="math"), patch_model(outer, backend="sdpa", rules=[rule]):
        with configure(deterministic=True, backend="flash"):
            assert outer() == expected
        assert not outer().deterministic


def test_an_interrupt_ends_the_scope():
    def interrupt():
        raise KeyboardInterrupt

    model = Calling(interrupt)
    with patch_model(model, backend="math"):
        with pytest.raises(KeyboardInterrupt):
            model()
        assert get_config().backend == "auto"


def test_copies_use_their_own_weights(x):
    model = Attention()
    with patch_model(model):
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        expected = model(x)
        nn.init.zeros_(model.project.weight)
        for each in copies:
            assert_close(each(x), expected)
            with patch_model(each, backend="math"), served("math"):
                each(x)


@torch.no_grad()
@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_layers(training, x):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True).train(training)
    expected = layer(x[0])
    with patch_model(layer, backend="math"), served("math"), counted(2):
        assert_close([layer(x[0]), compiled(layer)(x[0])], [expected] * 2)


def test_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).eval()
    options = {"inputs": torch.randint(3, 32, (2, 5)), "min_new_tokens": 3, "max_new_tokens": 3}
    expected = model.generate(**options)
    with patch_model(model, backend="math"), served("math"), counted(3):
        assert_close(model.generate(**options), expected)


def test_errors():
    with pytest.raises(InputError, match=r"module: expected a torch\.nn\.Module"):
        patch_model(len)
    with pytest.raises(ConfigError, match=r"patch_model\(\).*precision"):
        patch_model(Model(), precison="8bit")
    with pytest.raises(ConfigError, match="whole process"):
        patch_model(Model(), log="info")
    assert F.scaled_dot_product_attention is TORCHS[0]
