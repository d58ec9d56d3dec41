"""A plug-in backend: two matrix products and a softmax, for inference on short sequences.

python examples/plugin_backend.py
"""

import torch

import attn_dispatch
from attn_dispatch import Backend

# It builds whole score matrices, so it must turn long sequences away.
LONGEST = 256


class ShortBackend(Backend):
    name = "short"

    def support(self, device):
        # Calls with any feature that is not listed here never arrive.
        return Backend.Support(features=("causal", "offset", "value_dim", "lse"))

    def declines(self, call, tensors):
        longest = max(call.q_len, call.kv_len)
        return [f"takes up to {LONGEST} tokens, not {longest}"] if longest > LONGEST else []

    def prepare(self, call, tensors):
        return ShortPlan(call)


class ShortPlan(Backend.Plan):
    def __init__(self, call):
        self.call = call

    def forward(self, tensors):
        call = self.call
        q, k, v = (x.to(call.accumulator_dtype) for x in (tensors.q, tensors.k, tensors.v))
        scores = q @ k.mT * call.scale
        if "causal" in call.features:
            ahead = torch.ones(call.q_len, call.kv_len, dtype=torch.bool, device=q.device)
            scores.masked_fill_(ahead.triu(call.q_offset + 1), -torch.inf)
        out = call.new_output().copy_(scores.softmax(-1) @ v)
        return out, scores.logsumexp(-1) if call.needs_lse else None, None


def main():
    attn_dispatch.register_backend(ShortBackend)
    attn_dispatch.configure(priority=["short"])
    for length in (64, 1024):
        q, k, v = torch.randn(3, 1, 4, length, 32)
        attn_dispatch.attention(q, k, v, causal=True)
        print(attn_dispatch.explain(q, k, v, causal=True), end="\n\n")
    print("calls served by the plug-in:", attn_dispatch.stats()["short"].calls)


if __name__ == "__main__":
    main()
