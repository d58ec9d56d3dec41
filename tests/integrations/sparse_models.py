"""A small random model of each family that has an indexer."""

import copy

import pytest
import torch

from .models import VOCABULARY, WINDOW, transformers

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,
    "moe_intermediate_size": 8,
    "num_experts_per_tok": 2,
    "layer_types": ["indexed_attention"] * 2,
}
_INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 6}
_LATENT = _INDEXER | {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 2,
    "mlp_layer_types": ["dense"] * 2,
    "n_group": 1,
    "topk_group": 1,
}
_SHARING = _LATENT | {"indexer_types": ["full", "shared"], "hc_sinkhorn_iters": 2}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_ROTARY = {"rope_type": "default", "rope_theta": 100.0}
_QWEN = _GROUPED | {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "hc_count": 2,
    "hc_lowrank": 8,
    "num_experts": 2,
    "shared_expert_intermediate_size": 8,
    "rope_parameters": _ROTARY | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
FAMILIES = {
    "deepseek_v32": _LATENT,
    "axk2": _LATENT,
    "dots3_note_text": _LATENT,
    "glm_moe_dsa": _SHARING,
    "glm5_next_text": _SHARING | {"qk_rope_head_dim": 0, "index_kpool": 3},
    "hy_v4": _SHARING,
    "hy_v4_vl_text": _SHARING | {"rope_parameters": _ROTARY | {"mrope_section": [2, 1, 1]}},
    "mistral_large4_text": _LATENT
    | {"num_hidden_layers": 3, "layer_types": ["indexed_attention"] * 3, "mlp_layer_types": ["dense"] * 3}
    | {
        "indexer_types": ["full", "shared", "full"],
        "no_rope_layers": [1, 1, 0],
        "kv_source_layers": [0, 0, 2],
    },
    "qwen4_text": _QWEN,
    "qwen4_exp_text": _QWEN,
    "qwen4_moe_text": _QWEN,
    "minimax_m3_vl_text": _GROUPED
    | {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 4, "index_topk_blocks": 2}
    | {"rotary_dim": 8, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32},
    "deepseek_v4": _INDEXER
    | {"num_hidden_layers": 3, "index_topk": 2, "head_dim": 32, "q_lora_rank": 16, "sliding_window": WINDOW}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
    | {"o_groups": 2, "o_lora_rank": 8, "n_routed_experts": 2, "mlp_layer_types": ["moe"] * 3}
    | {"hc_mult": 2, "hc_sinkhorn_iters": 2},
    "kolibri1_1": _GROUPED
    | {"index_topk": 3, "index_num_heads": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 2}
    | {"index_compression": 4, "index_pool_size": 64, "num_experts": 2, "mlp_only_intermediate_size": 32},
}
# One family of each kind.
KINDS = ["glm_moe_dsa", "qwen4_text", "minimax_m3_vl_text", "deepseek_v4", "kolibri1_1"]

# These generate text only together with a vision tower.
_WITH_VISION = ("dots3_note_text", "glm5_next_text", "hy_v4_vl_text", "mistral_large4_text")


class WithHead(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A text model with the smallest head that generate() accepts."""

    _supports_attention_backend = supports_gradient_checkpointing = True

    def __init__(self, config, model):
        super().__init__(config)
        self.model, self.head = model, torch.nn.Linear(config.hidden_size, VOCABULARY)

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None, **inputs):
        out = self.model(input_ids, attention_mask, position_ids, cache=cache, **inputs)
        logits = self.head(out.last_hidden_state)
        return transformers.modeling_outputs.CausalLMOutputWithPast(logits=logits, cache=out.cache)


def sparse_pair(family, **changes):
    """Return a small model on attn_dispatch, and its twin on eager attention."""
    if not hasattr(transformers.masking_utils, "create_compression_mask"):
        pytest.skip("this transformers has earlier sparse layers")
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_COMMON | FAMILIES[family] | changes))

    def build(implementation):
        own = copy.deepcopy(config)
        if family not in _WITH_VISION:
            return transformers.AutoModelForCausalLM.from_config(own, attn_implementation=implementation)
        kind = getattr(transformers, type(own).__name__.replace("Config", "Model"))
        return WithHead(own, kind._from_config(own, attn_implementation=implementation))

    ours, eager = build("attn_dispatch").eval(), build("eager").eval()
    with torch.no_grad():  # Some begin as constants, which would hide a mix-up of heads.
        for parameter in ours.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    eager.load_state_dict(ours.state_dict())
    return ours, eager
