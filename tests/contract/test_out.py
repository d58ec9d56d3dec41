"""`out=`: every backend fills the caller's tensor, whatever its strides, and nothing around it."""

import pytest
import torch

from attn_dispatch import attention

from ..support.cases import blank_output, packed, qkv

CALLS = {
    "prompt": lambda: qkv(q_len=130, grad=False) | {"causal": True},
    "decoding": lambda: qkv(1, q_len=1, kv_len=1100, kv_heads=1, grad=False) | {"return_lse": True},
    "packed": lambda: packed([3, 70], [3, 70], grad=False, tail=2),
    "no keys": lambda: qkv(q_len=3, kv_len=0, grad=False),
}


@pytest.mark.parametrize("call", CALLS)
def test_any_strides(target, call):
    arguments = CALLS[call]()
    axes = list(range(arguments["q"].dim()))
    expected = target.check(arguments)["out"]
    for order, gap in ((axes, 0), ([*axes[-2::-1], axes[-1]], 8), (axes, 1), (axes[::-1], 0)):
        for _ in range(2):  # A first call and a later one.
            given = target.local(arguments | {"out": blank_output(arguments, order, gap)})
            out, returned = given["out"], target.attention(**given)
            assert (returned[0] if call == "decoding" else returned) is out
            assert torch.equal(out.cpu(), expected)
            memory = out.new_empty(0).set_(out.untyped_storage())
            assert (~memory.isnan()).sum() == out.numel()


@pytest.mark.parametrize("listed", [False, True])
def test_nothing_is_written_past_the_last_token(target, listed):
    # Varlen grids are sized for a rounded number of tokens, so they have spare blocks.
    arguments = packed([3, 14], [3, 14], grad=False)
    if listed:
        arguments["kv_indices"] = torch.arange(3, dtype=torch.int32).repeat(1, 17, 1)
    arguments = target.require(arguments)
    memory = arguments["q"].new_full((256, 4, 64), torch.nan)
    target.attention(**arguments, out=memory[:17])
    assert memory[:17].isfinite().all()
    assert memory[17:].isnan().all()


def test_our_kernels_write_straight_into_it(target, monkeypatch):
    if "flash" not in target.name and "fp32" not in target.name:
        pytest.skip("other backends copy")
    arguments = target.local(CALLS["prompt"]())
    expected = target.attention(**arguments)
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    assert torch.equal(target.attention(**arguments, out=torch.zeros_like(expected)), expected)


def test_autograd_notices_the_write(target):
    arguments = target.require(CALLS["prompt"]())
    out, weight = torch.zeros_like(arguments["q"]), arguments["q"].clone().requires_grad_()
    loss = (weight * out).sum()
    target.attention(**arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_beside_its_inputs_and_lazily_negated(target):
    q, k, v, out = target.local({"q": torch.randn(2, 40, 4, 4, 64).bfloat16()})["q"].unbind(2)
    expected = attention(**target.require({"q": q, "k": k, "v": v}), layout="bshd", backend=target.backend)
    assert torch.equal(target.attention(q, k, v, layout="bshd", out=out), expected)
    target.attention(q, k, v, layout="bshd", out=torch._neg_view(out))
    assert torch.equal(out, -expected)
