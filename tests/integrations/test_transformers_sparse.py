"""transformers' models with an indexer, against eager attention."""

import collections
import gc
import importlib
import logging
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_dispatch
from attn_dispatch import UnsupportedError

from .checks import relative_error, served
from .models import (
    VOCABULARY,
    OneByOne,
    assert_agree,
    greedy,
    logits_and_gradients,
    packed_inputs,
    padded_batch,
    transformers,
)
from .sparse_models import FAMILIES, KINDS, sparse_pair

blocks, kind, known, latent, quantized, tokens = (
    pytest.importorskip(f"attn_dispatch._integrations.transformers.sparse.{name}")
    for name in ("blocks", "kind", "known", "latent", "quantized", "tokens")
)


@pytest.fixture
def calls(monkeypatch):
    """Collects the keys that attention() and select_keys() get from sparse layers, with the options."""
    seen, attend = collections.defaultdict(list), kind.attend

    def attends(q, k, v, options):
        seen["attention"].append((k, options))
        return attend(q, k, v, options)

    def selects(q, k, count, **options):
        seen["select_keys"].append((q, k))
        return attn_dispatch.select_keys(q, k, count, **options)

    monkeypatch.setattr(kind, "attend", attends)
    for module in (blocks, quantized, tokens):
        monkeypatch.setattr(module, "select_keys", selects)
    return seen


@pytest.fixture
def logged(caplog):
    known._log.cache_clear()
    with attn_dispatch.configure(log="info"), caplog.at_level(logging.INFO, "attn_dispatch.transformers"):
        yield caplog


def agree(ours, eager, batch):
    keep = batch.get("attention_mask")
    assert_agree(logits_and_gradients(ours, batch, keep), logits_and_gradients(eager, batch, keep))


def unpadded(length=20):
    return {"input_ids": torch.randint(1, VOCABULARY, (2, length))}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_text(family, calls):
    (ours, eager), batch = sparse_pair(family), padded_batch("left")
    agree(ours, eager, batch)
    assert len(calls["attention"]) == ours.config.num_hidden_layers
    assert calls.pop("select_keys")
    assert greedy(ours, batch, 5) == greedy(eager, batch, 5)
    assert any(q.shape[1] == 1 for q, _ in calls["select_keys"])
    for k, options in calls["attention"]:
        assert k.shape[2] < ours.config.num_attention_heads
        assert "mask" not in options


@pytest.mark.parametrize("family", [*KINDS, "glm5_next_text"])
def test_each_kind_of_padding(family):
    ours, eager = sparse_pair(family)
    for batch in (unpadded(), unpadded(3), padded_batch("right"), padded_batch("holes")):
        agree(ours, eager, batch)


@pytest.mark.parametrize("family", ["qwen4_text", "minimax_m3_vl_text"])
def test_runs_reach_attention_as_runs(family, calls):
    sparse_pair(family)[0](**padded_batch("left"))
    assert [options["index_block"] for _, options in calls["attention"]] == [4, 4]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", [*KINDS, "glm5_next_text"])
@torch.no_grad()
def test_a_cache_that_is_filled_in_steps(family, static):
    ours, eager = sparse_pair(family)
    for batch in (unpadded(24), padded_batch("left", 24), padded_batch("holes", 24)):
        ids, mask, results = batch["input_ids"], batch.get("attention_mask"), []
        for model in (ours, eager):
            cache = transformers.DynamicCache(config=model.config)
            if static:
                cache = transformers.StaticCache(config=model.config, max_cache_len=29)
            steps = [
                model(ids[:, start:end], None if mask is None else mask[:, :end], cache=cache).logits
                for start, end in [(0, 11), (11, 12), (12, 14), (14, 23), (23, 24)]
            ]
            results.append(torch.cat(steps, 1)[... if mask is None else mask.bool()])
        assert_agree(results[:1], results[1:])


@pytest.mark.parametrize("family", KINDS)
def test_generate_with_a_static_cache_and_with_beams(family, calls):
    (ours, eager), batch = sparse_pair(family), padded_batch("left")
    for options in ({"cache_implementation": "static"}, {"num_beams": 2}):
        calls.clear()
        assert greedy(ours, batch, 3, **options) == greedy(eager, batch, 3, **options)
        assert calls["select_keys"][0][0].shape[1] == 20


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen4_text", "glm5_next_text"])
def test_packed_sequences(family, calls):
    (ours, eager), inputs = sparse_pair(family), packed_inputs("cu_seq_lens")
    assert_agree(logits_and_gradients(ours, inputs), logits_and_gradients(OneByOne(eager), inputs))
    assert calls["select_keys"]


@pytest.mark.parametrize("family", ["minimax_m3_vl_text", "deepseek_v4", "kolibri1_1"])
def test_packing_that_the_indexer_would_ignore_is_refused(family):
    with pytest.raises(UnsupportedError, match="across the boundaries"):
        sparse_pair(family)[0](**packed_inputs("cu_seq_lens"))


@pytest.mark.parametrize("family", KINDS)
def test_positions_that_restart_mean_what_they_do_to_eager_attention(family):
    agree(*sparse_pair(family), packed_inputs("position_ids"))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_gradient_checkpointing(family, reentrant):
    (ours, eager), batch = sparse_pair(family), padded_batch("left")
    for model in (ours, eager):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**batch, use_cache=False).logits[batch["attention_mask"].bool()].square().sum().backward()
    grads = [[p.grad.flatten() for p in model.parameters() if p.grad is not None] for model in (ours, eager)]
    assert_agree([torch.cat(grads[0])], [torch.cat(grads[1])])


@pytest.mark.parametrize("family", KINDS)
@torch.no_grad()
def test_switching_implementations(family, calls):
    (ours, eager), batch = sparse_pair(family), padded_batch("left")
    assert list(ours.state_dict()) == list(eager.state_dict())
    first, own = ours(**batch).logits, eager(**batch).logits
    ours.set_attn_implementation("eager")
    eager.set_attn_implementation("attn_dispatch")
    calls.clear()
    assert torch.equal(ours(**batch).logits, own)
    assert not calls
    assert torch.equal(eager(**batch).logits, first)


@pytest.mark.parametrize("family", KINDS)
@torch.no_grad()
def test_attention_weights(family):
    (ours, eager), batch = sparse_pair(family), padded_batch("left")
    keep = batch["attention_mask"][:, None, :, None]
    actual, expected = (model(**batch, output_attentions=True).attentions for model in (ours, eager))
    assert len(actual) == ours.config.num_hidden_layers
    assert_agree(*([layer * keep for layer in layers] for layers in (actual, expected)))


@pytest.mark.parametrize("family", KINDS)
def test_no_tensor_has_a_row_for_each_query_and_a_column_for_each_key(family):
    length, shapes = 212, set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            matrices = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.dim() > 1]
            shapes.update(x.shape[-2:] for x in matrices if all(x.stride()[-2:]))
            return result

    ours, _ = sparse_pair(family, index_pool_size=256)
    with Recorder():
        ours(**padded_batch("left", length)).logits.sum().backward()
    assert (length, VOCABULARY) in shapes
    assert not [shape for shape in shapes if shape[0] == length and shape[-1] in (53, 54, 212, 213)]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_half_precision_reaches_the_indexer(family, calls):
    model = sparse_pair(family)[0].bfloat16()
    assert model(**unpadded()).logits.isfinite().all()
    # Dots rotates its indexer's queries and keys in float32.
    expected = torch.float32 if family == "dots3_note_text" else torch.bfloat16
    assert {x.dtype for pair in calls["select_keys"] for x in pair} == {expected}


@pytest.mark.parametrize("family", KINDS)
def test_autocast(family):
    # Every key is chosen, since rounding could change a choice.
    everything = {"index_topk": 24, "indexer_budget": 24, "index_topk_blocks": 6}
    (ours, eager), batch = sparse_pair(family, **everything), unpadded()
    exact = logits_and_gradients(eager, batch)
    with torch.autocast("cpu", torch.bfloat16):
        results = [logits_and_gradients(model, batch) for model in (ours, eager)]
    for actual, own, expected in zip(*results, exact, strict=True):
        assert relative_error(actual, expected) < 2 * relative_error(own, expected)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="fails in transformers' own code")
@pytest.mark.parametrize("family", KINDS)
def test_compiled(family, calls):
    ours, eager = sparse_pair(family, num_hidden_layers=2)
    ours.set_experts_implementation("batched_mm")
    ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    agree(ours, eager, unpadded() | {"use_cache": False})
    # In torch 2.9, transformers' window reaches us as a dense mask.
    if family != "deepseek_v4" or torch.__version__ >= "2.13":
        assert len(calls["attention"]) == 2
        assert calls["select_keys"]


@pytest.mark.parametrize("padding", ["left", "right"])
def test_an_indexer_that_chooses_from_a_pool_runs_in_chunks(padding, monkeypatch):
    monkeypatch.setattr(quantized.Quantized, "_CHUNK", 3 * 2 * 20 * 7)
    (ours, eager), batch = sparse_pair("kolibri1_1", index_pool_size=12), padded_batch(padding)
    agree(ours, eager, batch)
    if padding == "left":
        assert greedy(ours, batch, 3) == greedy(eager, batch, 3)


@pytest.mark.parametrize("local", [0, 1, 2])
def test_blocks_that_are_all_padding(local):
    ours, eager = sparse_pair("minimax_m3_vl_text", index_local_blocks=local, index_topk_blocks=3)
    batch = padded_batch("holes", 28)
    batch["attention_mask"][1, 11:21] = 0
    agree(ours, eager, batch)


def test_runs_without_the_unfinished_one():
    ours, other = sparse_pair("glm5_next_text", index_kpool_always_select_tail=False)
    other.model.set_attn_implementation("sdpa")  # The first tokens see no key, and eager attention averages.
    agree(ours, other, unpadded())


@pytest.mark.parametrize("family", KINDS)
def test_a_hook_on_the_indexer_is_honoured(family):
    (ours, eager), batch = sparse_pair(family), padded_batch("left")

    def negate(module, args, kwargs):
        if args:
            return (-args[0], *args[1:]), kwargs
        return args, kwargs | {"hidden_states": -kwargs["hidden_states"]}

    for model in (ours, eager):
        indexer = next(x for name, x in model.named_modules() if name.endswith("indexer"))
        indexer.register_forward_pre_hook(negate, with_kwargs=True)
    agree(ours, eager, batch)


def test_a_projection_that_is_not_linear_is_not_absorbed(calls, logged):
    ours, eager = sparse_pair("glm_moe_dsa")
    for model in (ours, eager):
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: out.tanh())
    agree(ours, eager, padded_batch("left"))
    assert len(calls["attention"]) == 1  # The second layer, on the first one's lists.
    assert "GlmMoeDsaAttention keeps the model's own dense path: its kv_b_proj" in logged.text


def test_lora_is_absorbed(calls):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["kv_b_proj"], r=2, init_lora_weights=False)
    ours, eager = (peft.get_peft_model(model, config) for model in sparse_pair("deepseek_v32"))
    eager.load_state_dict(ours.state_dict())
    agree(ours, eager, padded_batch("left"))
    assert len(calls["attention"]) == 2


@pytest.mark.parametrize("block", [None, (4, 8)])
def test_the_matrix_of_an_8_bit_projection(block):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    projection = fp8.FP8Linear(12, 10, block_size=block)
    projection.weight.data = torch.randn(10, 12).to(projection.weight.dtype)
    scales = projection.weight_scale_inv.data.uniform_(1, 2)
    if block:
        scales = scales[torch.arange(10)[:, None] // 4, torch.arange(12) // 8]
    assert latent.can_absorb(projection)
    assert_close(latent.matrix_of(projection, torch.empty(12)), projection.weight.float() * scales)


def test_a_dense_mask_takes_the_models_own_path(calls, logged):
    (ours, eager), batch = sparse_pair("deepseek_v4"), unpadded()
    seen = (torch.rand(2, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    masks = {"sliding_attention": torch.where(seen, 0.0, -1e30), "compression": torch.arange(21).repeat(2, 1)}
    assert_agree(*(logits_and_gradients(model, batch | {"attention_mask": masks}) for model in (ours, eager)))
    assert not calls
    assert "not a sliding window" in logged.text


def test_code_that_we_do_not_know_is_left_alone(calls, logged, monkeypatch):
    sparse_pair("deepseek_v32")
    module = importlib.import_module("transformers.models.deepseek_v32.modeling_deepseek_v32")
    original, select = module.DeepseekV32Attention.forward.__wrapped__, module.select_topk_indices
    monkeypatch.setattr(module.DeepseekV32Attention, "forward", original)
    monkeypatch.setattr(module, "select_topk_indices", lambda scores, budget: select(scores, budget - 2))
    monkeypatch.setattr(module, "select_indexer_tokens", module.select_indexer_tokens.__wrapped__)
    agree(*sparse_pair("deepseek_v32"), padded_batch("left"))
    assert module.DeepseekV32Attention.forward is original
    assert not calls
    assert "is not that of transformers 5.27" in logged.text


@pytest.mark.parametrize("family", KINDS)
@torch.no_grad()
def test_a_call_leaves_nothing_for_the_garbage_collector(family):
    model, alive = sparse_pair(family)[0], []
    projection = next(x for x in model.model.layers[0].self_attn.children() if isinstance(x, torch.nn.Linear))
    projection.register_forward_pre_hook(lambda module, args: alive.append(weakref.ref(args[0])))
    gc.disable()
    try:
        model(**unpadded())
        assert alive[0]() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*KINDS, "hy_v4", "glm5_next_text"])
def test_in_our_kernels(family):
    # In a first layer both indexers get the same numbers, so rounding can't part their choices.
    first = "compressed_sparse_attention" if family == "deepseek_v4" else "indexed_attention"
    sizes = {"num_hidden_layers": 1, "layer_types": [first], "indexer_types": ["full"]}
    sizes |= {
        "mlp_layer_types": FAMILIES[family].get("mlp_layer_types", ["dense"])[:1],
        "initializer_range": 0.1,
    }
    sizes |= {"kv_lora_rank": 64, "index_head_dim": 64, "indexer_head_dim": 64}
    ours, eager = (model.half().cuda() for model in sparse_pair(family, **sizes))
    batch = {name: x.cuda() for name, x in padded_batch("left", 40).items()}
    ids, keep = batch.values()
    with attn_dispatch.configure(priority=["flash"]), served("flash", at_least=3):
        results = [[*logits_and_gradients(model, batch, keep)] for model in (ours, eager)]
        for model, result in zip((ours, eager), results, strict=True):
            with torch.no_grad():
                cache = model(ids[:, :-1], keep[:, :-1], use_cache=True).cache
                result.append(model(ids[:, -1:], keep, cache=cache).logits.float())
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-2


def test_a_digest_depends_on_behaviour_alone():
    def f(x, n=1):
        return x[n:] + 1

    first = known.digest([f])

    def f(x: list, n: int = 1) -> list:
        """Words."""
        return (x[n:]) + 1

    assert known.digest([f]) == first

    def f(x, n=1):
        return x[:n] + 1

    assert known.digest([f]) != first
