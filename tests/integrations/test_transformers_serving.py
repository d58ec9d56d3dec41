"""Sparse models, sinks for each query, continuous batching, and batch invariance, in transformers."""

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch

from ..support.targets import TARGETS, on_targets
from .models import (
    VOCABULARY,
    assert_agree,
    greedy,
    logits_and_gradients,
    padded_batch,
    random_pair,
    transformers,
)

ATTEND = transformers.AttentionInterface()["attn_dispatch"]
batching = pytest.importorskip("attn_dispatch._integrations.transformers.batching")


@pytest.fixture
def given(monkeypatch):
    """Collects the names of the arguments that attention() gets."""
    from attn_dispatch._integrations.transformers import forward  # It needs transformers.
    from attn_dispatch._integrations.transformers.sparse import kind

    names, attend = set(), forward.attend

    def spy(q, k, v, options):
        names.update(name for name, value in options.items() if value is not None)
        return attend(q, k, v, options)

    for module in (forward, batching, kind):
        monkeypatch.setattr(module, "attend", spy)
    return names


@pytest.mark.parametrize(
    ("family", "argument"),
    [("deepseek_v32", "kv_indices"), ("glm_moe_dsa", "kv_indices"), ("inkling2_text", "return_lse")],
)
def test_models_that_pass_indices_or_sinks(family, argument, given):
    (ours, eager), batch = random_pair(family), padded_batch("left")
    keep = batch["attention_mask"]
    with attn_dispatch.configure(check_inputs=True):
        assert_agree(logits_and_gradients(ours, batch, keep), logits_and_gradients(eager, batch, keep))
        assert greedy(ours, batch, 4) == greedy(eager, batch, 4)
    assert argument in given
    actual, expected = (model(**batch, output_attentions=True).attentions for model in (ours, eager))
    assert_close(*([layer * keep[:, None, :, None] for layer in layers] for layers in (actual, expected)))


@pytest.mark.parametrize("q_len", [1, 30])
@pytest.mark.parametrize("heads", [(), (2,), (4,)])
def test_indices_apply_even_if_the_mask_leaves_them_out(q_len, heads):
    q, k, v = torch.randn(2, 4, q_len, 8), *torch.randn(2, 2, 2, 30, 8)
    indices, mask = torch.rand(2, *heads, q_len, 30).topk(9).indices, torch.rand(2, 1, q_len, 30) < 0.8
    listed = (indices[..., None] == torch.arange(30)).any(-2).view(2, -1, q_len, 30)
    expected = attn_dispatch.attention(q, k, v, mask=mask & listed.repeat_interleave(4 // listed.shape[1], 1))
    assert_close(ATTEND(None, q, k, v, mask, indices=indices)[0], expected.transpose(1, 2))


def test_a_sink_for_each_head_under_either_name():
    x, sinks = torch.randn(3, 1, 2, 5, 8), torch.randn(2)
    expected = ATTEND(None, *x, None, s_aux=sinks)[0]
    assert_close(ATTEND(None, *x, None, sinks=sinks)[0], expected)
    assert_close(ATTEND(None, *x, None, sinks=sinks.view(1, 2, 1, 1))[0], expected)


@pytest.mark.skipif(
    not batching.CAN_BATCH,
    reason="this transformers leaves the paged cache to the attention function",
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_generate_batch(family, device, given):
    ours, eager = (model.to(device) for model in random_pair(family))
    system = torch.randint(1, VOCABULARY, (9,)).tolist()
    prompts = [system + torch.randint(1, VOCABULARY, (length,)).tolist() for length in (1, 22, 5, 8)]
    # Prompts come in chunks, beside other requests' steps, and the later ones find the first pages there.
    sizes = {"page_size": 4, "num_blocks": 128, "max_batch_tokens": 16, "max_requests_per_batch": 3}
    results = ours.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes),
    )
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = greedy(eager, {"input_ids": torch.tensor([prompt], device=device)}, 6)
        assert result.generated_tokens == expected[0][len(prompt) :]
    assert "cu_seqlens_k" in given
    assert ("block_table" in given) == (family == "llama")
    assert ours.config._attn_implementation == "attn_dispatch"


def test_a_window_that_the_model_leaves_to_its_mask():
    layer = random_pair("gemma2")[0].model.layers[0].self_attn
    x, bounds = torch.randn(3, 1, 2, 20, 8), torch.tensor([0, 20])
    actual = ATTEND(layer, *x, None, read_index=[], cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)[0]
    assert_close(actual, ATTEND(layer, *x, None, sliding_window=layer.config.sliding_window)[0])


@on_targets(t for t in TARGETS if t.name in ("math-cpu", "emulated-flash-90", "flash-cuda"))
def test_a_models_attention_has_the_same_bits_alone_batched_chunked_and_decoded(target, monkeypatch):
    """Its other layers make no such promise, so the norm is left out and the linear ones add in float64."""
    if target.emulates:  # Padding then becomes bounds, as it does on a GPU.
        monkeypatch.setattr("attn_dispatch._integrations.transformers.masks.BOUNDED_DEVICES", ("cpu",))
    dtype = torch.float32 if target.backend == "math" else torch.float16
    model = random_pair("llama", num_hidden_layers=1)[0].to(target.device, dtype)
    batch = {name: x.to(target.device) for name, x in padded_batch("left", 200).items()}
    model.model.layers[0].input_layernorm = torch.nn.Identity()
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    for linear in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        linear.forward = lambda x, weight=linear.weight: (x.double() @ weight.double().T).to(dtype)
    outputs = []
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, x: outputs.append(x[0][0]))
    tokens = batch["input_ids"][:1, 9:]
    with torch.no_grad(), attn_dispatch.configure(batch_invariant=True, backend=target.backend):
        model(tokens)
        model(**batch, position_ids=(batch["attention_mask"].cumsum(1) - 1).clamp(min=0))
        cache = transformers.DynamicCache(config=model.config)
        for chunk in tokens.split([150, 39, 1, 1], 1):
            model(chunk, past_key_values=cache)
    alone, batched, *chunks = outputs
    assert torch.equal(batched[9:], alone)
    assert torch.equal(torch.cat(chunks), alone)
