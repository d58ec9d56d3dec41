"""Backends that fail: plug-ins that break at each stage, and installs that break on import."""

import importlib
import sys
import warnings

import pytest
import torch

import attn_dispatch
from attn_dispatch import UnsupportedError, attention, configure, explain, register_backend, stats
from attn_dispatch.backends.math import BACKEND as MATH

from ..support.cases import F32, qkv
from .plugins import Spy

pytestmark = pytest.mark.usefixtures("fresh")

STAGES = ["support", "unavailable", "declines", "prepare", "forward"]


@pytest.fixture
def caught():
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        yield records


def first_choice(**behaviour):
    register_backend(spy := Spy(**behaviour))
    configure(priority=["spy"])
    return spy


@pytest.mark.parametrize("stage", STAGES)
def test_the_next_backend_serves_with_one_warning(stage, caught):
    spy = first_choice(fails_in=stage)
    for length in (8, 8, 9):
        arguments = qkv(q_len=length)
        assert torch.equal(attention(**arguments), attention(**arguments, backend="sdpa"))
    assert len(caught) == 1
    assert all(word in str(caught[0].message) for word in ("'spy'", "the kernel broke", "on_error"))
    assert (stats()["spy"].failures, stats()["spy"].calls, spy.stages.count(stage)) == (1, 0, 1)
    assert "set aside" in explain(**qkv()).candidates[0].reasons[0]


def test_only_that_kind_of_call_is_set_aside(caught):
    spy = first_choice(fails_in="forward")
    attention(**qkv())
    spy.fails_in = None
    assert explain(**qkv()).backend == "sdpa"
    assert explain(**qkv(), backend="spy").backend == "spy"
    assert explain(**qkv(dtype=F32)).backend == "spy"


def test_backward_follows_the_backend_that_took_over(caught):
    spy, arguments = first_choice(fails_in="forward"), qkv()
    attention(**arguments).sum().backward()
    assert "backward" not in spy.stages
    assert arguments["v"].grad.abs().sum() > 0


@pytest.mark.parametrize("stage", STAGES)
def test_on_error_raise(stage, caught):
    spy = first_choice(fails_in=stage)
    with configure(on_error="raise"), pytest.raises(RuntimeError, match="the kernel broke"):
        attention(**qkv())
    assert (stats()["spy"].failures, caught) == (1, [])
    spy.fails_in = None
    assert explain(**qkv()).backend == "spy"


@pytest.mark.parametrize("stage", STAGES)
def test_a_forced_backend_never_falls_back(stage):
    first_choice(fails_in=stage)
    with pytest.raises(RuntimeError, match="the kernel broke"):
        attention(**qkv(), backend="spy")
    assert not any(counters.calls for counters in stats().values())


def test_a_backward_pass_never_falls_back():
    first_choice(fails_in="backward")
    with pytest.raises(RuntimeError, match="the kernel broke"):
        attention(**qkv()).sum().backward()
    assert stats()["spy"].failures == 1


@pytest.mark.parametrize("stage", ["declines", "prepare", "forward"])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        MemoryError(),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("CUDA error: unspecified launch failure"),
        RuntimeError("cuLaunchKernel: CUDA_ERROR_LAUNCH_FAILED"),
    ],
    ids=repr,
)
def test_memory_and_a_lost_context_reach_the_caller_unchanged(stage, error):
    spy = first_choice(fails_in=stage, error=error)
    with pytest.raises(type(error)) as raised:
        attention(**qkv())
    assert raised.value is error
    spy.fails_in = None
    assert (explain(**qkv()).backend, stats()["spy"].failures) == ("spy", 0)


@pytest.mark.parametrize(
    "message", ["kernel launch failed: invalid argument", "too many resources requested for launch"]
)
def test_a_refused_launch_is_not_a_lost_context(message, caught):
    first_choice(fails_in="forward", error=RuntimeError(message))
    attention(**qkv())
    assert stats()["sdpa"].calls == 1


def test_the_last_resort_raises_its_own_error_and_is_tried_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(MATH, "prepare", Spy(fails_in="prepare").prepare)
        with pytest.raises(RuntimeError, match=r"^the kernel broke$"):
            attention(**qkv(), softcap=3.0)
    attention(**qkv(), softcap=3.0)
    assert (stats()["math"].failures, stats()["math"].calls) == (1, 1)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_package_that_is_missing", "No module named 'a_package_that_is_missing'"),
        ("raise OSError('undefined symbol: _ZN3c104cuda')", "undefined symbol"),
        ("def broken(:", "SyntaxError"),
        ("", "BACKEND"),
        ("BACKEND = 3", "expected a Backend"),
    ],
    ids=["missing", "built for another torch", "damaged", "half installed", "not a backend"],
)
def test_a_broken_install(install, caught, source, cause):
    install("broken", source)
    configure(priority=["broken"])
    assert cause in explain(**qkv()).candidates[0].reasons[0]
    assert caught == []
    for dim in (16, 32):
        attention(**qkv(dim=dim))
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert (stats()["broken"].failures, stats()["sdpa"].calls) == (1, 2)
    with pytest.raises(UnsupportedError, match="These can: sdpa"):
        attention(**qkv(), backend="broken")


@pytest.mark.parametrize("name", ["cudnn", "xformers"])
@pytest.mark.parametrize("source", ["", "raise OSError('undefined symbol')"], ids=["hollow", "unloadable"])
def test_a_broken_optional_package_is_unavailable_with_a_cure(tmp_path, monkeypatch, name, source):
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    ours = f"attn_dispatch.backends.{name}"
    # The backend remembers what it found, so the test gets a copy of it, and then the original returns.
    monkeypatch.setattr(ours, importlib.import_module(ours))
    modules = {key: module for key, module in sys.modules.items() if key.startswith((name, ours))}
    for key in modules:
        del sys.modules[key]
    try:
        gpu = attn_dispatch.Backend.Device("cuda", 90, 227 * 1024, 132, 0, 90)
        assert "install" in importlib.import_module(ours).BACKEND.unavailable(gpu)
    finally:
        for key in [key for key in sys.modules if key.startswith((name, ours))]:
            del sys.modules[key]
        sys.modules.update(modules)
