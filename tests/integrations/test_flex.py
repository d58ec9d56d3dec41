"""compat.flex_attention against torch's own, run eagerly."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from attn_dispatch import InputError, UnsupportedError
from attn_dispatch.compat import flex_attention

from ..support.cases import F64, qkv

pytestmark = pytest.mark.filterwarnings("ignore:return_lse is deprecated")
needs_aux = pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="this torch has no return_aux")

TABLE = torch.linspace(-1, 1, 4 * 9, dtype=F64).view(4, 9)
DOCUMENTS = torch.stack([torch.arange(50) // 13, torch.arange(50) // 30])


def score_mod(score, b, h, p, j):
    return 3 * torch.tanh(score / 3) + TABLE[h][(p - j) % 9] * (b + 1)


def block_mask():
    """Its first queries see no key."""
    mask_mod = flex.and_masks(
        lambda b, h, p, j: p > j + 2,
        flex.or_masks(lambda b, h, p, j: DOCUMENTS[b, p] == DOCUMENTS[b, j], lambda b, h, p, j: j < h),
    )
    return flex.create_block_mask(mask_mod, 2, 4, 37, 50, device="cpu", BLOCK_SIZE=(8, 4))


@pytest.fixture
def inputs(monkeypatch):
    # torch then calls its plain implementation without compiling the call, which takes seconds.
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True, raising=False)
    torch.manual_seed(0)
    return list(qkv(2, 4, 37, 50, 16, kv_heads=2, value_dim=8, dtype=F64, grad=False).values())


@needs_aux
def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (flex_attention, flex.flex_attention))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize(("scored", "masked"), [(False, False), (True, False), (False, True), (True, True)])
def test_it_matches_torch(inputs, scored, masked):
    given = (*inputs, score_mod if scored else None, block_mask() if masked else None, 0.4, True)
    assert_close(flex_attention(*given), flex.flex_attention(*given))


def test_the_lse_and_gradients_are_those_of_torchs_dense_mask(inputs):
    """On a CPU, torch's own gives neither."""
    (q, k, v), mask = [x.requires_grad_() for x in inputs], block_mask()
    out, lse = flex_attention(q, k, v, None, mask, enable_gqa=True, return_lse=True)
    dense = flex.create_mask(mask.mask_mod, 2, 4, 37, 50, device="cpu")
    scores = (q @ k.repeat_interleave(2, 1).mT / 4).masked_fill(~dense, -torch.inf)
    assert_close(lse, scores.logsumexp(-1))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, dense, enable_gqa=True)
    assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (out, expected)))


def test_it_compiles_to_one_graph_with_gradients(inputs):
    leaves, mask = [x.requires_grad_() for x in inputs], block_mask()

    def trained(function):
        out = function(*leaves, score_mod, mask, enable_gqa=True)
        return out, torch.autograd.grad(out.square().sum(), leaves)

    torch.compiler.reset()
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    assert_close(trained(compiled), trained(flex_attention))


def test_listed_blocks_hide_the_others_with_no_mask_mod(inputs):
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[2, 0, 1], [0, 1, 2]]]]).int()
    mask = flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=20, seq_lengths=(37, 50))
    same = flex.create_block_mask(lambda b, h, p, j: (p < 20) == (j >= 40), None, None, 37, 50, device="cpu")
    out = flex_attention(*inputs, block_mask=mask, enable_gqa=True)
    assert_close(out, flex.flex_attention(*inputs, block_mask=same, enable_gqa=True))


@needs_aux
def test_return_aux(inputs):
    out, lse = flex_attention(*inputs, enable_gqa=True, return_lse=True)
    for wanted in (True, False):
        found = flex_attention(*inputs, enable_gqa=True, return_aux=flex.AuxRequest(lse=wanted))
        assert_close(found, (out, flex.AuxOutput(lse=lse if wanted else None)))
    with pytest.raises(UnsupportedError, match="max_scores"):
        flex_attention(*inputs, enable_gqa=True, return_aux=flex.AuxRequest(max_scores=True))


def test_errors(inputs):
    q, k, v = inputs
    for message, given in (
        ("enable_gqa=True", (q, k, v)),
        ("rank 4", (q[0], k, v)),
        (r"lengths \(30, 50\)", (q[:, :2, :30], k, v, None, block_mask())),
        ("torch's BlockMask", (q[:, :2], k, v, None, torch.ones(1, 1, dtype=torch.bool))),
    ):
        with pytest.raises(InputError, match=message):
            flex_attention(*given)
