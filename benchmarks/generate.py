"""Decoding speed of transformers' `generate` on Llama-3-8B's shape, with random weights.

    python benchmarks/generate.py          # a GPU with 40 GB
    python benchmarks/generate.py --tiny   # anywhere, to check the script

A rate is one over the median time between tokens, so the prompt's time is reported apart. The contenders take
turns, and each round continues at new lengths, since both we and default SDPA remember the old ones.
"""

import argparse
import itertools
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StoppingCriteria

import attn_dispatch

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = dict(zip(LLAMA_3_8B, (256, 128, 128, 2, 4, 2), strict=True))
# Each contender's attn_implementation, and whether torch's SDPA may use cuDNN.
CONTENDERS = {
    "attn_dispatch": ("attn_dispatch", True),
    "SDPA, cuDNN off": ("sdpa", False),
    "SDPA": ("sdpa", True),
}


class Stopwatch(StoppingCriteria):
    """Notes when each token is ready, and stops nothing."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def __call__(self, input_ids, scores, **unused):
        if input_ids.is_cuda:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def timed(model, contender, inputs, steps):
    """Return the prompt's time and each step's."""
    implementation, cudnn = CONTENDERS[contender]
    model.set_attn_implementation(implementation)
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    watch = Stopwatch()
    model.generate(**inputs, max_new_tokens=steps + 1, do_sample=False, stopping_criteria=[watch])
    torch.backends.cuda.enable_cudnn_sdp(True)
    prompt, *decoding = (after - before for before, after in itertools.pairwise(watch.times))
    return prompt, decoding


def prompts(model, rows, length):
    """Row i is left-padded by i eighths of the length."""
    mask = torch.arange(length) >= torch.arange(rows)[:, None] * (length // 8)
    tokens = torch.randint(1, model.config.vocab_size, (rows, length)) * mask
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.long().to(model.device)}


def race(model, rows, length, rounds, steps):
    """Return each contender's median times for the prompt and for a step."""
    results = {contender: [] for contender in CONTENDERS}
    for turn in range(rounds + 1):
        inputs = prompts(model, rows, length + turn * (steps + 1))
        # Default SDPA is too slow to run every round, and too far behind to need it.
        names = list(CONTENDERS) if turn % 4 == 1 or turn == 0 else list(CONTENDERS)[:2]
        for contender in reversed(names) if turn % 2 else names:
            results[contender].append(timed(model, contender, inputs, steps if turn else 1))
    return {
        name: (
            statistics.median(prompt for prompt, _ in runs[1:]),
            statistics.median(step for _, times in runs[1:] for step in times),
        )
        for name, runs in results.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=16, help="decoding steps in each round")
    parser.add_argument("--rounds", type=int, default=10, help="after one to warm up")
    parser.add_argument("--tiny", action="store_true", help="a toy model and short prompts")
    args = parser.parse_args()
    if min(args.steps, args.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    gpu = torch.cuda.is_available()
    if not (gpu or args.tiny):
        parser.error("the full size needs a GPU; try --tiny")

    attn_dispatch.register_transformers()
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "eos_token_id": None}
    config = LlamaConfig(**TINY if args.tiny else LLAMA_3_8B, max_position_embeddings=8192, **tokens)
    with torch.device("cuda" if gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, torch {torch.__version__}", flush=True)

    for rows, length in [(1, 20), (4, 40)] if args.tiny else [(1, 1000), (4, 4000)]:
        results = race(model, rows, length, args.rounds, args.steps)
        print(f"\n{rows} left-padded rows" if rows > 1 else "\none row", f"from {length} tokens")
        for name, (prompt, step) in results.items():
            speedup = step / results["attn_dispatch"][1]
            print(
                f"  {name:16} {1 / step:6.1f} steps/s  prompt {prompt * 1e3:4.0f} ms  ours is {speedup:.3f}x"
            )
    print(
        "\nserved by", {name: counts.calls for name, counts in attn_dispatch.stats().items() if counts.calls}
    )


if __name__ == "__main__":
    main()
