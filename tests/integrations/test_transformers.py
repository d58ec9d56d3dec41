"""Small random models against eager attention, on the CPU."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from attn_dispatch import InputError, UnsupportedError, configure
from attn_dispatch.backends.math.functions import Functions

from .checks import served
from .models import (
    FAMILIES,
    VOCABULARY,
    WINDOW,
    OneByOne,
    assert_agree,
    greedy,
    logits_and_gradients,
    packed_inputs,
    padded_batch,
    random_pair,
    transformers,
)

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(params=["key mask", "bounds"])
def _both_padding_forms(request, monkeypatch):
    """Padding becomes kv_starts and kv_lens only on a GPU; have the CPU take that path too."""
    if request.param == "bounds":
        monkeypatch.setattr("attn_dispatch._integrations.transformers.masks.BOUNDED_DEVICES", ("cpu",))


@pytest.fixture
def calls(monkeypatch):
    """The options, other than defaults, of each call to attention()."""
    from attn_dispatch._integrations.transformers import forward

    seen, attend = [], forward.attend

    def spy(q, k, v, options):
        seen.append({name: value for name, value in options.items() if value is not None})
        return attend(q, k, v, options)

    monkeypatch.setattr(forward, "attend", spy)
    return seen


@each_family
@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.usefixtures("_both_padding_forms")
def test_logits_and_gradients(family, padding):
    ours, eager = random_pair(family)
    batch = padded_batch(padding)
    with served(at_least=2):
        actual = logits_and_gradients(ours, batch, batch["attention_mask"])
    assert_agree(actual, logits_and_gradients(eager, batch, batch["attention_mask"]))


@each_family
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompt", [WINDOW - 2, WINDOW + 7])
@pytest.mark.usefixtures("_both_padding_forms")
def test_generation(family, padding, cache, prompt):
    ours, eager = random_pair(family)
    batch = padded_batch("none", prompt)
    batch["attention_mask"][0, :3] = padding == "none"
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with served(at_least=12):
        actual = ours.generate(**batch, **options, cache_implementation=cache)
    expected = eager.generate(**batch, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_agree(actual.logits, expected.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_prefill_in_chunks(cache):
    ours, eager = random_pair("gemma2")
    batch = padded_batch("left")
    assert greedy(ours, batch, prefill_chunk_size=7, cache_implementation=cache) == greedy(eager, batch)


@each_family
@pytest.mark.parametrize("how", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("rows", [1, 2])
def test_packed_sequences(family, how, rows):
    ours, eager = random_pair(family)
    inputs = packed_inputs(how, rows)
    if family == "gpt_oss" and how == "position_ids":
        # This model does not hand position_ids to its masks in every release, and we follow its eager self.
        expected = logits_and_gradients(eager, inputs)
    else:
        expected = logits_and_gradients(OneByOne(eager), inputs)
    assert_agree(logits_and_gradients(ours, inputs), expected)


def test_packing_and_padding_together():
    ours, eager = random_pair("mistral")
    inputs = packed_inputs("cu_seq_lens", rows=2)
    keep = inputs["attention_mask"]
    keep[1, -4:] = 0
    assert_agree(
        logits_and_gradients(ours, inputs, keep), logits_and_gradients(OneByOne(eager), inputs, keep)
    )


@pytest.mark.usefixtures("_both_padding_forms")
def test_structure_replaces_the_dense_mask(calls):
    model, _ = random_pair("mistral", num_hidden_layers=1)
    model(**padded_batch("none"))
    model(**padded_batch("left"))
    model(**packed_inputs("position_ids"))
    plain, padded, packed = calls
    assert all(call["causal"] and call["window"][0] == WINDOW - 1 and "bias" not in call for call in calls)
    assert not plain.keys() & {"mask", "kv_starts", "kv_lens"}
    assert (
        padded["mask"].shape == (3, 1, 1, 20)
        if "mask" in padded
        else padded["kv_starts"].tolist() == [9, 0, 2]
    )
    assert packed["cu_seqlens_q"].tolist() == [0, 9, 10, 20]


def test_a_users_4d_mask():
    ours, eager = random_pair("gemma2")
    seen = (torch.rand(3, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    additive = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
    batch = padded_batch("none")
    expected = logits_and_gradients(eager, batch | {"attention_mask": additive})
    for mask in (seen, additive):
        assert_agree(logits_and_gradients(ours, batch | {"attention_mask": mask}), expected)


def test_a_bidirectional_window(calls):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0
    )
    config = transformers.ModernBertConfig(vocab_size=VOCABULARY, local_attention=8, **sizes, **tokens)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    batch = padded_batch("right")
    expected = logits_and_gradients(model, batch, batch["attention_mask"], "last_hidden_state")
    model.set_attn_implementation("attn_dispatch")
    assert_agree(logits_and_gradients(model, batch, batch["attention_mask"], "last_hidden_state"), expected)
    assert calls[1]["window"] == (4, 4)


def masks_of_both(creator="create_causal_mask", **options):
    create = getattr(transformers.masking_utils, creator)
    padding = padded_batch("left")["attention_mask"]
    pair = random_pair("mistral", num_hidden_layers=1, attention_chunk_size=WINDOW)
    return [create(model.config, torch.empty(3, 20, 0), padding, None, **options) for model in pair]


def attend(mask, q_len=20, **options):
    generator = torch.Generator().manual_seed(2)
    q, k, v = (torch.randn(3, 2, length, 8, generator=generator) for length in (q_len, 20, 20))
    function = transformers.AttentionInterface()["attn_dispatch"]
    return function(torch.nn.Identity(), q, k, v, mask, **options)[0]


@pytest.mark.parametrize(
    ("creator", "options"),
    [
        ("create_causal_mask", {}),
        ("create_sliding_window_causal_mask", {}),
        ("create_chunked_causal_mask", {}),
        ("create_causal_mask", {"or_mask_function": lambda b, h, q, k: k < 12}),
        ("create_sliding_window_causal_mask", {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0}),
    ],
)
@pytest.mark.usefixtures("_both_padding_forms")
def test_any_use_of_our_mask_sees_eagers_values(creator, options):
    ours, eager = masks_of_both(creator, **options)
    assert_close(attend(ours)[:, 9:], attend(eager)[:, 9:])
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    for use in (
        torch.clone,
        lambda m: m[:, :, 2:],
        lambda m: m.data,
        lambda m: torch.cat([m, m]),
        lambda m: m.mT,
    ):
        assert torch.equal(use(masks_of_both(creator, **options)[0]), use(eager))


@pytest.fixture
def _functions_on_the_cpu(monkeypatch):
    from attn_dispatch._integrations.transformers import masks

    monkeypatch.setattr(masks, "fuses_functions", lambda device: True)
    monkeypatch.setattr(masks, "LEAST_SCORES_OF_FUNCTION", 0)


@pytest.mark.parametrize(
    ("creator", "options"),
    [
        ("create_chunked_causal_mask", {}),
        (
            "create_sliding_window_causal_mask",
            {"block_sequence_ids": (torch.arange(20) // 6 % 3 - 1).repeat(3, 1)},
        ),
    ],
)
@pytest.mark.usefixtures("_both_padding_forms", "_functions_on_the_cpu")
def test_overlays_become_functions(creator, options, calls):
    if options and not hasattr(transformers.masking_utils, "blockwise_overlay"):
        pytest.skip("this transformers has no block_sequence_ids")
    ours, eager = masks_of_both(creator, **options)
    assert_close(attend(ours)[:, 9:], attend(eager)[:, 9:])
    assert "mask_mod" in calls[0]
    assert "mask" not in calls[0] or calls[0]["mask"].shape == (3, 1, 1, 20)
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 20, 33, 60]))
    assert_close(attend(ours, **bounds), attend(eager == 0, **bounds))
    assert ours.to("meta").structure.mask.shape == (3, 1, 20, 20)
    assert torch.equal(ours.clone(), eager)


@pytest.mark.usefixtures("_functions_on_the_cpu")
def test_chunks_on_a_cache_that_has_dropped_keys(calls):
    from attn_dispatch._integrations.transformers.masks import create_mask

    hf, padding = transformers.masking_utils, torch.arange(27) >= torch.tensor([[0], [9], [2]])
    arguments = (3, 5, 20, 22, 7, hf.chunked_causal_mask_function(8, (~padding).sum(1)), padding)
    expected = hf.sdpa_mask(*arguments, allow_is_causal_skip=False)
    assert_close(attend(create_mask(*arguments, use_vmap=False), 5), attend(expected, 5))
    assert "mask_mod" in calls[0]


@pytest.mark.parametrize(
    ("settings", "fuses"),
    [({}, True), ({"arch": "sm_70"}, False), ({"backend": "cudnn"}, False), ({"no_flash_attn": True}, False)],
)
def test_functions_are_only_for_our_kernels(settings, fuses):
    from attn_dispatch._integrations.transformers.masks import fuses_functions

    with configure(**{"arch": "sm_90"} | settings):
        assert fuses_functions(torch.device("meta")) == fuses
        assert not fuses_functions(torch.device("cpu"))


def test_a_moved_mask_keeps_its_structure_and_an_edited_one_its_edits(calls):
    ours, eager = masks_of_both()
    moved = ours.to("cpu", torch.float64).contiguous().detach()
    assert moved.dtype == torch.float64
    assert_close(attend(moved)[:, 9:], attend(eager)[:, 9:])
    assert calls[0]["causal"]
    assert ours.to("meta").structure.mask.is_meta
    ours[..., 15] = eager[..., 15] = 0
    assert_close(attend(ours), attend(eager))


def test_no_mask_means_top_left_for_a_prefill_and_everything_for_one_query():
    seen = torch.ones(20, 20, dtype=torch.bool).tril()
    assert_close(attend(None, 5, is_causal=True), attend(seen[:5], 5))
    assert_close(attend(None, 1, is_causal=True), attend(seen[-1:], 1))
    assert_close(attend(None, is_causal=True, sliding_window=3), attend(seen.triu(-2)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, eager = random_pair("gemma2")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = padded_batch("right")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for model in (ours, eager):
        model.train()(**batch, labels=labels).loss.backward()
    assert_agree(*([p.grad for p in model.parameters()] for model in (ours, eager)))


needs_a_traceable_model = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="torch 2.6 can't trace transformers' own code in one graph"
)


@needs_a_traceable_model
@pytest.mark.parametrize("how", ["padded", "packed", "packed by a function", "by layer"])
def test_compiled(how, request):
    torch.compiler.reset()
    ours, eager = random_pair("gemma2")
    inputs = packed_inputs("position_ids") if "packed" in how else padded_batch("left")
    if "function" in how:
        request.getfixturevalue("_functions_on_the_cpu")
    for module in ours.model.layers if how == "by layer" else [ours]:
        module.compile(fullgraph=True, backend="aot_eager")
    keep = inputs.get("attention_mask")
    with (
        served(at_least=2),
        mock.patch.object(Functions, "hidden", autospec=True, side_effect=Functions.hidden) as hidden,
    ):
        assert_agree(logits_and_gradients(ours, inputs, keep), logits_and_gradients(eager, inputs, keep))
    assert any(each.args[0].span.call.mask_mod for each in hidden.call_args_list) == ("function" in how)


@needs_a_traceable_model
def test_a_static_caches_steps_share_one_compiled_graph():
    torch.compiler.reset()
    ours, eager = random_pair("llama", num_hidden_layers=1)
    graphs = []
    ours.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    batch = padded_batch("left")
    assert greedy(ours, batch, cache_implementation="static") == greedy(eager, batch)
    assert len(graphs) == 2  # The prefill and the step.


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("mpt", {"d_model": 16, "n_heads": 2, "n_layers": 1}), ("bloom", {"hidden_size": 16, "n_layer": 1})],
)
def test_models_that_would_never_call_us_are_refused(family, sizes):
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes)
    with pytest.raises(UnsupportedError, match="computes attention itself"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attn_dispatch")
    transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def test_unsupported_arguments_raise():
    with pytest.raises(UnsupportedError, match="'block_indices'"):
        attend(None, block_indices=torch.zeros(3, 20, 2))
    with pytest.raises(UnsupportedError, match="keyword arguments to the paged cache"):
        attend(None, read_index=[], cu_seq_lens_k={})
    with pytest.raises(UnsupportedError, match="with a paged cache"):
        attend(None, read_index=[], position_bias=torch.zeros(20, 20))
    with pytest.raises(InputError, match="both or neither"):
        attend(None, cu_seq_lens_q=torch.tensor([0, 60]))
    assert_close(attend(None, block_indices=None, block_table=None, use_cache=True), attend(None))


def test_importing_us_does_not_import_transformers():
    code = "import sys, attn_dispatch; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
