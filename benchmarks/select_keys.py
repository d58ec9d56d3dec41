"""GPU time of select_keys() on sparse models' indexers, beside torch in chunks and attn-gym, if installed.

python benchmarks/select_keys.py [--no-peers] [ROW ...]
"""

import argparse
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from attn_dispatch import select_keys
from attn_dispatch._tools.bench.timing import Timer, race, timing_stream

CHUNK_SCORES = 2**29


class Row(NamedTuple):
    """A causal call with one key head."""

    batch: int
    heads: int
    queries: int
    keys: int
    count: int
    head_dim: int = 128
    stride: int = 1
    index_block: int = 1
    weighted: bool = True


ROWS = {
    "indexer": Row(1, 64, 16384, 16384, 2048),
    "indexer-v4": Row(1, 64, 32768, 8192, 512, stride=4),
    "32-heads": Row(1, 32, 32768, 32768, 2048),
    "4-wide-heads": Row(1, 4, 32768, 8192, 512, head_dim=256, stride=4),
    "runs": Row(1, 4, 32768, 32768, 16, index_block=128, weighted=False),
    "decode": Row(32, 64, 1, 32768, 2048),
    "decode-long": Row(1, 64, 1, 2**19, 2048),
}


def inputs(row, device):
    """Return q, k and the weights, in the layout "bshd"."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    q, k = (
        normal(row.batch, row.queries, row.heads, row.head_dim),
        normal(row.batch, row.keys, 1, row.head_dim),
    )
    return q, k, normal(q.shape[:3]) if row.weighted else None


def ours(row, q, k, weights):
    options = {"stride": row.stride, "index_block": row.index_block, "causal": True, "layout": "bshd"}
    return select_keys(q, k, row.count, weights=weights, **options)


def in_chunks(row, q, k, weights):
    """What a model would write: products in bfloat16, each chunk against the keys that it sees, and topk."""
    step, offset, lists = (
        max(CHUNK_SCORES // (row.batch * row.heads * row.keys), 1),
        row.keys * row.stride - row.queries,
        [],
    )
    for first in reversed(
        range(0, row.queries, step)
    ):  # Smaller chunks then reuse the memory of larger ones.
        some = slice(first, min(first + step, row.queries))
        seen = (offset + some.stop) // row.stride
        scores = (q[:, some].flatten(1, 2) @ k[:, :seen, 0].mT).unflatten(1, (-1, row.heads))
        if weights is not None:
            scores = weights[:, some, None] @ scores.relu_()
        ends = torch.arange(offset + some.start + 1, offset + some.stop + 1, device=q.device) // row.stride
        scores.masked_fill_(torch.arange(seen, device=q.device) >= ends[:, None, None], -torch.inf)
        if row.index_block > 1:
            scores = scores.unflatten(3, (-1, row.index_block)).amax(4)
        lists.append(scores.topk(min(row.count, scores.shape[3]), sorted=False).indices)
    return lists


def attn_gym(row, q, k, weights):
    indexer = import_module("attn_gym.sparse").lightning_indexer
    return indexer(q, k[:, :, 0], weights, row.count, causal=True, compress_ratio=row.stride)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"no row is called {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    device = torch.device("cuda")
    for name in arguments.rows or ROWS:
        row, contenders, timers = ROWS[name], [ours], {}
        if not arguments.no_peers:
            has_gym = find_spec("attn_gym") and row.weighted and row.queries == row.keys * row.stride
            contenders += [in_chunks, attn_gym] if has_gym else [in_chunks]
        torch.cuda.empty_cache()
        with timing_stream(device):
            given = inputs(row, device)
            for contender in contenders:
                try:
                    timers[contender.__name__] = Timer([partial(contender, row, *given)], device)
                except Exception as error:
                    if contender is ours:
                        raise
                    print(f"{name}: {contender.__name__} failed: {error}")
            times = race(timers)
        print(f"{name}:", ", ".join(f"{label} {seconds * 1e6:,.0f} us" for label, seconds in times.items()))


if __name__ == "__main__":
    main()
