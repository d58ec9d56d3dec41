"""With kv_lens, no q_offset and as many queries as keys, each row is its own first tokens."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from attn_dispatch import attention, attention_weights, compat, explain
from attn_dispatch._contract.reference import reference

from ..support.targets import Target, emulated, on_targets

LENS = torch.tensor([8, 5])
BY_POSITION = {
    "causal": {"causal": True},
    "window": {"window": (2, 2)},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.25])},
    "score_mod": {"score_mod": lambda score, b, h, p, j: score * (p + 1)},
    "mask_mod": {"mask_mod": lambda b, h, p, j: j <= p},
}


def inputs(q_len=8, kv_len=8):
    torch.manual_seed(0)
    return [torch.randn(2, 2, length, 16, requires_grad=True) for length in (q_len, kv_len, kv_len)]


def expected(q, k, v, lens=LENS):
    offset = 0 if q.shape[2] == k.shape[2] else lens - q.shape[2]
    return attention(q, k, v, kv_lens=lens, causal=True, q_offset=offset)


class Causal(torch.nn.Module):
    def forward(self, q, k, v, lens):
        return attention(q, k, v, kv_lens=lens, causal=True)


@pytest.mark.parametrize("options", BY_POSITION.values(), ids=BY_POSITION)
def test_the_short_row_is_as_that_row_alone(options):
    q, k, v = inputs()
    alone = attention(*(x[1:, :, :5] for x in (q, k, v)), **options)
    by_token = [x.transpose(1, 2) for x in (q, k, v)]
    for out in (
        attention(q, k, v, kv_lens=LENS, **options),
        attention(*by_token, kv_lens=LENS, layout="bshd", **options).transpose(1, 2),
        attention_weights(q, k, kv_lens=LENS, **options) @ v,
        reference(torch.float32, q, k, v, kv_lens=LENS, **options)[0],
    ):
        assert_close(out[1:, :, :5], alone)
        grads = [torch.autograd.grad(x.sum(), (q, k, v), retain_graph=True) for x in (out[1:, :, :5], alone)]
        assert_close(*grads)


def test_explain_and_vmap():
    q, k, v = inputs()
    assert "offset" not in str(explain(q, k, v, kv_lens=LENS, causal=True).call)
    mapped = torch.vmap(Causal(), (0, None, None, None))(q[None], k, v, LENS)
    assert_close(mapped[0], expected(q, k, v))


def test_packed_paged_and_drop_in_calls_line_up_with_the_last_key():
    q, k, v = (x.detach() for x in inputs())
    right = attention(q, k, v, kv_lens=LENS, causal=True, q_offset=LENS - 8)
    assert_close(attention(q, k, v, kv_lens=LENS, causal=True, block_table=torch.tensor([[0], [1]])), right)
    q, k, v, right = (x.transpose(1, 2) for x in (q, k, v, right))
    assert_close(compat.flash_attn_with_kvcache(q, k, v, cache_seqlens=LENS, causal=True), right)
    bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 8, 16]))
    packed = attention(*(x.flatten(0, 1) for x in (q, k, v)), kv_lens=LENS, causal=True, **bounds)
    assert_close(packed, right.flatten(0, 1))


def compiled(*example):
    return torch.compile(Causal(), backend="aot_eager", dynamic=True, fullgraph=True)


def exported(*example):
    queries, keys = {2: Dim("queries", max=64)}, {2: Dim("keys", max=64)}
    return torch.export.export(Causal(), example, dynamic_shapes=(queries, keys, keys, None)).module()


def traced(*example):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    return torch.jit.trace(Causal(), example)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("make", [compiled, exported, traced])
def test_a_graph_takes_its_meaning_from_the_sizes_that_it_runs_on(make):
    graph = make(*inputs(3, 9), LENS)
    for sizes in ((3, 9), (8, 8), (4, 8)):
        tensors = inputs(*sizes)
        outs = graph(*tensors, LENS), expected(*tensors)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.sum(), tensors) for out in outs))


@on_targets([emulated("fp32", 61), Target("flash-cuda", "flash", "cuda")])
def test_a_route_is_not_resized_from_one_meaning_to_the_other(target):
    q, k, v = torch.randn(3, 2, 2, 10, 64).to(torch.float16)
    for kv_len in (9, 8, 10):
        keys = {"k": k[:, :, :kv_len], "v": v[:, :, :kv_len], "kv_lens": LENS}
        target.check({"q": q[:, :, :8], "causal": True} | keys)
