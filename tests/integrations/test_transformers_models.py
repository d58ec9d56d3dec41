"""output_attentions, models with tables of layers, the stand-in flash_attn, and releases that are too old."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch

from .checks import served
from .models import (
    FAMILIES,
    VOCABULARY,
    assert_agree,
    logits_and_gradients,
    packed_inputs,
    padded_batch,
    random_pair,
    transformers,
)
from .stand_ins import undoing_patches

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def pair_of(loader, config):
    ours, eager = (
        loader.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("attn_dispatch", "eager")
    )
    for parameter in eager.parameters():  # SAM's begin at or near zero, which would hide its bias.
        torch.nn.init.normal_(parameter, std=0.2)
    ours.load_state_dict(eager.state_dict())
    return ours, eager


@pytest.mark.parametrize("family", FAMILIES)
def test_output_attentions(family):
    batch = padded_batch("left")
    ours, eager = (model(**batch, output_attentions=True).attentions for model in random_pair(family))
    assert len(ours) == 2
    assert_close(ours, [layer * batch["attention_mask"][:, None, :, None] for layer in eager])


def test_output_attentions_of_packed_sequences_and_of_generation():
    pair, packed, batch = random_pair("mistral"), packed_inputs("position_ids"), padded_batch("none")
    assert_close(*(model(**packed, output_attentions=True).attentions for model in pair))
    options = {"max_new_tokens": 3, "output_attentions": True, "return_dict_in_generate": True}
    assert_close(*(model.generate(**batch, do_sample=False, **options).attentions for model in pair))


def test_output_attentions_of_a_model_that_does_not_pass_the_argument_on():
    pair, batch = pair_of(transformers.AutoModel, transformers.GPT2Config(**SIZES)), padded_batch("none")
    ours, eager = (model(**batch, output_attentions=True).attentions for model in pair)
    assert len(ours) == 2
    assert_close(ours, eager)


def test_sam():
    vision = SIZES | {"image_size": 32, "patch_size": 4, "window_size": 3, "global_attn_indexes": [1]}
    config = transformers.SamConfig(
        vision_config=vision | {"output_channels": 32, "num_pos_feats": 16, "mlp_dim": 32},
        prompt_encoder_config={"hidden_size": 32, "image_size": 32, "patch_size": 4},
        mask_decoder_config=SIZES | {"mlp_dim": 32, "iou_head_hidden_dim": 8},
    )
    ours, eager = pair_of(transformers.AutoModel, config)
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32), "input_points": 32 * torch.rand(2, 1, 1, 2)}
    with served(at_least=2):
        pickle.loads(pickle.dumps(ours.vision_encoder))(inputs["pixel_values"])
    assert_agree(*(logits_and_gradients(model, inputs, output="pred_masks") for model in (ours, eager)))
    actual, expected = (model(**inputs, output_attentions=True) for model in (ours, eager))
    assert len(actual.vision_attentions) == 2
    assert_close(actual.vision_attentions, expected.vision_attentions)
    assert_close(actual.mask_decoder_attentions, expected.mask_decoder_attentions)


def test_git():
    sizes = SIZES | {"intermediate_size": 32}
    vision = sizes | {"image_size": 16, "patch_size": 8}
    config = transformers.GitConfig(vision_config=vision, vocab_size=VOCABULARY, **sizes)
    ours, eager = pair_of(transformers.AutoModelForCausalLM, config)
    inputs = padded_batch("right") | {"pixel_values": torch.randn(3, 3, 16, 16)}
    with served(at_least=2):
        actual = logits_and_gradients(ours, inputs)
    assert_agree(actual, logits_and_gradients(eager, inputs))


def test_granite_speech():
    if not transformers.GraniteSpeechForConditionalGeneration._supports_attention_backend:
        pytest.skip("this transformers does not say that the model takes other implementations")
    sizes = SIZES | {"intermediate_size": 32}
    config = transformers.GraniteSpeechConfig(
        text_config=sizes | {"model_type": "granite", "vocab_size": VOCABULARY + 1, "num_key_value_heads": 1},
        encoder_config={"input_dim": 8, "num_layers": 2, "hidden_dim": 16, "num_heads": 2, "context_size": 4},
        projector_config=sizes | {"model_type": "blip_2_qformer", "encoder_hidden_size": 16},
        audio_token_index=VOCABULARY,
        has_lora_adapter=False,
    )
    ours, eager = pair_of(transformers.AutoModelForSpeechSeq2Seq, config)
    inputs = padded_batch("left") | {"input_features": torch.randn(3, 15, 8)}
    inputs["input_ids"][:, 10:13] = VOCABULARY
    with served(at_least=5):
        actual = logits_and_gradients(ours, inputs, inputs["attention_mask"])
    assert_agree(actual, logits_and_gradients(eager, inputs, inputs["attention_mask"]))


@pytest.mark.filterwarnings("ignore:.*diffusers won't see")
def test_flash_attention_2_and_3_when_patch_imports_comes_second():
    probes = transformers.utils.import_utils
    with undoing_patches(), pytest.MonkeyPatch.context() as patch, served(at_least=12):
        probes.is_flash_attn_2_available()  # It remembers its answer.
        patch.setattr(probes, "is_torch_cuda_available", lambda: True)  # It refuses them without a GPU.
        attn_dispatch.patch_imports(replace=True, packages="all")
        runpy.run_path(str(Path(__file__).parent / "programs" / "flash_attention_model.py"))


@pytest.mark.parametrize("version", ["4.57.1", "5.0.0rc1", "5.3.0"])
def test_an_old_release_is_refused(monkeypatch, version):
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ImportError, match=f"5.4 or later, and found {version}"):
        attn_dispatch.register_transformers()
