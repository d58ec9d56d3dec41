"""What the specialist peers are told, checked with stand-ins that read their arguments' documented forms."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from attn_dispatch import attention
from attn_dispatch._tools.bench.peers import installed_peers, peer
from attn_dispatch._tools.bench.runner import run_workload
from attn_dispatch._tools.bench.workloads import make_workload


def fa4(q, k, v, *, causal, window_size, softcap, learnable_sink, seqused_k=None):
    options = {"window": window_size, "softcap": softcap, "sinks": learnable_sink, "kv_lens": seqused_k}
    return attention(q, k, v, causal=causal, layout="bshd", **options), None


def flashmla(q, k, table, lens, value_dim, schedule, *, causal, use_legacy):
    assert k.shape[1] == 64
    options = {"block_table": table, "kv_lens": lens, "causal": causal, "layout": "bshd"}
    return attention(q, k, k[..., :value_dim], **options), None


def flashmla_sparse(q, kv, lists, scale, *, d_v, use_legacy=True):
    q, kv, lists = (x.transpose(0, 1)[None] for x in (q, kv, lists))
    return [attention(q, kv, kv[..., :d_v], kv_indices=lists, scale=scale)[0].transpose(0, 1)]


def cudnn_forward(q, kv, lists, *, attn_sink, softmax_scale):
    out = flashmla_sparse(q, kv[:, None], lists[:, None], softmax_scale, d_v=4)[0]
    return {"out": out, "lse": torch.zeros(q.shape[:2])}


@torch.enable_grad()
def cudnn_backward(q, kv, out, d_out, lse, sink, lists, *, softmax_scale):
    q, kv = q.detach().requires_grad_(), kv.detach().requires_grad_()
    out = cudnn_forward(q, kv, lists, attn_sink=sink, softmax_scale=softmax_scale)["out"]
    return dict(zip(("dq", "dkv"), torch.autograd.grad(out, (q, kv), d_out), strict=True))


def fla(q, k, v, *, block_indices, block_counts, block_size):
    lists = block_indices.transpose(1, 2)[..., :block_counts]
    return attention(q, k, v, kv_indices=lists, index_block=block_size, causal=True, layout="bshd")


class Prefill:
    def __init__(self, *_, **__):
        pass

    def plan(self, q_bounds, page_bounds, pages, last, *sizes, causal, window_left, logits_soft_cap, **_):
        self.rows = list(zip(pairwise(q_bounds), pairwise(page_bounds), last, strict=True))
        self.pages, self.page = pages, sizes[-1]
        self.options = {"causal": causal, "window": (window_left, None), "softcap": logits_soft_cap}

    def run(self, q, cache, return_lse=False):
        rows = []
        for queries, mine, tail in self.rows:
            length = (mine[1] - mine[0] - 1) * self.page + tail
            k, v = (x[self.pages[slice(*mine)]].flatten(0, 1)[:length] for x in cache)
            inputs = (x.transpose(0, 1)[None] for x in (q[slice(*queries)], k, v))
            rows.append(attention(*inputs, return_lse=True, **self.options))
        out, lse = (torch.cat(part, 2)[0].transpose(0, 1) for part in zip(*rows, strict=True))
        return (out, lse) if return_lse else out


class Decode(Prefill):
    def plan(self, page_bounds, pages, last, *sizes, **options):
        super().plan(torch.arange(len(last) + 1), page_bounds, pages, last, *sizes, causal=False, **options)


def merge_in_place(out, lse, other, other_lse):
    out.lerp_(other, (other_lse - lse).sigmoid()[..., None])


STAND_INS = {
    "flash_attn.cute": SimpleNamespace(flash_attn_func=fa4, flash_attn_varlen_func=fa4),
    "flash_mla": SimpleNamespace(
        flash_mla_with_kvcache=flashmla,
        get_mla_metadata=lambda: (None, None),
        flash_mla_sparse_fwd=flashmla_sparse,
    ),
    "cudnn.deepseek_sparse_attention": SimpleNamespace(
        sparse_attention_forward_wrapper=cudnn_forward, sparse_attention_backward_wrapper=cudnn_backward
    ),
    "fla.ops.nsa": SimpleNamespace(parallel_nsa=fla),
    "flashinfer": SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=Prefill,
        BatchDecodeWithPagedKVCacheWrapper=Decode,
        merge_state_in_place=merge_in_place,
    ),
}
SQUARE, STEP = {"q": [3, 4, 32, 8], "kv": [2, 32]}, {"q": [3, 4, 1, 8], "kv": [2, 70]}
LATENT = {"q": [2, 4, 9, 8], "kv": [1, 12], "dv": 4, "latent": True, "causal": True, "top_k": 6, "noise": 0.5}
RUNS = {"q": [2, 32, 70, 8], "kv": [2, 70], "causal": True, "top_k": 2, "index_block": 16, "noise": "only"}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("fa4", SQUARE | {"causal": True, "window": 5, "softcap": 3, "sinks": True, "train": True}),
        ("fa4", SQUARE | {"mask": "documents", "train": True}),
        ("fa4", SQUARE | {"mask": "padding", "lens": "ragged"}),
        ("flashmla", STEP | {"latent": True, "dv": 4, "lens": "ragged"}),
        ("flashmla", LATENT),
        ("cudnn-sparse", LATENT | {"train": True}),
        ("fla", RUNS | {"train": True}),
        ("flashinfer", STEP | {"lens": "ragged", "window": 20}),
        ("flashinfer", STEP | {"q": [3, 4, 5, 8], "causal": True, "paged": 8, "shared_prefix": 50}),
    ],
    ids=str,
)
def test_computes_the_row(name, fields, monkeypatch):
    for module, stand_in in STAND_INS.items():
        monkeypatch.setitem(sys.modules, module, stand_in)
    monkeypatch.setattr("attn_dispatch._tools.bench.specialists._FLASHINFER_WORKSPACE", 1)
    workload = make_workload("row", "group", fields | {"dtype": "float32"})
    for row in run_workload(workload, [peer(name)], torch.device("cpu"), budget=0.001):
        assert row.results[name].correct, row.results[name].note


def test_a_missing_parent_package_means_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert "fa4" not in installed_peers(torch.device("cuda"))
