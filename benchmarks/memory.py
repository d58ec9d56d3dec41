"""Peak GPU memory of forward + backward beyond the inputs, beside torch's FlashAttention-2.

python benchmarks/memory.py [BACKEND ...]
"""

import argparse
import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch import AttnDispatchError, attention

LENGTHS = (13_107, 32_768, 65_536, 131_072)
HEADS, KV_HEADS, DIM = 8, 2, 128


def torch_fa2(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def peak_mebibytes(function, length):
    q, k, v, d_out = (
        torch.randn(1, length, heads, DIM, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(function(*inputs), inputs, d_out)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["auto", "flash"])
    backends = parser.parse_args().backends
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        parser.error("this needs a CUDA GPU of sm_80 or later")
    contenders = {name: functools.partial(attention, causal=True, backend=name) for name in backends}
    contenders["torch-fa2"] = torch_fa2
    print(f"MiB with the output and gradients; causal, bfloat16, {HEADS} heads on {KV_HEADS}, dim {DIM}")
    print(f"{'tokens':>8}", *(f"{name:>10}" for name in contenders))
    for length in LENGTHS:
        try:
            peaks = [peak_mebibytes(function, length) for function in contenders.values()]
        except AttnDispatchError as error:
            parser.error(str(error))
        print(f"{length:8}", *(f"{peak:10.0f}" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
