"""What the transformers tests share: small random models, batches and comparisons."""

import copy
import functools
import itertools

import pytest
import torch

import attn_dispatch

from .checks import relative_error

transformers = pytest.importorskip("transformers", minversion="5.4")
attn_dispatch.register_transformers()

VOCABULARY = 96
WINDOW = 6
LENGTHS = [9, 1, 10]  # Of packed sequences.

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    # Large enough for attention to be far from uniform, so that a wrong mask shows.
    "initializer_range": 0.1,
}
# Every token goes to every expert: otherwise rounding can flip a router's choice.
_FAMILIES = {
    "mistral": {"head_dim": 64, "sliding_window": WINDOW},
    "gemma2": {
        "head_dim": 64,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 32,
    },
    "gpt_oss": {"head_dim": 64, "sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 48,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
}
FAMILIES = list(_FAMILIES)
# With few heads, relu leaves several scores at exactly 0, and torch.topk breaks ties in no set order.
_SPARSE = _FAMILIES["deepseek_v3"] | {"index_topk": 5, "index_head_dim": 32, "index_n_heads": 24}
_FAMILIES |= {
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"indexer_types": ["full", "shared"]},
    "inkling2_text": {"head_dim": 16, "swa_head_dim": 16, "swa_num_attention_heads": 4}
    | {"swa_num_key_value_heads": 2, "sliding_window_size": WINDOW, "rel_extent": 8, "d_rel": 4}
    | {"layer_types": ["hybrid_sliding", "hybrid"], "unpadded_vocab_size": VOCABULARY}
    | {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2},
}


def random_pair(family, **changes):
    """Return a small model on attn_dispatch, and its twin on eager attention."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES.get(family, {}) | changes)
    build = functools.partial(
        transformers.AutoModelForCausalLM.from_config, experts_implementation="batched_mm"
    )
    if "num_experts_per_tok" not in _FAMILIES.get(family, {}):
        build = transformers.AutoModelForCausalLM.from_config
    ours = build(copy.deepcopy(config), attn_implementation="attn_dispatch").eval()
    eager = build(config, attn_implementation="eager").eval()
    eager.load_state_dict(ours.state_dict())
    return ours, eager


def downloaded(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"can't download {name}: {str(error).splitlines()[0]}")


def padded_batch(padding, length=20):
    """Return three rows of tokens, with "left" or "right" padding, or "holes", or "none"."""
    mask = torch.ones(3, length, dtype=torch.long)
    if padding == "left":
        mask[0, :9] = mask[2, :2] = 0
    elif padding == "right":
        mask[0, -9:] = mask[2, -2:] = 0
    elif padding == "holes":
        mask[0, 3:7] = mask[2, :2] = 0
    return {"input_ids": torch.randint(1, VOCABULARY, (3, length)), "attention_mask": mask}


def packed_inputs(how, rows=1):
    tokens = torch.randint(1, VOCABULARY, (rows, sum(LENGTHS)))
    inputs = {"input_ids": tokens, "position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None]}
    if how == "position_ids":
        return inputs | {"use_cache": False}
    # With an attention mask, transformers' own mask ignores the packing.
    bounds = torch.tensor([0, *itertools.accumulate(LENGTHS * rows)], dtype=torch.int32)
    longest = {"max_length_q": max(LENGTHS), "max_length_k": torch.tensor(max(LENGTHS))}
    mask = torch.ones_like(tokens)
    return inputs | longest | {"attention_mask": mask, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}


class OneByOne(torch.nn.Module):
    """Runs each packed sequence by itself."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, **unused):
        return {"logits": torch.cat([self.model(part).logits for part in input_ids.split(LENGTHS, 1)], 1)}


def logits_and_gradients(model, inputs, keep=None, output="logits"):
    """Return the outputs at the kept positions, and every parameter's gradient, flattened."""
    result = model(**inputs)[output]
    result = (result if keep is None else result[keep.bool()]).float()
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.device)
    parameters = [p for p in model.parameters() if p.requires_grad]
    grads = torch.autograd.grad((result * weights).sum(), parameters, allow_unused=True)
    return result.detach(), torch.cat([grad.flatten().float() for grad in grads if grad is not None])


def assert_agree(actual, expected):
    """For float32 models, whose rounding errors stay far below this."""
    for ours, eager in zip(actual, expected, strict=True):
        assert relative_error(ours, eager) < 1e-4


def greedy(model, inputs, tokens=10, **options):
    return model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options).tolist()
