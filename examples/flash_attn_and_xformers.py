"""Code written for flash-attn and xformers, with only its imports changed."""

import torch

from attn_dispatch.compat import (
    BlockDiagonalCausalMask,
    flash_attn_func,
    flash_attn_with_kvcache,
    memory_efficient_attention,
)

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
q, k, v = torch.randn(3, 2, 100, 8, 64, device=device, dtype=dtype)
out = flash_attn_func(q, k, v, causal=True)

# The last token again, as a decoding step that appends to a cache.
k_cache, v_cache = torch.zeros(2, 2, 128, 8, 64, device=device, dtype=dtype)
k_cache[:, :99], v_cache[:, :99] = k[:, :99], v[:, :99]
step = flash_attn_with_kvcache(q[:, 99:], k_cache, v_cache, k[:, 99:], v[:, 99:], cache_seqlens=99)
print(f"decoding differs by {(step - out[:, 99:]).abs().max():.1e}")

# Both rows again, packed into one.
mask = BlockDiagonalCausalMask.from_seqlens([100, 100])
packed = memory_efficient_attention(*(t.reshape(1, 200, 8, 64) for t in (q, k, v)), attn_bias=mask)
print(f"packing differs by {(packed.view_as(out) - out).abs().max():.1e}")
