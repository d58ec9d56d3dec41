"""Compiles for architectures that this machine lacks."""

import pytest
import torch

import attn_dispatch
from attn_dispatch._execution.gather import gather
from attn_dispatch._execution.route import select
from attn_dispatch.backends.fp32 import BACKEND
from attn_dispatch.backends.jit.nvrtc import CompileError, find_nvrtc


def nvrtc_for(arch):
    try:
        nvrtc = find_nvrtc(arch)
    except CompileError as error:
        pytest.skip(str(error))
    if arch not in nvrtc.architectures:
        pytest.skip(f"{nvrtc} doesn't know sm_{arch}: pip install nvidia-cuda-nvrtc-cu12")
    return nvrtc


def variants_for(arch, arguments):
    """Return the kernels that `fp32` would load for these meta tensors, by their job."""
    options = {name: x for name, x in arguments.items() if name not in ("q", "k", "v")}
    with attn_dispatch.configure(arch=f"sm_{arch}"):
        call, tensors, _ = select(
            *gather(arguments["q"], arguments["k"], arguments["v"], options), attn_dispatch.get_config()
        )
    return BACKEND.program(call, tensors).variants


def meta_call(q_len, dim, *, dtype=torch.float16, kv_dtype=None, grad=False, batch=4, kv_heads=8):
    with torch.device("meta"):
        q = torch.empty(batch, 32, q_len, dim, dtype=dtype, requires_grad=grad)
        k = torch.empty(batch, kv_heads, 4096, dim, dtype=kv_dtype or dtype)
        scales = (
            dict.fromkeys(("k_scale", "v_scale"), torch.empty(batch, kv_heads, 4096, 1)) if kv_dtype else {}
        )
    return {"q": q, "k": k, "v": k} | scales
