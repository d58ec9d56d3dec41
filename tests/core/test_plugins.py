import runpy
import sys
from pathlib import Path

import pytest

from attn_dispatch import Backend, ConfigError, attention, configure, explain, register_backend, stats

from ..support.cases import F16, F32, qkv
from ..support.targets import Target
from .plugins import Spy

pytestmark = pytest.mark.usefixtures("fresh")

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin_backend.py"


def test_a_plugin_comes_just_before_math_unless_it_is_preferred():
    attention(**qkv(), softcap=3.0)
    register_backend(Spy)
    assert explain(**qkv()).backend == "sdpa"
    attention(**qkv(), softcap=3.0)
    assert (stats()["math"].calls, stats()["spy"].calls) == (1, 1)
    configure(priority="Spy")
    assert explain(**qkv()).backend == "spy"


def test_registering_again_replaces_the_plugin_and_its_plans():
    for spy in (Spy(), Spy()):
        register_backend(spy)
        for _ in range(3):
            attention(**qkv(), backend="spy")
        assert (spy.stages.count("prepare"), spy.stages.count("forward")) == (1, 3)


def test_avoided_calls_are_served_only_when_forced():
    spy = Spy()
    spy.avoids = lambda call, tensors: ["is slow here"]
    register_backend(spy)
    configure(priority="spy")
    assert explain(**qkv()).candidates[0].reasons == ("is slow here",)
    assert explain(**qkv(), backend="spy").backend == "spy"


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        (Spy("math"), "reserved"),
        (Spy("fa4"), "reserved"),
        (Spy("Auto"), "reserved"),
        (Spy("a,b"), "'a,b'"),
        (Spy(None), "None"),
        (len, "a Backend"),
    ],
)
def test_bad_registration(backend, words):
    with pytest.raises(ConfigError, match=words):
        register_backend(backend)


def test_a_misspelt_feature_is_an_error():
    with pytest.raises(ConfigError, match="nearest valid one is 'causal'"):
        Backend.Support(features=["casual"])


def test_an_entry_point_is_imported_only_when_a_call_reaches_it(install):
    install("Short", EXAMPLE.read_text() + "\nBACKEND = ShortBackend\n")
    attention(**qkv())
    assert "short" in stats()
    assert "a_plugin" not in sys.modules
    attention(**qkv(grad=False), backend="short")
    assert stats()["short"].calls == 1


def test_an_entry_point_cannot_replace_a_built_in_backend(install):
    install("math", "raise ImportError")
    attention(**qkv(), backend="math")
    assert stats()["math"].calls == 1


def test_the_example_runs_and_meets_the_contract(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "takes up to 256 tokens, not 1024" in printed
    assert printed.endswith("calls served by the plug-in: 1\n")
    target = Target("short", "short", "cpu")
    target.compare(qkv(q_len=7, kv_len=30, value_dim=8, dtype=F16) | {"causal": True, "return_lse": True})
    target.compare(qkv(dtype=F32) | {"layout": "bshd"})
    assert not explain(**qkv(q_len=9, kv_len=3, grad=False), causal=True, backend="short").backend
