"""Run a model that knows nothing of attn_dispatch, a small random diffusers UNet, through patch_sdpa()."""

import torch
from diffusers import UNet2DConditionModel

import attn_dispatch

device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
unet = UNet2DConditionModel(
    block_out_channels=(64, 64),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=32,
    attention_head_dim=2,
).to(device)
latents, text = torch.randn(1, 4, 16, 16, device=device), torch.randn(1, 77, 32, device=device)

with torch.no_grad(), torch.autocast(device, dtype, enabled=device == "cuda"):
    expected = unet(latents, 10, text).sample
    with attn_dispatch.patch_sdpa():
        noise = unet(latents, 10, text).sample

print(f"largest difference from torch's SDPA: {(noise - expected).abs().max():.1e}")
print({name: counts.calls for name, counts in attn_dispatch.stats().items() if counts.calls})
