"""Wall time of small calls, which is all host overhead, beside torch's SDPA.

python benchmarks/host_time.py [BACKEND ...]
"""

import argparse
import contextlib
import statistics
import time
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from attn_dispatch import AttnDispatchError, attention, patch_model, patch_sdpa, scaled_dot_product_attention

ROUNDS, CALLS = 21, 200
DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


def microseconds(function):
    start = time.perf_counter()
    for _ in range(CALLS):
        function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS * 1e6


def inputs(batch, heads, q_len, grad=False):
    shapes = [(batch, heads, length, 64) for length in (q_len, 64, 64)]
    return [torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=grad) for shape in shapes]


def training(function):
    leaves, d_out = inputs(2, 4, 64, grad=True), inputs(2, 4, 64)[0]
    return lambda: torch.autograd.grad(function(*leaves), leaves, d_out)


def compiled(function):
    return partial(torch.compile(lambda q, k, v: function(q, k, v), fullgraph=True), *inputs(2, 4, 64))


WAYS = {
    "one query": lambda function: partial(function, *inputs(1, 8, 1)),
    "plain": lambda function: partial(function, *inputs(2, 4, 64)),
    "with backward": training,
    "compiled": compiled,
}


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def patches():
    """The other ways into the patch. A patch affects every call, so each round sets it up anew."""
    layer, other, tensors = Layer(), Layer(), inputs(2, 4, 64)
    cases = {
        "torch SDPA": (contextlib.nullcontext, torch_sdpa),
        "imported before patch_sdpa()": (patch_sdpa, torch_sdpa),
        "a module": (contextlib.nullcontext, layer),
        "under patch_sdpa()": (patch_sdpa, layer),
        "under patch_model()": (partial(patch_model, layer), layer),
        "beside a patched model": (partial(patch_model, other), layer),
    }
    times = {name: [] for name in cases}
    for _ in range(ROUNDS + 1):
        for name, (block, function) in cases.items():
            with block():
                times[name].append(microseconds(partial(function, *tensors)))
    for name, rounds in times.items():
        print(f"{name:29}{statistics.median(rounds[1:]):11.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help="also time these, forced")
    contenders = {"torch SDPA": torch_sdpa, "attention()": attention, "patched": scaled_dot_product_attention}
    contenders |= {name: partial(attention, backend=name) for name in parser.parse_args().backends}
    print(f"(2, 4, 64, 64) or one query (1, 8, 1, 64), on 64 keys, {DEVICE}")
    print(f"Median microseconds of {ROUNDS} interleaved rounds of {CALLS} calls")
    print(f"{'':14}", *(f"{name:>12}" for name in contenders))
    for way, prepare in WAYS.items():
        calls = [prepare(function) for function in contenders.values()]
        try:
            rounds = [[microseconds(call) for call in calls] for _ in range(ROUNDS + 1)]
        except AttnDispatchError as error:
            parser.error(str(error))
        print(f"{way:14}", *(f"{statistics.median(times):12.1f}" for times in zip(*rounds[1:], strict=True)))
    gate = torch.rand(2, 4, 64, device=DEVICE)
    functions = {
        "score_mod": lambda score, b, h, p, j: score + gate[b, h, p] - gate[b, h, j],
        "mask_mod": lambda b, h, p, j: ((p // 8 - j // 8).abs() <= 2) & ((p % 8 - j % 8).abs() <= 2),
    }
    for name, function in functions.items():
        call = partial(attention, *inputs(2, 4, 64), **{name: function})
        print(f"{name:14} {'':12} {statistics.median(microseconds(call) for _ in range(ROUNDS)):12.1f}")
    patches()


if __name__ == "__main__":
    main()
