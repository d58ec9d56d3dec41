"""attn-dispatch build."""

from pathlib import Path

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.device import absent_gpu
from attn_dispatch.backends.jit import cache, compiler
from attn_dispatch.backends.jit.nvrtc import Nvrtc

from ..cli.conftest import cli, fresh  # noqa: F401
from .compiling import meta_call, nvrtc_for, variants_for

CALL = "build --arch sm_61 --q 1,32,100,32 --kv 4,100 --dtype float16"


@pytest.fixture
def build(request, tmp_path):
    nvrtc_for(61)
    run = request.getfixturevalue("cli")
    with attn_dispatch.configure(cache_dir=tmp_path / "cache"):
        yield run


def test_builds_all_that_any_length_will_load(build, tmp_path, monkeypatch):
    built = build(f"{CALL} --json").json["kernels"]
    assert all(kernel["compiled"] and kernel["target"] == "sm_61" for kernel in built)
    assert {kernel["kernel"] for kernel in built} == {"fp32_forward", "fp32_decode", "attention_combine"}

    monkeypatch.setattr(Nvrtc, "compile", lambda *_: pytest.fail("compiled again"))
    p40 = absent_gpu(61)._replace(multiprocessors=30, ordinal=0)
    for q_len, batch in [(1, 1), (5, 9), (77, 1), (30000, 2)]:
        for variant in variants_for(61, meta_call(q_len, 32, batch=batch, kv_heads=4)).values():
            image = compiler.build("fp32", variant, compiler.choose_target(p40, variant), tmp_path / "cache")
            assert image.startswith(b"\x7fELF")
    again = build(CALL)
    assert again.status == 0
    assert again.out.count("cached") == len(built)


def test_ptx_is_what_a_newer_gpu_loads_under_the_arch_setting(build, tmp_path):
    built = build(f"{CALL} --kv-dtype int8 --json --ptx", tmp_path / "my ptx").json["kernels"]
    texts = {kernel["kernel"]: Path(kernel["ptx"]).read_text() for kernel in built}
    assert all(".target sm_61" in text and "\0" not in text for text in texts.values())
    assert "dp4a" in texts["fp32_decode"]
    hopper = absent_gpu(61)._replace(real_arch=90)
    for variant in variants_for(61, meta_call(1, 32, kv_heads=4, kv_dtype=torch.int8)).values():
        assert cache.read(
            compiler.cache_path(variant, compiler.choose_target(hopper, variant), tmp_path / "cache")
        )


@pytest.fixture
def instant_compiler(monkeypatch):
    monkeypatch.setattr(compiler, "compile_variant", lambda *_: (b"code", ""))


@pytest.mark.usefixtures("instant_compiler")
@pytest.mark.parametrize(
    ("line", "some"),
    [
        ("build --arch SM_60", {"fp32_forward", "fp32_decode"}),
        (f"{CALL} --train --bias", {"fp32_backward", "fp32_backward_bias", "fp32_decode"}),
        (f"{CALL} --mask documents", {"fp32_forward", "attention_classify"}),
        (f"{CALL} --page-size 16 --packed", {"fp32_forward", "fp32_decode"}),
    ],
)
def test_finds_the_kernels_of_a_call(build, line, some):
    assert some <= {kernel["kernel"] for kernel in build(f"{line} --json").json["kernels"]}


@pytest.mark.usefixtures("instant_compiler")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build", "--arch"),
        ("build --arch sm_66", "sm_66"),
        ("build --arch sm_61 --backend flash", "needs sm_75"),
        ("build --arch sm_61 --backend math", "nothing to compile"),
        ("build --arch sm_61 --q 1,1,8,1024 --backend fp32", "head dims up to 512"),
        ("build --arch sm_61 --train", "needs --q"),
    ],
)
def test_says_why_it_builds_nothing(build, line, cause):
    printed = build(line)
    assert printed.status == 2
    assert cause in printed.err


@pytest.mark.usefixtures("instant_compiler")
def test_a_folder_that_cannot_be_written_is_an_error(build, tmp_path):
    (taken := tmp_path / "a file").touch()
    assert "--ptx: can't write" in build(f"{CALL} --ptx", taken).err
    with attn_dispatch.configure(cache_dir=taken), pytest.warns(match="can't store"):
        assert "ATTN_DISPATCH_CACHE_DIR" in build(CALL).err
