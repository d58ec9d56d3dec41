"""How data/4e82310/ was made: by running this file with that release on the path, never with a later one.

Its settings/ also has that release's examples and its H100 table, and a file with every key.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch

import attn_dispatch
from attn_dispatch import attention, quantize_kv

DATA = Path(__file__).parent / "data" / "4e82310"
PRINT_SETTINGS = "import attn_dispatch; print(attn_dispatch.get_config().model_dump_json(by_alias=True))"


class Model(torch.nn.Module):
    def forward(self, q, k, v, bias, sinks, slopes, mask, starts, lens, offsets, bounds):
        scores = {"scale": 0.3, "softcap": 4.0, "bias": bias, "sinks": sinks, "alibi_slopes": slopes}
        keys = {"mask": mask, "kv_starts": starts, "kv_lens": lens, "q_offset": offsets}
        by_token = [x.transpose(1, 2) for x in (q, k, v)]
        packed = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": 7, "max_seqlen_k": 7}
        return (
            *attention(q, k, v, causal=True, window=(3, None), return_lse=True, **scores, **keys),
            attention(*by_token, layout="bshd", window=(2, 1), q_offset=1, backend="math"),
            attention(q[:, :, :4], k, v, causal="top_left"),
            attention(*[x.flatten(0, 1) for x in by_token], causal=True, **packed),
        )


class Decoder(torch.nn.Module):
    def forward(self, q, k, v, k_scale, v_scale, table, lens):
        return (attention(q, k, v, k_scale=k_scale, v_scale=v_scale, block_table=table, kv_lens=lens),)


def export(name, module, inputs, folder=DATA):
    program = torch.export.export(module, inputs)
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / f"{name}.pt2")
    outputs, leaves = module(*inputs), [x for x in inputs if x.requires_grad]
    d_outputs = [torch.randn_like(out) for out in outputs]
    gradients = torch.autograd.grad(outputs, leaves, d_outputs) if leaves else ()
    numbers = {"inputs": inputs, "outputs": outputs, "d_outputs": d_outputs, "gradients": gradients}
    torch.save(numbers | {"torch": str(torch.__version__)}, folder / f"{name}.pt")


def pickle_public_values():
    names = {name: x for name in attn_dispatch.__all__ if callable(x := getattr(attn_dispatch, name))}
    rules = [{"when": {"q_len": {"max": 4}}, "prefer": ["math"]}]
    with attn_dispatch.configure(rules=rules, cache_dir="/kernels") as config:
        explanation = attn_dispatch.explain(*torch.ones(3, 1, 1, 2, 8))
    (DATA / "public.pickle").write_bytes(pickle.dumps((names, config, explanation, attn_dispatch.stats())))


def main():
    pickle_public_values()
    torch.manual_seed(0)
    shapes = (2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 4), (1, 4, 6, 6), (4,)
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    indices = map(torch.tensor, ([0, 1], [6, 5], [0, 1], [0, 5, 12]))
    export("training", Model(), (*leaves, torch.rand(4), torch.rand(2, 1, 6, 6) > 0.2, *indices))
    (k, k_scale), (v, v_scale) = (quantize_kv(torch.randn(4, 2, 4, 8), torch.int8) for _ in "kv")
    pages = torch.tensor([[2, 0], [1, 3]]), torch.tensor([7, 3])
    export("decoding", Decoder(), (torch.randn(2, 4, 1, 8), k, v, k_scale, v_scale, *pages))

    operators = torch.ops.attn_dispatch.forward, torch.ops.attn_dispatch.backward
    (DATA / "schemas.txt").write_text("".join(f"{operator.default._schema}\n" for operator in operators))

    tuned = DATA / "settings" / "tuned_on_cpu.toml"
    tune = ["-m", "attn_dispatch", "tune", "--device", "cpu", "--time-limit", "20", "--force", "-o", tuned]
    subprocess.run([sys.executable, *tune], check=True)
    record_meanings(DATA)


def record_meanings(folder):
    meanings = {}
    for path in sorted((folder / "settings").iterdir()):
        environment = os.environ | {"ATTN_DISPATCH_CONFIG": str(path)}
        settings = json.loads(
            subprocess.check_output([sys.executable, "-c", PRINT_SETTINGS], env=environment)
        )
        del settings["cache_dir"]  # It depends on the user.
        meanings[path.name] = settings
    lines = [f"{json.dumps(name)}: {json.dumps(settings)}" for name, settings in meanings.items()]
    (folder / "settings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
