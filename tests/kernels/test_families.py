"""A family lists what it supports and its configs. Any of those can be pinned, and computes the same."""

import dataclasses
import random

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.call import FEATURES
from attn_dispatch._execution import route
from attn_dispatch._execution.gather import gather
from attn_dispatch._selection import registry
from attn_dispatch._selection.pins import pin
from attn_dispatch.backends.flash import ranking
from attn_dispatch.backends.kernels.plan import with_bounds

from ..support.cases import BF16, F32, qkv
from ..support.targets import TARGETS, on_targets


def described(arguments, **settings):
    options = {name: x for name, x in arguments.items() if name not in "qkv"}
    with attn_dispatch.configure(**settings) as config:
        return route.select(*gather(*(arguments[name] for name in "qkv"), options), config)[:2]


def meta(batch, heads, q_len, kv_len, dim=64, dtype=BF16, grad=False):
    q, k = (torch.empty(batch, heads, n, dim, dtype=dtype, device="meta") for n in (q_len, kv_len))
    return {"q": q.requires_grad_(grad), "k": k, "v": k}


@pytest.mark.parametrize(("name", "dtype"), [("flash", BF16), ("fp32", F32)])
def test_no_family_takes_a_new_feature_until_it_lists_it(name, dtype, monkeypatch):
    monkeypatch.setitem(FEATURES, "new", "the new option")
    backend = registry.load(name)
    call, tensors = described(meta(2, 4, 64, 64, dtype=dtype, grad=True), arch="sm_90")
    assert not backend.declines(call, tensors)
    call = dataclasses.replace(call, features=call.features | {"new"})
    for one in (backend.forward, backend.backward, ranking.EIGHT_BIT):
        assert {f.supports(call, tensors) for f in one.families.values()} == {
            "does not support the new option"
        }
    assert "does not support the new option" in backend.declines(call, tensors)[0]

    general = [[*one.families.values()][-1] for one in backend.rankings(call)]
    for family in general:
        monkeypatch.setattr(family, "features", family.features | {"new"})
    assert not backend.declines(call, tensors)
    assert [choice.family for choice in backend.choose(call, tensors)] == general


def test_explain_shows_the_config_and_follows_a_pin():
    def explained():
        with attn_dispatch.configure(arch="sm_90"):
            return attn_dispatch.explain(**meta(8, 16, 4096, 4096, 128))

    assert explained().configs[0].startswith("sm90/forward groups=2 keys=128 ")
    assert "keys=128" in str(explained())
    with pin("sm90/forward keys=80"):
        assert " keys=80 " in explained().configs[0]
    with pin("sm80/*"):
        assert explained().kernel == "sm80/forward"
        assert explained().kernels["sm90/forward"] == "gives way to a pinned kernel"
    with pin("short/forward"), pin("sm90/forward keys=81"):  # Neither exists for this call.
        assert " keys=128 " in explained().configs[0]


@pytest.mark.parametrize("text", ["", "keys=80", "sm90/forward keys", "sm90/forward a=b=c"])
def test_a_malformed_pin_is_an_error(text):
    with pytest.raises(attn_dispatch.ConfigError, match="sm90/forward keys=80"), pin(text):
        pass


CALLS = {
    "prompt": lambda: qkv(2, 4, 100, 140, kv_heads=2) | {"causal": True},
    "step": lambda: qkv(3, 8, 2, 700, kv_heads=2, grad=False) | {"kv_lens": torch.tensor([700, 9, 333])},
}
OURS = [t for t in TARGETS if t.name in ("emulated-flash-90", "flash-cuda", "flash-sm86-cuda", "fp32-cuda")]


@on_targets(OURS)
@pytest.mark.parametrize("name", CALLS)
def test_drawn_configs_of_every_family_match_float64(target, name):
    arguments, draw = CALLS[name](), random.Random(0)
    if target.backend == "fp32":
        arguments |= {n: arguments[n].detach().float().requires_grad_(name == "prompt") for n in "qkv"}
    backend, local = registry.load(target.backend), target.local(arguments)
    call, tensors = described(local)
    if target.emulates:
        backend, call = backend.real, dataclasses.replace(call, device=backend.gpu)
    call = with_bounds(call)
    for one in backend.rankings(call):
        for family in (f for f in one.families.values() if not f.supports(call, tensors)):
            configs = [*map(str, family.candidates(call, tensors))]
            for config in draw.sample(configs, min(len(configs), 1 if target.emulates else 4)):
                with pin(config):
                    assert config in attn_dispatch.explain(**local, backend=target.backend).configs
                    target.compare(arguments)
