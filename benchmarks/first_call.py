"""Time of a first call: with an empty kernel cache, and in a later process that finds the cache filled.

python benchmarks/first_call.py [--backend NAME] [--arch sm_80] [--function]

Each figure comes from a new process, in which torch is imported and CUDA and autograd have started.
So have torch's own fill and sum kernels, which it loads on first use, as in any model.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import attn_dispatch


def first_call(training, settings, function):
    q, k, v = (
        torch.randn(1, heads, 2048, 128, device="cuda", dtype=torch.float16, requires_grad=training)
        for heads in (32, 8, 8)
    )
    d_out = torch.randn_like(q)
    gate = torch.rand(32, 2048, device="cuda")
    options = {"score_mod": lambda s, b, h, p, j: s + gate[h, p] - gate[h, j]} if function else {}
    torch.zeros(1, dtype=torch.int32, device="cuda"), d_out.sum(1)
    if training:
        torch.autograd.grad(q * 2, q, d_out)
    torch.cuda.synchronize()
    start = time.perf_counter()
    attn_dispatch.configure(**settings, on_error="raise")
    out = attn_dispatch.attention(q, k, v, causal=True, **options)
    if training:
        torch.autograd.grad(out, (q, k, v), d_out)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds, attn_dispatch.explain(q, k, v, causal=True, **options).backend


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="flash")
    parser.add_argument("--arch")
    parser.add_argument("--function", action="store_true", help="with a score_mod")
    settings = vars(parser.parse_args())
    function = settings.pop("function")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    print("causal, float16, q (1, 32, 2048, 128) on 8 key heads")
    for name, training in (("forward", False), ("forward+backward", True)):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["CUDA_CACHE_PATH"] = folder  # The driver and NVRTC keep a cache of their own.
            for cache in ("empty", "filled"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    job = process.submit(first_call, training, settings | {"cache_dir": folder}, function)
                    try:
                        seconds, backend = job.result()
                    except attn_dispatch.AttnDispatchError as error:
                        parser.error(str(error))
                print(f"{backend} {name:17} cache {cache:7}{seconds * 1e3:8.1f} ms", flush=True)


if __name__ == "__main__":
    main()
