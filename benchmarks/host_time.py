"""Wall time of a tiny eager call, which is all host overhead, beside torch's SDPA.

python benchmarks/host_time.py [BACKEND ...]
"""

import argparse
import statistics
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch import AttnDispatchError, attention, explain

ROUNDS, CALLS = 21, 200


def microseconds(function, device):
    start = time.perf_counter()
    for _ in range(CALLS):
        function()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help="also time these, forced")
    backends = parser.parse_args().backends
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    q, k, v = (torch.randn(1, 8, length, 64, device=device, dtype=dtype) for length in (1, 64, 64))
    contenders = {
        "torch SDPA": lambda: scaled_dot_product_attention(q, k, v),
        f"auto ({explain(q, k, v).backend})": lambda: attention(q, k, v),
    } | {f"forced {name}": lambda name=name: attention(q, k, v, backend=name) for name in backends}
    try:
        for function in contenders.values():
            microseconds(function, device)
    except AttnDispatchError as error:
        parser.error(str(error))
    rounds = [[microseconds(function, device) for function in contenders.values()] for _ in range(ROUNDS)]
    print(f"q (1, 8, 1, 64) on 64 keys, {device}: median of {ROUNDS} interleaved rounds of {CALLS} calls")
    for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
        print(f"{name:20}{statistics.median(times):7.1f} us")


if __name__ == "__main__":
    main()
