"""Many calls of random shapes and options from several threads: memory must stay flat, and results right.

python benchmarks/soak.py [--calls 100000] [--threads 8]

Each drawn call is made up to --repeats times, as in a model's layers, so both new and cached plans are used.
The exit status is 1 if memory grows, a sampled result is wrong, a backend fails or time runs out.
Start with an empty ATTN_DISPATCH_CACHE_DIR, so that the compiler takes its own memory during the warm-up.
With no GPU, glibc keeps freed tensors, and host memory seems to grow unless you set
MALLOC_MMAP_THRESHOLD_=65536 and MALLOC_TRIM_THRESHOLD_=0.
"""

import argparse
import gc
import itertools
import math
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import torch

from attn_dispatch import attention, explain, quantize_kv, stats
from attn_dispatch._contract.reference import run
from attn_dispatch._contract.tolerance import judge
from attn_dispatch._selection.pins import pin
from attn_dispatch.backends.flash.wide.tiles import can_share_prefix

ROUNDS, SETTLING_ROUNDS = 10, 3  # Bounded caches fill during the first rounds.
BATCH, HEADS, PAGE = 4, 4, 16
MOST_DECODED, LATENT_VALUES, BLOCK = 16, 512, 32
# MiB that each measure may gain after settling. Both allocators keep some freed memory.
ALLOWED_GROWTH = {"host": 32, "GPU tensors": 1, "GPU reserved": 256}


class Recipe(NamedTuple):
    """What decides a call's kernels. All else is drawn for each call."""

    dtype: torch.dtype
    dim: int
    kv_heads: int
    extra: str | None = None


RECIPES = (
    Recipe(torch.bfloat16, 64, 4),
    Recipe(torch.bfloat16, 128, 2),
    Recipe(torch.bfloat16, 256, 1),
    Recipe(torch.float16, 40, 4),
    Recipe(torch.float16, 96, 2),
    Recipe(torch.float32, 64, 4),
    Recipe(torch.bfloat16, 64, 2, "mask"),
    Recipe(torch.float16, 64, 4, "bias"),
    Recipe(torch.bfloat16, 128, 2, "softcap"),
    Recipe(torch.float16, 64, 4, "alibi"),
    Recipe(torch.bfloat16, 64, 4, "dropout"),
    Recipe(torch.bfloat16, 128, 2, "packed"),
    Recipe(torch.bfloat16, 128, 1, "paged"),
    Recipe(torch.float16, 128, 2, "int8"),
    Recipe(torch.bfloat16, 512, 1),
    Recipe(torch.bfloat16, 576, 1, "latent"),
    Recipe(torch.bfloat16, 128, 2, "prefix"),
    Recipe(torch.float16, 128, 1, "indices"),
    Recipe(torch.bfloat16, 64, 2, "blocks"),
    Recipe(torch.float16, 64, 4, "functions"),
    Recipe(torch.float16, 128, 2, "8bit"),
)
PAGED = ("paged", "latent", "prefix")


class Source:
    """Draws a recipe's calls as slices of a few tensors, so that drawing costs little."""

    def __init__(self, recipe, device, longest):
        self.recipe, self.device, self.longest = recipe, device, longest
        self.trains = recipe.extra not in (*PAGED, "int8", "indices", "8bit")
        room = PAGE * math.ceil(2 * longest / PAGE)
        self.q, self.d_out, self.k, self.v = (
            torch.randn(BATCH, room, heads, recipe.dim, device=device, dtype=recipe.dtype)
            for heads in (HEADS, HEADS, recipe.kv_heads, recipe.kv_heads)
        )
        self.bias = torch.randn(BATCH, 1, longest, longest, device=device)
        self.mask = self.bias > -0.5
        self.per_head = torch.rand(HEADS, device=device)
        self.pages = torch.randperm(BATCH * room // PAGE, device=device).view(BATCH, -1)
        if recipe.extra == "int8":
            (self.k, self.k_scale), (self.v, self.v_scale) = (
                quantize_kv(x, torch.int8) for x in (self.k, self.v)
            )

    def draw(self, rng, q_len=None, training=None):
        """Return attention()'s arguments, and the output's gradient or None."""
        q_len = q_len or rng.randint(1, rng.choice([MOST_DECODED, self.longest]))
        training = self.trains and (rng.random() < 0.15 if training is None else training)
        batch, kv_len = rng.randint(1, BATCH), rng.randint(2, self.longest)
        shape = self._packed if self.recipe.extra == "packed" else self._dense
        arguments, queries = shape(rng, batch, q_len, kv_len)
        arguments |= {"q": self.q[queries], "causal": rng.random() < 0.5}
        if rng.random() < 0.2:
            arguments["window"] = (rng.randint(0, kv_len), rng.choice([None, rng.randint(0, kv_len)]))
        if rng.random() < 0.1:
            arguments["sinks"] = self.per_head
        if not training:
            return arguments | {"return_lse": rng.random() < 0.2}, None
        return arguments | {n: arguments[n].detach().requires_grad_() for n in "qkv"}, self.d_out[queries]

    def _dense(self, rng, batch, q_len, kv_len):
        extra = self.recipe.extra
        queries, keys = ((slice(batch), self._somewhere(rng, length)) for length in (q_len, kv_len))
        arguments = {"k": self.k[keys], "v": self.v[keys], "layout": "bshd"}
        if extra in PAGED or rng.random() < 0.2:
            arguments["kv_lens"] = self._indices([rng.randint(0, kv_len) for _ in range(batch)])
        if extra in PAGED:
            arguments |= {name: getattr(self, name).view(-1, PAGE, *self.k.shape[2:]) for name in "kv"}
            arguments["block_table"] = self.pages[:batch, : math.ceil(kv_len / PAGE)]
        if extra == "latent":
            arguments["v"] = arguments["k"][..., :LATENT_VALUES]
        elif extra == "prefix":
            pages = rng.randint(0, kv_len // PAGE)
            arguments |= {"block_table": arguments["block_table"].clone(), "shared_prefix": pages * PAGE}
            arguments["block_table"][:, :pages] = self.pages[0, :pages]
            arguments["kv_lens"].clamp_(min=pages * PAGE)
        elif extra == "indices":
            listed = self.bias[:batch, :, :q_len, :kv_len].topk(rng.randint(1, kv_len))
            arguments["kv_indices"] = listed.indices
        elif extra == "blocks":
            blocks = self.mask[:batch, :, : math.ceil(q_len / BLOCK), : math.ceil(kv_len / BLOCK)]
            arguments |= {"block_mask": blocks, "block_size": BLOCK}
        elif extra == "functions":  # New ones for each call, as a model's forward() makes them.
            arguments["score_mod"] = lambda score, b, h, p, j: score - self.per_head[h] * (p - j).abs() / 64
            arguments["mask_mod"] = lambda b, h, p, j: p // 100 == j // 100
        elif extra == "8bit":
            arguments["precision"] = "8bit"
        elif extra == "int8":
            arguments |= {"k_scale": self.k_scale[keys], "v_scale": self.v_scale[keys]}
        elif extra in ("mask", "bias"):
            arguments[extra] = getattr(self, extra)[:batch, :, :q_len, :kv_len]
        elif extra == "softcap":
            arguments["softcap"] = rng.uniform(2, 50)
        elif extra == "alibi":
            arguments["alibi_slopes"] = self.per_head
        elif extra == "dropout":
            arguments["dropout_p"] = 0.1
        return arguments, queries

    def _packed(self, rng, batch, q_len, kv_len):
        q_bounds, k_bounds = (
            self._indices([0, *sorted(rng.randint(0, total) for _ in range(batch - 1)), total])
            for total in (q_len, kv_len)
        )
        queries, keys = ((0, self._somewhere(rng, length)) for length in (q_len, kv_len))
        arguments = {"k": self.k[keys], "v": self.v[keys], "cu_seqlens_q": q_bounds, "cu_seqlens_k": k_bounds}
        return arguments, queries

    def _somewhere(self, rng, length):
        start = rng.randint(0, self.longest)
        return slice(start, start + length)

    def _indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def warm_up(sources):
    """Compile the recipes' kernels side by side."""

    def make(source, q_lens, training):
        for q_len in q_lens:
            run(attention, *source.draw(random.Random(q_len), q_len, training), None)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(make, source, [source.longest], True) for source in sources]
        jobs += [pool.submit(make, source, range(1, MOST_DECODED + 1), False) for source in sources]
    for job in jobs:
        job.result()


def work(sources, stream, seed, calls, checks, repeats, deadline):
    """Make calls on one thread. Return how many, and some of them with their results."""
    rng, made, samples = random.Random(seed), 0, []
    with torch.cuda.stream(stream):
        while made < calls and time.monotonic() < deadline:
            arguments, d_out = rng.choice(sources).draw(rng)
            for _ in range(min(rng.randint(1, repeats), calls - made)):
                if d_out is None:
                    attention(**arguments)
                else:
                    torch.autograd.grad(attention(**arguments), [arguments[n] for n in "qkv"], d_out)
                made += 1
            if len(samples) < checks * made / calls:
                samples.append((arguments, d_out, run(attention, arguments, d_out, None)))
    return made, samples


def is_right(arguments, d_out, results):
    if "dropout_p" in arguments:  # The reference does not know the mask.
        wrong = {
            name: "not finite" for name, x in results.items() if name != "lse" and not x.isfinite().all()
        }
    else:
        verdicts = judge(results, arguments, d_out, None, explain(**arguments).precision == "8bit")
        wrong = {name: verdict for name, verdict in verdicts.items() if not verdict.ok}
    if wrong:
        call = {n: (x.dtype, tuple(x.shape)) if torch.is_tensor(x) else x for n, x in arguments.items()}
        print(f"WRONG: {wrong} for {call}", flush=True)
    return not wrong


def host_memory():
    return psutil.Process().memory_info().rss


def memory(streams, host_for_checks):
    """Return MiB in use, less what the checks took: they load libraries, and reserve on their own stream."""
    sizes = [host_memory() - host_for_checks]
    if torch.cuda.is_available():
        ours = {stream.cuda_stream for stream in streams}
        reserved = sum(part["total_size"] for part in torch.cuda.memory_snapshot() if part["stream"] in ours)
        sizes += [torch.cuda.memory_allocated(), reserved]
    return {name: size / 2**20 for name, size in zip(ALLOWED_GROWTH, sizes, strict=False)}


# Its calls are too short to be given these kernels.
@pin("attention/quantize")
@pin("wide/* division=prefix", when=can_share_prefix)
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--checks", type=int, default=240, help="about this many calls are checked")
    parser.add_argument("--longest", type=int, default=600, help="the greatest length")
    parser.add_argument("--repeats", type=int, default=7, help="the most times that one call is made")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-limit", type=float, default=math.inf, metavar="SECONDS")
    given = parser.parse_args()
    if min(given.calls, given.threads, given.checks, given.repeats) < 1 or given.longest < MOST_DECODED:
        parser.error(f"the counts must be positive, and --longest at least {MOST_DECODED}")
    start, on_gpu = time.monotonic(), torch.cuda.is_available()
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    torch.manual_seed(given.seed)
    sources = [Source(recipe, "cuda" if on_gpu else "cpu", given.longest) for recipe in RECIPES]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(given.threads)]
    warm_up(sources)
    synchronize()
    gc.freeze()  # Collections then skip torch's own objects.
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {given.threads} threads", flush=True)
    print(f"{time.monotonic() - start:5.1f} s  warmed up", flush=True)

    shares, seeds = ROUNDS * given.threads, itertools.count(given.seed << 32)
    amounts = (math.ceil(given.calls / shares), math.ceil(given.checks / shares), given.repeats)
    deadline = start + given.time_limit
    made, host_for_checks, verdicts, history = 0, 0, [], []
    with ThreadPoolExecutor(given.threads) as pool:
        for _ in range(ROUNDS):
            jobs = [pool.submit(work, sources, stream, next(seeds), *amounts, deadline) for stream in streams]
            made += sum(job.result()[0] for job in jobs)
            synchronize()
            before = host_memory()
            verdicts += [is_right(*sample) for job in jobs for sample in job.result()[1]]
            host_for_checks += host_memory() - before
            jobs.clear()
            gc.collect()
            history.append(memory(streams, host_for_checks))
            sizes = "  ".join(f"{name} {size:.1f} MiB" for name, size in history[-1].items())
            print(f"{time.monotonic() - start:5.1f} s  {made:7} calls  {sizes}", flush=True)

    faults = [f"{verdicts.count(False)} wrong results"] if not all(verdicts) else []
    faults += [f"only {made} calls in the time"] if made < given.calls else []
    faults += [f"{name} failed {n.failures} times" for name, n in stats().items() if n.failures]
    for name in history[0]:
        sizes = [sample[name] for sample in history]
        growth = max(sizes[SETTLING_ROUNDS:]) - max(sizes[:SETTLING_ROUNDS])
        print(f"{name}: {growth:+.1f} MiB after round {SETTLING_ROUNDS} (allowed: {ALLOWED_GROWTH[name]})")
        faults += [f"{name} memory grew"] if growth > ALLOWED_GROWTH[name] else []
    print("served by", ", ".join(f"{name} {n.calls}" for name, n in stats().items() if n.calls))
    print(f"FAILED: {'; '.join(faults)}" if faults else f"OK: {made} calls, {len(verdicts)} of them checked")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
