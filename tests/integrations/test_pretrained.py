"""Pretrained models against eager attention. They download from Hugging Face, and skip without it."""

import os

import pytest
import torch

import attn_dispatch

from .checks import relative_error, served
from .models import (
    assert_agree,
    downloaded,
    greedy,
    logits_and_gradients,
    transformers,
)

SENTENCES = [
    "The capital of France is",
    "A kernel that reads each key once is limited by the speed of memory, not by arithmetic, and so",
    "She opened the door and",
]


def on_both(model, run):
    """Return what `run` gives on attn_dispatch, which must serve it, and on eager attention."""
    with served():
        ours = run()
    model.set_attn_implementation("eager")
    before = attn_dispatch.stats()
    eager = run()
    assert attn_dispatch.stats() == before
    return ours, eager


def load(loader, name, dtype=torch.float32):
    return downloaded(loader, name, attn_implementation="attn_dispatch", dtype=dtype)


def tokenized(name, sentences=SENTENCES, **options):
    tokenizer = downloaded(transformers.AutoTokenizer, name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(sentences, padding=True, return_tensors="pt")


def train_only_vectors(model):
    """Gradients of norms and biases pass through every layer's attention, at a fraction of the cost."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.numel() < 10_000)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models(name):
    model = load(transformers.AutoModelForCausalLM, name)
    train_only_vectors(model)
    batch, alone = tokenized(name, padding_side="left"), tokenized(name, SENTENCES[:1])

    def run():
        texts = greedy(model, alone, pad_token_id=0), greedy(model, batch, pad_token_id=0)
        return texts, logits_and_gradients(model, batch, batch["attention_mask"])

    ours, eager = on_both(model, run)
    assert ours[0] == eager[0]
    assert_agree(ours[1], eager[1])


def test_bert():
    name = "google-bert/bert-base-uncased"
    model, batch = load(transformers.AutoModelForMaskedLM, name), tokenized(name)
    train_only_vectors(model)
    assert_agree(*on_both(model, lambda: logits_and_gradients(model, batch, batch["attention_mask"])))


def test_t5():
    name = "google-t5/t5-small"
    batch = tokenized(name, [f"translate English to German: {text}" for text in SENTENCES])
    results = []
    for implementation in ("eager", "attn_dispatch"):
        model = downloaded(transformers.AutoModelForSeq2SeqLM, name, attn_implementation=implementation)
        train_only_vectors(model)  # The table of position biases is among them.
        with served(at_least=int(implementation != "eager")):
            text = greedy(model, batch)
            results.append(
                (text, logits_and_gradients(model, {**batch, "decoder_input_ids": torch.tensor(text)}))
            )
    eager, ours = results
    assert ours[0] == eager[0]
    assert_agree(ours[1], eager[1])


def test_vit():
    model = load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    train_only_vectors(model)
    image = {"pixel_values": torch.nn.functional.interpolate(torch.randn(1, 3, 8, 8), 224, mode="bilinear")}
    assert_agree(*on_both(model, lambda: logits_and_gradients(model, image)))


def test_whisper():
    model = load(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    train_only_vectors(model)
    audio = {"input_features": torch.randn(1, 80, 3000).cumsum(2).sin()}
    prompt = {"decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363, 440]])}

    def run():
        return greedy(model, audio, 6, language="en"), logits_and_gradients(model, audio | prompt)

    ours, eager = on_both(model, run)
    assert ours[0] == eager[0]
    assert_agree(ours[1], eager[1])


@pytest.mark.gpu
def test_minilm_embeds_through_flash():
    """MINILM_FOLDER names a saved copy, for a machine with no network."""
    name = os.environ.get("MINILM_FOLDER") or "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A man is playing a guitar.", "Someone strums an instrument on the stage.", *SENTENCES]
    model, batch = (
        load(transformers.AutoModel, name, torch.float16).cuda(),
        tokenized(name, sentences).to("cuda"),
    )
    assert not batch["attention_mask"].all()

    @torch.no_grad()
    def embed():
        summed = (model(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed)

    with attn_dispatch.configure(priority=["flash"]), served("flash", at_least=6):
        ours = embed()
    model.set_attn_implementation("eager")
    eager = embed()
    model.float()
    exact = embed()
    errors = relative_error(ours, exact), relative_error(eager, exact)
    print(f"error against float32: flash {errors[0]:.2e}, eager {errors[1]:.2e}")
    assert errors[0] < 2 * errors[1]
    assert (ours * eager).sum(1).min() > 0.9999
    assert (ours[1:] @ ours[0]).argmax() == 0  # The paraphrase is the first sentence's nearest.
