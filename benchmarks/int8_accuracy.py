"""What an 8-bit cache costs in accuracy, on the Q, K and V of a pretrained language model.

    python benchmarks/int8_accuracy.py [--model NAME] [--text FILE] [--tokens N]

The model runs in float32. "Error" is the norm of the change in one layer's attention output over the norm of
that output, given the exact model's Q, K and V. The other columns apply the rounding in all layers at once.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from attn_dispatch import attention, quantize_kv

LARGEST_FIXED = {1: 127, 2: 127 * 256 + 127}


def cache_in(dtype):
    def arguments(q, k, v):
        if dtype.itemsize > 1:
            return {"q": q, "k": k.to(dtype).float(), "v": v.to(dtype).float()}
        (k, k_scale), (v, v_scale) = quantize_kv(k, dtype), quantize_kv(v, dtype)
        return {"q": q, "k": k, "v": v, "k_scale": k_scale, "v_scale": v_scale}

    return arguments


def queries_in(planes):
    """Round q alone, as splitting its rows into this many planes of int8 does. The fp32 backend uses two."""

    def arguments(q, k, v):
        unit = q.abs().amax(-1, keepdim=True) / LARGEST_FIXED[planes]
        return {"q": (q / unit).round() * unit, "k": k, "v": v}

    return arguments


ROUNDINGS = {
    "none": cache_in(torch.float32),
    "float16 cache": cache_in(torch.float16),
    "bfloat16 cache": cache_in(torch.bfloat16),
    "int8 cache": cache_in(torch.int8),
    "float8 cache": cache_in(torch.float8_e4m3fn),
    "q in two planes": queries_in(2),
    "q in one plane": queries_in(1),
}


def run_model(model, tokens, rounding):
    """Return the model's result, and each layer's Q, K, V and scale."""
    layers = []

    def rounded_attention(module, q, k, v, mask, scaling=None, **_):
        layers.append((q, k, v, scaling))
        return attention(**rounding(q, k, v), causal=True, scale=scaling).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("rounded", rounded_attention)
    model.set_attn_implementation("rounded")
    return model(tokens, labels=tokens, use_cache=False), layers


def layer_error(rounding, q, k, v, scale):
    exact = attention(q, k, v, causal=True, scale=scale)
    return (attention(**rounding(q, k, v), causal=True, scale=scale) - exact).norm() / exact.norm()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: from Python's language reference)")
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else topics["types"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, truncation=True, max_length=arguments.tokens, return_tensors="pt").input_ids

    exact, layers = run_model(model, tokens.to(device), ROUNDINGS["none"])
    print(f"{arguments.model}: {len(layers)} layers, {tokens.shape[1]} tokens, on {device}")
    print(
        f"{'rounding':16} {'median error':>12} {'worst layer':>12} {'perplexity':>11} {'same top token':>15}"
    )
    for name, rounding in ROUNDINGS.items():
        errors = torch.stack([layer_error(rounding, *layer) for layer in layers])
        result = run_model(model, tokens.to(device), rounding)[0]
        same = (result.logits.argmax(-1) == exact.logits.argmax(-1)).float().mean()
        print(
            f"{name:16} {errors.median():12.4%} {errors.max():12.4%} {result.loss.exp():11.3f} {same:15.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
