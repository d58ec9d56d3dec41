"""Restarting position_ids keep sequences apart where "flash_attention_2" does, and edits of a mask count."""

import contextlib
import functools

import pytest
import torch
from torch.testing import assert_close

from attn_dispatch._integrations.transformers import forward, masks, packing
from attn_dispatch._torch.schema import NAMES

from .models import (
    LENGTHS,
    VOCABULARY,
    OneByOne,
    assert_agree,
    logits_and_gradients,
    packed_inputs,
    padded_batch,
    random_pair,
    transformers,
)

TOKENS = sum(LENGTHS)
ONES = torch.ones(1, TOKENS, dtype=torch.long)


def compiled(module, fullgraph=True):
    torch.compiler.reset()
    # torch 2.6 can't trace transformers' own code in one graph.
    module.compile(fullgraph=fullgraph and torch.__version__ >= "2.7", backend="aot_eager")


def restarting():
    inputs = packed_inputs("position_ids")
    return {"input_ids": inputs["input_ids"], "position_ids": inputs["position_ids"]}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("given", ["cache", "ones", "ones without a cache", "static cache"])
def test_a_decoder(family, given):
    ours, eager = random_pair(family)
    inputs = restarting() | {
        "attention_mask": ONES if "ones" in given else None,
        "use_cache": "without" not in given,
    }
    if given == "static cache":
        inputs["past_key_values"] = transformers.StaticCache(config=ours.config, max_cache_len=32)
        with torch.no_grad():
            assert_agree([ours(**inputs).logits], [OneByOne(eager)(**inputs)["logits"]])
    else:
        assert_agree(logits_and_gradients(ours, inputs), logits_and_gradients(OneByOne(eager), inputs))


@pytest.mark.parametrize("how", ["whole", "by a function", "by layer"])
def test_compiled_graphs_pack_only_without_padding(how, monkeypatch):
    ours, eager = random_pair("mistral", num_hidden_layers=1, use_cache=False)
    if how == "by a function":
        monkeypatch.setattr(masks, "fuses_functions", lambda device: True)
    compiled(ours.model.layers[0] if how == "by layer" else ours)
    inputs = restarting() | {"attention_mask": ONES}
    assert_agree(logits_and_gradients(ours, inputs), logits_and_gradients(OneByOne(eager), inputs))
    keep = ONES * (torch.arange(TOKENS) < 18)
    for change in ({"attention_mask": keep}, {"position_ids": torch.arange(TOKENS)[None]}):
        assert_agree(*(logits_and_gradients(model, inputs | change, keep) for model in (ours, eager)))


@pytest.mark.parametrize(("mask", "compile"), [(None, False), (ONES, False), (ONES, True)])
def test_an_encoder_whose_positions_begin_at_2(mask, compile):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.RobertaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    tokens, positions = torch.randint(2, VOCABULARY, (1, TOKENS)), restarting()["position_ids"] + 2
    expected = torch.cat([model(part)[0] for part in tokens.split(LENGTHS, 1)], 1)
    model.set_attn_implementation("attn_dispatch")
    if compile:
        compiled(model)
    assert_agree([model(tokens, mask, position_ids=positions)[0].detach()], [expected.detach()])


@pytest.mark.parametrize("case", ["padding", "two rows", "a gap", "repeats", "a 4-D mask", "earlier tokens"])
@torch.no_grad()
def test_other_calls_stay_as_in_eager_attention(case):
    inputs, steps = restarting(), torch.arange(TOKENS)[None]
    inputs |= {
        "padding": {"attention_mask": ONES * (steps < 18)},
        "two rows": {"input_ids": inputs["input_ids"].repeat(2, 1)},
        "a gap": {"position_ids": steps + 7 * (steps > 9)},
        "repeats": {"position_ids": steps.clamp(max=5) + (steps - 12).clamp(min=0)},
        "a 4-D mask": {"attention_mask": torch.zeros(1, 1, TOKENS, TOKENS)},
        "earlier tokens": {},
    }[case]
    results = []
    for model in random_pair("llama", num_hidden_layers=1):
        cache = model(inputs["input_ids"][:, :3]).past_key_values if case == "earlier tokens" else None
        results.append([model(**inputs, past_key_values=cache).logits])
    assert_agree(*results)


@pytest.mark.parametrize("shape", [(3, 1, 6), (1, 6, 2), (6, 2)])
def test_coordinates_in_an_image_are_no_restarts(shape):
    attend = functools.partial(forward.attention_forward, torch.nn.Identity(), *torch.randn(3, 1, 2, 6, 8))
    assert_close(attend(position_ids=torch.zeros(shape, dtype=torch.long))[0], attend()[0])


@torch.inference_mode()
def test_positions_are_read_once_in_each_pass(monkeypatch):
    readings = []
    monkeypatch.setattr(packing, "boundaries", lambda ids: readings.append(ids) or masks.boundaries(ids))
    (ours, eager), inputs = random_pair("llama"), restarting()
    ours(**inputs)
    inputs["position_ids"].copy_(torch.arange(TOKENS))
    assert_agree([ours(**inputs).logits], [eager(**inputs).logits])
    assert len(readings) == 2


def hide_a_key(mask):
    mask[..., 3:, 2] = -1e9


def hide_through_a_view(mask):
    mask[:, 0, 3:].narrow(-1, 2, 1).fill_(-1e9)


def hide_between_graphs(mask):
    torch._dynamo.graph_break()
    hide_a_key(mask)
    torch._dynamo.graph_break()


def edited_pair(edit, layers=1):
    pair = random_pair("llama", num_hidden_layers=layers, use_cache=False)
    for model in pair:
        hook = lambda layer, args, kwargs: edit(kwargs["attention_mask"])  # noqa: E731
        model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    return pair


@pytest.mark.parametrize("edit", [hide_a_key, hide_through_a_view, hide_between_graphs])
def test_a_hook_edits_the_mask_in_a_compiled_model(edit):
    (ours, eager), batch = edited_pair(edit), padded_batch("right")
    compiled(ours, fullgraph=edit is not hide_between_graphs)
    with torch.inference_mode(edit is hide_through_a_view), torch.no_grad():
        assert_agree([ours(**batch).logits], [eager(**batch).logits])


@pytest.mark.parametrize("edit", [hide_a_key, hide_through_a_view])
@torch.no_grad()
def test_an_edit_in_one_compiled_layer_reaches_the_next(edit):
    (ours, eager), batch = edited_pair(edit, layers=2), padded_batch("right")
    compiled(ours.model.layers[0], fullgraph=False)
    # torch 2.14 assigns without asking the mask's class, and then refuses to write to its placeholder.
    refusals = (
        [torch._dynamo.exc.BackendCompilerFailed]
        if edit is hide_a_key and torch.__version__ >= "2.14"
        else []
    )
    with contextlib.suppress(*refusals):
        assert_agree([ours(**batch).logits], [eager(**batch).logits])


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 can't export transformers' own code")
def test_a_hook_edits_the_mask_in_an_exported_model():
    (ours, eager), batch = edited_pair(hide_a_key), padded_batch("right") | {"use_cache": False}
    with torch.no_grad():
        exported = torch.export.export(ours, (), batch, strict=False).module()
        assert_agree([exported(**batch).logits], [eager(**batch).logits])


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 breaks the graph where the mask is made")
@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_unedited_mask_keeps_its_structure_in_a_compiled_checkpoint(by_keyword):
    def layer(x, mask):
        return forward.attention_forward(None, x, x, x, mask)[0]

    def model(x):
        mask = masks.create_mask(2, x.shape[2], x.shape[2])
        args, kwargs = ((), {"mask": mask}) if by_keyword else ((mask,), {})
        return sum(
            torch.utils.checkpoint.checkpoint(layer, y, *args, use_reentrant=False, **kwargs)
            for y in (x, -x * 2)
        )

    torch.compiler.reset()
    x, graphs = torch.randn(2, 2, 6, 8, requires_grad=True), []
    torch._dynamo.mark_dynamic(x, 2)
    out = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)(x)
    assert_close(out, model(x))
    nodes = [node for graph in graphs[0].modules() for node in graph.graph.nodes]
    calls = [node.args for node in nodes if node.target == torch.ops.attn_dispatch.forward]
    assert [(call[NAMES.index("causal")], call[NAMES.index("bias")]) for call in calls] == [(True, None)] * 2
