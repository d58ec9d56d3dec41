"""Wall time of calls whose lengths never repeat, as in serving and padding-free training. It needs a GPU."""

import random
import time

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from attn_dispatch import attention
from attn_dispatch.compat import flash_attn_varlen_func

HEADS, DIM, CALLS = 8, 64, 600


def packed_calls(counts, grad):
    calls = []
    for tokens in counts:
        q, k, v = (
            torch.randn(tokens, HEADS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=grad)
            for _ in "qkv"
        )
        bounds = torch.tensor([0, tokens // 3, tokens], device="cuda", dtype=torch.int32)
        calls.append((q, k, v, bounds, bounds, tokens - tokens // 3, tokens - tokens // 3))
    return calls


def dense_calls(counts, masked):
    calls = []
    for n in counts:
        q, k, v = torch.randn(3, 2, n, HEADS, DIM, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
        calls.append((q, k, v, torch.ones(2, 1, 1, n, device="cuda", dtype=torch.bool) if masked else None))
    return calls


def torch_varlen(*call):
    return torch.ops.aten._flash_attention_forward(*call, 0.0, True, False)[0]


def torch_varlen_attn(*call):
    return varlen_attn(*call, window_size=(-1, 0))


def ours_varlen(*call):
    return flash_attn_varlen_func(*call, causal=True)


def torch_dense(q, k, v, mask):
    return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)


def ours_dense(q, k, v, mask):
    return attention(q, k, v, mask=mask, causal=mask is None)


ROWS = {
    "packed": (lambda counts: packed_calls(counts, False), ours_varlen, torch_varlen),
    "packed, beside varlen_attn": (
        lambda counts: packed_calls(counts, False),
        ours_varlen,
        torch_varlen_attn,
    ),
    "packed, with backward": (lambda counts: packed_calls(counts, True), ours_varlen, torch_varlen),
    "dense": (lambda counts: dense_calls(counts, False), ours_dense, torch_dense),
    "dense, with a padding mask": (lambda counts: dense_calls(counts, True), ours_dense, torch_dense),
}


def microseconds(function, calls):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        out = function(*call)
        if out.requires_grad:
            torch.autograd.grad(out, call[:3], out)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(calls) * 1e6


def main():
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans each new shape, for milliseconds.
    counts = random.Random(0).sample(range(200, 200 + 2 * CALLS), 2 * CALLS)
    print(f"{'mean microseconds':28} {'new lengths':>12} {'repeated':>9} {'torch':>7}")
    for name, (make, ours, theirs) in ROWS.items():
        first, second = make(counts[:CALLS]), make(counts[CALLS:])
        for function in (ours, theirs):  # This compiles the kernels, and fills the allocator's cache.
            microseconds(function, first)
        times = (
            microseconds(ours, second),
            microseconds(ours, second[-20:] * 30),
            microseconds(theirs, second),
        )
        print(f"{name:28} {times[0]:12.1f} {times[1]:9.1f} {times[2]:7.1f}")


if __name__ == "__main__":
    main()
