"""What precision="8bit" costs in accuracy, on random inputs and in pretrained models.

    python -m benchmarks.eight_bit_accuracy [--models NAME ...] [--rows N] [--tokens N] [--emulate ARCH]

Each model runs in float32, but for its attention, which takes float16: once exactly, and once with 8-bit
products whatever the call's size. "Error" is the relative L1 distance from exact attention on those inputs.
"""

import argparse
import contextlib
from pydoc_data.topics import topics

import torch
import transformers

from attn_dispatch import attention
from attn_dispatch._selection.pins import pin

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# In two channels each of K and V.
OUTLIERS = {
    "no outliers": lambda x: x,
    "outliers of 30 more": lambda x: x + 30,
    "outliers of 30 times": lambda x: x * 30,
}


def relative_l1(found, exact):
    return float((found.float() - exact.float()).abs().sum() / exact.float().abs().sum())


def report_random(device, backend):
    for name, change in OUTLIERS.items():
        q, k, v = torch.randn(3, 1, 2, 1024, 128, generator=torch.Generator().manual_seed(0)).to(device)
        k[..., [3, 40]], v[..., [7, 41]] = change(k[..., [3, 40]]), change(v[..., [7, 41]])
        inputs = [x.half() for x in (q, k, v)]
        exact = attention(*[x.float() for x in inputs])
        error = relative_l1(attention(*inputs, backend=backend, precision="8bit"), exact)
        print(f"normal inputs, {name}: error {error:.3f}")


def run_model(model, tokens, backend):
    """Return the model's result and each layer's error. With no backend, attention is exact."""
    errors = []

    def attend(module, q, k, v, mask, scaling=None, **_):
        inputs, options = [x.half() for x in (q, k, v)], {"causal": True, "scale": scaling}
        out = exact = attention(*[x.float() for x in inputs], **options).half()
        if backend:
            out = attention(*inputs, **options, backend=backend, precision="8bit")
            errors.append(relative_l1(out, exact))
        return out.float().transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("measured", attend)
    model.set_attn_implementation("measured")
    return model(tokens, labels=tokens, use_cache=False), errors


def report(name, rows, length, device, backend):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer(topics["types"], return_tensors="pt", verbose=False).input_ids[0]
    tokens = text.unfold(0, length, length)[:rows]
    (exact, _), (rounded, errors) = (run_model(model, tokens.to(device), each) for each in (None, backend))
    before, after = exact.loss.exp(), rounded.loss.exp()
    same = (rounded.logits.argmax(-1) == exact.logits.argmax(-1)).float().mean()
    print(f"{name}, {len(tokens)} x {length} tokens, on {backend}")
    print(f"  error by layer: {' '.join(f'{error:.3f}' for error in errors)}")
    print(f"  median {torch.tensor(errors).median():.3f}, worst {max(errors):.3f}")
    print(f"  perplexity {before:.3f} to {after:.3f} ({after / before - 1:+.2%}), same top token {same:.1%}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", default=MODELS, help="language models' names or folders")
    parser.add_argument("--rows", type=int, default=4, help="of text from Python's language reference")
    parser.add_argument("--tokens", type=int, default=1024, help="in each row")
    parser.add_argument("--emulate", type=int, choices=(80, 89, 90), help="run that GPU's kernels on the CPU")
    arguments = parser.parse_args()
    device, backend, emulation = "cuda", "flash", contextlib.nullcontext()
    if arguments.emulate:
        from tests.emulator import emulated_name, emulating

        device, backend = "cpu", emulated_name("flash", arguments.emulate)
        emulation = emulating("flash", arguments.emulate)
    elif not torch.cuda.is_available():
        parser.error("needs a CUDA GPU, or --emulate")
    with emulation, pin("attention/quantize"):
        report_random(device, backend)
        for name in arguments.models:
            report(name, arguments.rows, arguments.tokens, device, backend)


if __name__ == "__main__":
    main()
