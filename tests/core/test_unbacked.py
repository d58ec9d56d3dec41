"""Sizes and ints that come from tensors' values stay in one graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from attn_dispatch import InputError, attention, compat
from attn_dispatch._integrations.imports.padding import pad_input, unpad_input


@pytest.fixture(autouse=True)
def _captures_values():
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def from_item(x, lens):
    tokens, bounds = x.flatten(0, 1), torch.nn.functional.pad(lens.cumsum(0), (1, 0))
    longest = lens.max().item()
    packing = {
        "cu_seqlens_q": bounds,
        "cu_seqlens_k": bounds,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }
    return attention(tokens, tokens, tokens, causal=True, **packing)


def unpadded(x, lens):
    mask = torch.arange(x.shape[1]) < lens[:, None]
    (q, indices, bounds, longest, _), (k, *_), (v, *_) = [unpad_input(y, mask) for y in (x, 2 * x, -x)]
    out = compat.flash_attn_varlen_func(q, k, v, bounds, bounds, longest, longest, causal=True)
    return pad_input(out, indices, *mask.shape)


def positions(x, lens):
    return attention(x, x, x, layout="bshd", q_offset=lens[0].item() - 4, window=(lens[1].item(), 0))


@pytest.mark.parametrize("function", [from_item, unpadded, positions])
def test_one_graph_serves_any_values(function):
    counter = CompileCounterWithBackend("aot_eager")
    compiled, x = (
        torch.compile(function, fullgraph=True, backend=counter),
        torch.randn(2, 6, 2, 8).requires_grad_(),
    )
    for lens in torch.tensor([[6, 3], [2, 5], [0, 1]]):
        outs = compiled(x, lens), function(x, lens)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))
    assert counter.frame_count == 1


def test_a_bad_value_is_named_when_the_graph_runs():
    compiled = torch.compile(
        lambda x, n: attention(x, x, x, q_offset=n.item()), fullgraph=True, backend="eager"
    )
    with pytest.raises(InputError, match="q_offset"):
        compiled(torch.randn(1, 1, 2, 8), torch.tensor(2**62 + 1))
