"""Every backend under ring attention, which hands a block's backward pass the whole sequence's output."""

import pytest
import torch

from attn_dispatch import attention
from attn_dispatch._contract.reference import run
from attn_dispatch._execution.gather import gather
from attn_dispatch.distributed import _ring
from attn_dispatch.distributed._shards import Shards

from ..integrations.checks import relative_error
from ..support.cases import qkv


@pytest.mark.parametrize(
    ("chunk", "dim", "mean"), [(32, 64, 0), (32, 20, 0), (128, 64, 0), (144, 64, 0), (40, 64, 30)]
)
def test_one_rank_with_two_chunks(target, monkeypatch, chunk, dim, mean):
    """The later chunk's queries meet two blocks. Alone, a rank passes its gradients to itself."""
    monkeypatch.setattr(_ring, "pass_on", lambda tensors, shards, tag: lambda: list(tensors))
    target.require(qkv(1, 2, chunk, dim=dim) | {"causal": True})
    arguments = target.local(qkv(1, 2, 2 * chunk, dim=dim))
    arguments["k"].detach()[..., :8] += mean

    def ring(q, k, v):
        tensors, options = gather(q, k, v, {"causal": True, "backend": target.backend})
        return _ring.Ring(tensors, options, Shards(None, 0, 1, zigzag=True))(tensors)

    d_out = torch.randn_like(arguments["q"])
    results = run(ring, arguments, d_out, None)
    wide = {name: x.detach().double().requires_grad_() for name, x in arguments.items()}
    expected = run(attention, wide | {"causal": True, "backend": "math"}, d_out.double(), None)
    for name, result in results.items():
        assert relative_error(result, expected[name]) < 2**-7, name
