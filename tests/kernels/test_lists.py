"""flash's backward pass for kv_indices. Only the cases in QUICK are emulated without --emulate-all."""

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.reference import run
from attn_dispatch._selection.pins import pin
from attn_dispatch.backends.flash import lists

from ..support.targets import TARGETS, emulated
from ..support.unchecked import unchecked_indices
from .compiling import SLOW
from .list_calls import NARROW, WIDE, aliased, listed, wild_list_calls

ALL = [
    *(emulated("flash", arch) for arch in (86, 90)),
    *(t for t in TARGETS if t.name in ("flash-cuda", "flash-sm80-cuda", "flash-sm86-cuda")),
]
QUICK = {86: {"packed", "wrong", "ordered"}, 90: {"128 latent heads", "v is k"}}


@pytest.fixture(autouse=True)
def no_other_family():
    with pin("lists/backward"):
        yield


def on_all(cases):
    def marks(target, case):
        is_slow = target.emulates and case not in QUICK[target.emulates[1]]
        return [*target.marks, *([SLOW] if is_slow else [])]

    pairs = [pytest.param(t, x, marks=marks(t, x), id=f"{t.name}-{x}") for t in ALL for x in cases]
    return pytest.mark.parametrize(("target", "case"), pairs, indirect=["target"])


@on_all([*NARROW, *(f"{name}, apart" for name in WIDE)])
def test_gradients_match_float64(target, case):
    assert "d_k" in target.compare((NARROW | WIDE)[case.removesuffix(", apart")]())


@on_all(WIDE)
def test_values_at_the_keys_address_get_their_own_gradient(target, case):
    assert target.compare(aliased(target.local(WIDE[case]())))["d_v"].any()


@on_all(["v is k"])
def test_one_tensor_as_k_and_v_gets_both_gradients(target, case):
    arguments = aliased(target.local(listed(64, 128, q_len=2)))
    d_out = torch.randn_like(arguments["q"])
    apart = target.compare(arguments, d_out=d_out)
    merged = run(target.attention, arguments | {"v": arguments["k"]}, d_out, None)
    for name, wanted in (("d_q", apart["d_q"].float()), ("d_k", apart["d_k"].float() + apart["d_v"].float())):
        assert (merged[name] - wanted).norm() <= torch.finfo(d_out.dtype).eps * wanted.norm(), name


@on_all(["ordered", "ordered and wide"])
def test_deterministic_pass_repeats_its_bits(target, case, monkeypatch):
    monkeypatch.setattr(lists, "_WORKSPACE_BYTES", 2**20 if "wide" in case else 2**16)  # Several launches.
    arguments = target.local(listed(72, 320, 256, q_len=9) if "wide" in case else NARROW["packed"]())
    d_out = torch.randn(*arguments["q"].shape[:-1], arguments["v"].shape[-1]).to(arguments["q"].detach())
    with attn_dispatch.configure(deterministic=True):
        first, again = (target.compare(arguments, d_out=d_out) for _ in range(2))
    assert all(torch.equal(first[name], again[name]) for name in first)


@on_all(["wrong"])
@unchecked_indices()
def test_wrong_indices_stay_in_bounds(target, case):
    for arguments in map(target.local, wild_list_calls()):
        results = run(target.attention, arguments, torch.ones_like(arguments["q"]), None)
        assert results["d_k"].shape == arguments["k"].shape
