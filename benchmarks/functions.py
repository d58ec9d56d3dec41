"""GPU time of causality, a window and softcap when written as functions, beside the built-in options.

python benchmarks/functions.py [--length N]
"""

import argparse
from functools import partial

import torch

from attn_dispatch import attention
from attn_dispatch._tools.bench.timing import Timer, race, timing_stream

BATCH, HEADS, DIM = 2, 16, 128
WINDOW, CAP = 1023, 50.0
# The built-in options, and the same as a function.
VARIANTS = {
    "causal": ({"causal": True}, {"mask_mod": lambda b, h, p, j: j <= p}),
    "window": ({"window": (WINDOW, 0)}, {"mask_mod": lambda b, h, p, j: (j <= p) & (p - j <= WINDOW)}),
    "softcap": ({"softcap": CAP}, {"score_mod": lambda score, b, h, p, j: CAP * torch.tanh(score / CAP)}),
}


def step(inputs, options, d_out):
    out = attention(*inputs, **options)
    return torch.autograd.grad(out, inputs, d_out) if out.requires_grad else out


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    length = parser.parse_args().length
    if length < 1:
        parser.error("--length must be at least 1")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with timing_stream(device):
        *values, d_out = torch.randn(4, BATCH, HEADS, length, DIM, device=device).bfloat16()
        for name, ways in VARIANTS.items():
            for pass_ in ("fwd", "fwd+bwd"):
                inputs = [x.detach().requires_grad_(pass_ != "fwd") for x in values]
                timers = [Timer([partial(step, inputs, options, d_out)], device) for options in ways]
                built_in, function = race(dict(zip(("built in", "function"), timers, strict=True))).values()
                times = f"built in {built_in * 1e6:.0f} us, as a function {function * 1e6:.0f} us"
                print(f"{name:8}{pass_:8}{times}, {function / built_in:.2f}x")


if __name__ == "__main__":
    main()
