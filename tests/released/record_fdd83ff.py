"""How data/fdd83ff/ was made: by running this file with that release on the path, never with a later one."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from record_4e82310 import export, record_meanings

import attn_dispatch
from attn_dispatch import append_kv, attention, compat, quantize_kv
from attn_dispatch._tools.bench.workloads import load_workloads

DATA = Path(__file__).parent / "data" / "fdd83ff"
CONFIGS = Path(attn_dispatch.__file__).parents[1] / "configs"
NEW_KEYS = """\
format_version = 1
batch_invariant = true
precision = "8bit"

[[rules]]
when = { features = ["block_mask", "mask_mod", "8bit"], without = ["kv_indices", "score_mod"] }
prefer = ["flash", "fa4"]
"""


class Extended(torch.nn.Module):
    """Every call takes the overload `extended`."""

    def forward(self, q, k, v, table, documents, blocks, lens):
        def score_mod(score, b, h, p, j):
            bent = torch.where(j % 2 == 0, 4 * torch.tanh(score / 4), score.clamp(-0.5, 0.5))
            return bent + table[h, p - j] - (p - j).abs().to(torch.float32).sqrt() / 8 + torch.sin(score)

        def mask_mod(b, h, p, j):
            return (documents[b, p] == documents[b, j]) & ~(j // 2 > p)

        return (
            *attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod, return_lse=True),
            attention(q, k, v, block_mask=blocks, block_size=(2, 3)),
            attention(q, k, v, kv_lens=lens, causal=True, precision="exact"),
        )


class Lengths(torch.nn.Module):
    """With as many queries as keys, these lined the last query up with each row's last valid key."""

    def forward(self, q, k, v, lens, lists):
        by_token = [x.transpose(1, 2) for x in (q, k, v)]
        return (
            attention(q, k, v, kv_lens=lens, causal=True),
            attention(*by_token, layout="bshd", kv_lens=lens, window=(2, 2)),
            attention(q, k, v, kv_indices=lists),
        )


class Serving(torch.nn.Module):
    def forward(self, q, k, v, k_scale, v_scale, table, lens):
        k, v, k_scale, v_scale = (x.clone() for x in (k, v, k_scale, v_scale))
        cache = {"k_scale": k_scale, "v_scale": v_scale, "block_table": table, "kv_lens": lens}
        append_kv(k, v, q[:, :2], q[:, 2:], **cache)
        return (attention(q, k, v, shared_prefix=4, precision="8bit", **cache),)


def export_graphs():
    torch.manual_seed(0)
    leaves = [torch.randn(2, heads, 6, 8, requires_grad=True) for heads in (4, 2, 2)]
    lens, documents = torch.tensor([6, 4]), torch.tensor([[0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 2]])
    table, blocks = torch.randn(4, 11, requires_grad=True), torch.rand(2, 1, 3, 2) > 0.3
    export("extended", Extended(), (*leaves, table, documents, blocks, lens), DATA)
    export("lengths", Lengths(), (*leaves, lens, torch.rand(2, 1, 6, 7).argsort()[..., :3] - 1), DATA)
    (k, k_scale), (v, v_scale) = (quantize_kv(torch.randn(4, 2, 4, 8), torch.int8) for _ in "kv")
    pages = torch.tensor([[2, 0], [2, 3]]), torch.tensor([7, 5])
    export("serving", Serving(), (torch.randn(2, 4, 1, 8), k, v, k_scale, v_scale, *pages), DATA)
    operators = torch.ops.attn_dispatch.forward, torch.ops.attn_dispatch.backward
    schemas = [overload._schema for x in operators for overload in (x.default, x.extended)]
    (DATA / "schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas))


def pickle_public_values():
    names = {name: x for name in attn_dispatch.__all__ if callable(x := getattr(attn_dispatch, name))}
    rules = [{"when": {"q_len": {"max": 4}}, "prefer": ["math"]}]
    with attn_dispatch.configure(rules=rules, cache_dir="/kernels") as config:
        explanation = attn_dispatch.explain(*torch.ones(3, 1, 1, 2, 8), mask_mod=lambda b, h, p, j: j <= p)
    (DATA / "public.pickle").write_bytes(pickle.dumps((names, config, explanation, attn_dispatch.stats())))

    attn_dispatch.patch_imports()
    from flash_attn.layers.rotary import RotaryEmbedding

    names = {name: getattr(compat, name) for name in compat.__all__}
    mask, rotary = compat.BlockDiagonalCausalMask.from_seqlens([2, 3]), RotaryEmbedding(8)
    qkv = torch.randn(1, 5, 3, 2, 8)
    out = compat.memory_efficient_attention(*rotary(qkv.clone()).unbind(2), mask)
    torch.save((names, mask, rotary, qkv, out), DATA / "drop_ins.pt")


def record_files():
    (DATA / "settings").mkdir(exist_ok=True)
    (DATA / "settings" / "new_keys.toml").write_text(NEW_KEYS)
    shutil.copy(CONFIGS / "sm_90.toml", DATA / "settings" / "table_of_h100.toml")
    record_meanings(DATA)

    shutil.copy(CONFIGS / "workloads.toml", DATA)
    rows = [json.dumps(w.model_dump(mode="json", exclude_defaults=True)) for w in load_workloads()]
    (DATA / "workloads.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")
    command = [sys.executable, "-m", "attn_dispatch"]
    bench = [*command, "bench", "--device", "cpu", "--q", "1,2,16,8", "--dtype", "float32", "--json"]
    (DATA / "report.json").write_bytes(subprocess.check_output(bench))


if __name__ == "__main__":
    pickle_public_values()
    export_graphs()
    record_files()
