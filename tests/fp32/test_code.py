"""What NVRTC makes of the kernels, for the architectures that they are meant for."""

import re

import pytest
import torch

from attn_dispatch.backends.jit.compiler import Target, compile_variant

from ..kernels.compiling import SLOW, resident_warps
from .compiling import meta_call, nvrtc_for, variants_for

MAIN_VARIANTS = {
    "forward-64": ("forward", meta_call(4096, 64, dtype=torch.float32)),
    "forward-128": ("forward", meta_call(4096, 128)),
    "forward-int8": ("forward", meta_call(4096, 128, kv_dtype=torch.int8)),
    "backward-64": ("backward", meta_call(4096, 64, dtype=torch.float32, grad=True)),
    "backward-128": ("backward", meta_call(4096, 128, grad=True)),
    "decode": ("split", meta_call(1, 128)),
    "decode-int8": ("split", meta_call(1, 128, kv_dtype=torch.int8)),
}


def compiled(arch, kind, job, arguments):
    target = Target(nvrtc_for(arch), f"{kind}_{arch}", arch)
    return compile_variant(variants_for(arch, arguments)[job], target, ["--ptxas-options=-v"])


# sm_60 and sm_75 have the least shared memory, and compile them all.
USUAL_VARIANTS = {61: ("forward-128", "forward-int8", "decode-int8"), 70: ("forward-128", "backward-128")}


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        pytest.param(arch, name, marks=() if name in USUAL_VARIANTS.get(arch, MAIN_VARIANTS) else SLOW)
        for arch in (60, 61, 70, 75)
        for name in MAIN_VARIANTS
    ],
)
def test_main_variants_spill_nothing_and_keep_eight_warps_resident(arch, name, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # NVRTC reports nothing of a kernel from that cache.
    _, log = compiled(arch, "sm", *MAIN_VARIANTS[name])
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log
    job, arguments = MAIN_VARIANTS[name]
    assert resident_warps(arch, variants_for(arch, arguments)[job], log) >= 8


@pytest.mark.parametrize("name", ["forward-128", "forward-int8", "backward-128", "decode", "decode-int8"])
def test_sm_61_has_no_half_arithmetic_and_multiplies_int8_by_dp4a(name):
    ptx = compiled(61, "compute", *MAIN_VARIANTS[name])[0].decode()
    assert ".target sm_61" in ptx
    assert set(re.findall(r"\b[a-z][\w.]*\.b?f16[\w.]*", ptx)) == {"cvt.f32.f16", "cvt.rn.f16.f32"}
    assert ("dp4a.s32.s32" in ptx) == ("int8" in name)


@pytest.mark.parametrize("arch", [60, 75])
@pytest.mark.parametrize("q_len", [1, 2, 16, 40, 4096])
def test_every_head_dim_fits_in_48_kb(arch, q_len):
    bias = torch.empty(1, 1, q_len, 4096, device="meta", requires_grad=True)
    for dim in range(16, 513, 16):
        for arguments in (meta_call(q_len, dim), meta_call(q_len, dim, grad=True) | {"bias": bias}):
            assert (
                max(variant.shared_bytes for variant in variants_for(arch, arguments).values()) <= 48 * 1024
            )
