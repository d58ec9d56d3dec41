"""Random calls of select_keys(), and its meaning written out one query at a time."""

import math
import random

import torch

from attn_dispatch._contract.select import Indexer, Selection


def brute_force(q, k, count, weights=None, index_block=1, stride=1, local=0, causal=False, **options):
    """Return the lists in rising order, from float64 scores."""
    q, k, weights = (x if x is None else x.cpu().double() for x in (q, k, weights))
    options = {name: x.tolist() if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    if options.get("layout") != "bshd":
        q, k = (x.transpose(1, 2) if x.dim() == 4 else x for x in (q, k))
        weights = weights.transpose(1, 2) if weights is not None and weights.dim() == 3 else weights
    bounds = options.get("cu_seqlens_q")
    lists = torch.full((*q.shape[:-2], q.shape[-2] if weights is None else 1, count), -1, dtype=torch.int32)
    for row in range(len(bounds) - 1 if bounds else len(q)):
        queries = slice(*bounds[row : row + 2]) if bounds else row
        if "block_table" in options:
            keys = k[torch.tensor(options["block_table"][row]).clamp(0, len(k) - 1)].flatten(0, 1)
        else:
            keys = k[slice(*options["cu_seqlens_k"][row : row + 2]) if bounds else row % len(k)]
        start = options["kv_starts"][row] if "kv_starts" in options else 0
        end = options["kv_lens"][row] if "kv_lens" in options else len(keys)
        offset = 0 if causal == "top_left" else max(end * stride - len(q[queries]), 0)
        offset = options.get("q_offset", offset)
        offset = offset[row] if isinstance(offset, list) else offset
        keys = keys.repeat_interleave(q.shape[-2] // k.shape[-2], 1)
        scores = torch.einsum("ihd,jhd->ihj", q[queries], keys)
        if weights is not None:
            scores = (weights[queries][..., None] * scores.relu()).sum(1, keepdim=True)
        for i, heads in enumerate(scores.tolist()):
            seen = [j for j in range(start, end) if not causal or (j + 1) * stride - 1 <= i + offset]
            for head, of_keys in enumerate(heads):
                runs = {}
                for j in seen:
                    score = math.inf if math.isnan(of_keys[j]) else of_keys[j]
                    runs[j // index_block] = max(runs.get(j // index_block, score), score)
                latest = list(runs)[::-1]
                ranked = latest[:local] + sorted(latest[local:], key=lambda run: (-runs[run], run))
                chosen = sorted(ranked[:count])
                lists[queries][i, head, : len(chosen)] = torch.tensor(chosen, dtype=torch.int32)
    return lists.transpose(-2, -3)


def in_order(lists):
    """Sort each list, with its padding last."""
    last = torch.iinfo(torch.int32).max
    ordered = lists.cpu().masked_fill(lists.cpu() < 0, last).sort().values
    return ordered.masked_fill(ordered == last, -1)


def whole_numbers(*shape, dtype=torch.float32, most=3):
    """Their scores are exact in any order of summing, and often tie."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def draw(seed, heads=None, dim=8, dtype=torch.float32, most_queries=12, most_keys=40, **fixed):
    """Return a call's arguments. Keys and pages that no query may see hold NaN or nonsense."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads, kv_heads = heads or rng.choice([(1, 1), (4, 1), (4, 2), (3, 3)])
    weighted = fixed.pop("weighted", rng.random() < 0.5)
    paged, packed = fixed.pop("paged", rng.random() < 0.3), rng.random() < 0.35
    batch, q_len, kv_len = rng.randint(1, 3), rng.randint(1, most_queries), rng.randint(1, most_keys)
    call = {"index_block": rng.choice([1, 1, 3, 4, 16]), "stride": rng.choice([1, 1, 4])} | fixed
    call.setdefault("count", rng.randint(1, max(kv_len // call["index_block"] * 2 // 3, 2)))
    call["local"] = rng.choice([0, 0, 1, rng.randint(0, call["count"])])
    call["causal"] = rng.choice([False, True, True, True, "top_left"])
    q, k = whole_numbers(batch, q_len, heads, dim), whole_numbers(batch, kv_len, kv_heads, dim)
    lengths = [rng.randint(0, kv_len) if packed else kv_len for _ in range(batch)]
    if paged or rng.random() < 0.4:
        call["kv_lens"] = torch.tensor([rng.choice([n, rng.randint(0, n)]) for n in lengths])
    if rng.random() < 0.3:
        call["kv_starts"] = torch.tensor([rng.randint(0, n // 2) for n in lengths], dtype=torch.int32)
    for row in range(batch):
        k[row, : call["kv_starts"][row] if "kv_starts" in call else 0] = torch.nan
        k[row, call["kv_lens"][row] if "kv_lens" in call else kv_len :] = torch.nan
    if call["causal"] is True and rng.random() < 0.4:
        offsets = [rng.randint(-3, kv_len * call["stride"]) for _ in range(batch)]
        call["q_offset"] = rng.choice([offsets[0], torch.tensor(offsets)])
    if packed:
        q = q.flatten(0, 1)
        call["cu_seqlens_q"] = torch.tensor([0, *sorted(rng.randint(0, len(q)) for _ in range(batch))])
    if paged:
        page_size = rng.choice([1, 5, 16, 64])
        k = torch.nn.functional.pad(k, (0, 0, 0, 0, 0, -kv_len % page_size), value=torch.nan)
        k = k.view(-1, page_size, kv_heads, dim)
        order = torch.randperm(len(k))
        k, table = k[order.argsort()], order.view(batch, -1).int()
        unused = torch.arange(table.shape[1]) * page_size >= call["kv_lens"][:, None]
        call["block_table"] = table.masked_fill(unused, -7)
    elif packed:
        k = torch.cat([k[row, :n] for row, n in enumerate(lengths)])
        call["cu_seqlens_k"] = torch.tensor([0, *lengths]).cumsum(0).int()
    call |= {"q": q.to(dtype), "k": k.to(dtype), "layout": rng.choice(["bhsd", "bshd"])}
    if weighted:
        call["weights"] = whole_numbers(*q.shape[:-1], dtype=rng.choice([dtype, torch.float32]))
    if call["layout"] == "bhsd":
        for name, rank in (("q", 4), ("k", 4), ("weights", 3)):
            if name in call and call[name].dim() == rank:
                call[name] = call[name].transpose(1, 2).contiguous()
    return call


def sorted_arguments(call):
    """Return a call as backends get it."""
    tensors = Indexer(**{name: x for name, x in call.items() if isinstance(x, torch.Tensor)})
    offset = 0 if call.get("causal") == "top_left" else call.get("q_offset")
    options = {name: x for name, x in call.items() if name in Selection._fields}
    options |= {
        "causal": bool(call.get("causal")),
        "fixed_offset": offset if isinstance(offset, int) else None,
    }
    return tensors, Selection(call["count"], **options)


def moved(call, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in call.items()}
