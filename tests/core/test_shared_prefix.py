"""shared_prefix is a promise: it reaches backends, is checked on request, and makes few routes."""

import pytest
import torch

from attn_dispatch import InputError, attention, configure, explain
from attn_dispatch._execution import route_cache
from attn_dispatch.backends.math import BACKEND as MATH

from ..support.cases import F32, paged, qkv, sharing

pytestmark = pytest.mark.usefixtures("fresh")


def cache(shared, kv_len=1024):
    arguments = qkv(2, 1, 1, kv_len, 4, dtype=F32, grad=False)
    arguments |= paged(arguments["k"], arguments["v"], torch.tensor([kv_len, kv_len - 1]), 16)
    return sharing(arguments, shared, 16)


def test_a_changing_value_makes_few_plans_and_never_promises_more(monkeypatch):
    planned, prepare = [], MATH.prepare
    monkeypatch.setattr(
        MATH, "prepare", lambda call, t: planned.append(call.shared_prefix) or prepare(call, t)
    )
    monkeypatch.setattr(route_cache, "_MOST_ROUTES", 100)
    arguments = cache(1024)
    expected = attention(**arguments | {"shared_prefix": None})
    assert planned.pop() == 0
    for keys in range(512, 1025):
        assert torch.equal(attention(**arguments | {"shared_prefix": keys}), expected)
        assert keys * 7 / 8 < planned[-1] <= keys
    assert len(planned) == 9
    assert route_cache.as_given.count <= 100


def test_it_is_no_feature_and_explain_shows_it():
    arguments = cache(512)
    with_it, without = explain(**arguments), explain(**arguments | {"shared_prefix": 0})
    assert with_it.candidates == without.candidates
    assert with_it.call == f"{without.call}, 512 keys shared"
    assert explain(**arguments | {"shared_prefix": 10**9}).call.endswith(", 1024 keys shared")


def test_check_inputs_holds_the_caller_to_the_very_value():
    arguments = cache(528)
    attention(**arguments | {"shared_prefix": 529})
    with configure(check_inputs=True):
        attention(**arguments)
        attention(**arguments | {"kv_lens": torch.tensor([0, 3])})
        with pytest.raises(
            InputError, match=r"^shared_prefix: .* first 529 keys, got \d+ at index \[1, 33\]"
        ):
            attention(**arguments | {"shared_prefix": 529})
        with pytest.raises(InputError, match=r"^shared_prefix: expected at most the 1024 keys .* got 1025"):
            attention(**cache(1024) | {"shared_prefix": 1025})


def test_an_exported_graph_keeps_it():
    class Model(torch.nn.Module):
        def forward(self, arguments):
            return attention(**arguments, shared_prefix=32)

    true, false = ({n: x for n, x in cache(keys, 64).items() if n != "shared_prefix"} for keys in (32, 16))
    exported = torch.export.export(Model(), (true,)).module()
    with configure(check_inputs=True):
        assert torch.equal(exported(true), attention(**true))
        with pytest.raises(InputError, match="shared_prefix"):
            exported(false)
