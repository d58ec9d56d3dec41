"""Calls for flash's wide kernels, which the tests and compute-sanitizer share."""

import torch

from ..support.cases import BF16, F16, boundaries, key_lists, packed, paged, qkv, quantized, randn, sharing


def cache(lengths, heads, q_len=1, dim=576, value_dim=512, page_size=None, kv_heads=1, dtype=BF16):
    sizes = {"kv_heads": kv_heads, "value_dim": min(dim, value_dim), "dtype": dtype, "grad": False}
    arguments = qkv(len(lengths), heads, q_len, max(lengths), dim, **sizes)
    arguments |= {"kv_lens": torch.tensor(lengths), "causal": True, "return_lse": True}
    if page_size:
        arguments |= paged(arguments["k"], arguments["v"], arguments["kv_lens"], page_size)
    return arguments


def server_step(q_lens, kv_lens, heads, **sizes):
    """Packed queries on a paged cache. The last two tokens are no sequence's."""
    arguments = cache(kv_lens, heads, page_size=16, **sizes)
    q = randn(sum(q_lens) + 2, heads, arguments["k"].shape[3], grad=False)
    return arguments | {"q": q, "cu_seqlens_q": boundaries(q_lens)}


def listing(arguments, count):
    q, longest = arguments["q"], int(arguments["kv_lens"].max())
    shape = (1, len(q), count) if q.dim() == 3 else (len(q), 1, q.shape[2], count)
    return arguments | {"kv_indices": key_lists(shape, longest).int()}


def latent(arguments):
    return arguments | {"v": arguments["k"][..., : arguments["v"].shape[-1]]}


LATENT = {
    "16 heads in pages": lambda: cache([200, 0, 45, 130], 16, page_size=64),
    "one head": lambda: cache([150, 3], 1, page_size=7),
    "packed drafts": lambda: server_step([2, 0, 1], [200, 9, 70], 4) | {"max_seqlen_q": 2},
    "drafts": lambda: cache([150], 10, q_len=3),
    "two tiles of heads": lambda: cache([260], 72, page_size=16),
    "128 heads": lambda: cache([290, 20, 700], 128, page_size=64),
    "int8": lambda: quantized(cache([170, 40], 16, page_size=16, dtype=F16), torch.int8),
    "float8": lambda: quantized(cache([70], 40), torch.float8_e4m3fn),
    "320 and 256": lambda: cache([200, 77], 20, dim=320, value_dim=256),
    "odd widths": lambda: cache([100], 36, dim=328, value_dim=264) | {"sinks": randn(36, grad=False)},
    "keys that are the values": lambda: cache([140], 8, dim=512, kv_heads=2) | {"window": (90, 0)},
    "a prompt among decoding steps": lambda: server_step([1, 19, 0, 1], [70, 50, 9, 3], 4),
    "a chunk with split keys": lambda: cache([280], 2, q_len=20),
    "top-k": lambda: listing(cache([900], 72, page_size=16), 270),
    "top-k of 8-bit keys": lambda: listing(quantized(cache([500, 60], 16), torch.float8_e4m3fn), 140),
    "top-k prefill": lambda: listing(server_step([3, 0, 2], [90, 9, 40], 16), 40),
}


def with_prefix(lengths, keys, heads=8, **sizes):
    return sharing(cache(lengths, heads, **{"dim": 32, "page_size": 16, "kv_heads": 2} | sizes), keys, 16)


# The prefix is so short that it is shared only if wide/prefix.py's LEAST_SPARED_KEYS is lowered.
PREFIXED = {
    "equal rows": lambda: with_prefix([300] * 5, 288),
    "several tiles, and rows that end in the prefix": lambda: with_prefix([1500, 0, 30, 104, 105] * 4, 104),
    "drafts that see part of the prefix": lambda: with_prefix([97, 96, 300, 98], 96, q_len=4),
    "a prefix past every row's end": lambda: with_prefix([70, 9, 0, 50], 80),
    "packed queries": lambda: (
        sharing(server_step([2, 0, 1, 3, 1], [300, 9, 700, 261, 4], 8, dim=32, kv_heads=2), 256, 16)
        | {"max_seqlen_q": 3}
    ),
    "every option": lambda: (
        quantized(with_prefix([128, 70, 99, 100], 64, dtype=F16, q_len=2), torch.int8)
        | {"bias": randn(4, 8, 2, 128, dtype=F16, grad=False), "alibi_slopes": torch.rand(4, 8) / 8}
        | {"softcap": 3.0, "sinks": randn(8, grad=False), "q_offset": torch.tensor([126, 20, 97, 5])}
    ),
    "wide heads": lambda: with_prefix([150, 140, 130, 60, 129], 128, 16, dim=576, kv_heads=1),
}


def _with_every_option(dim, value_dim, q_len=37, trains_bias=True):
    kv_len = q_len + 33
    return qkv(1, 2, q_len, kv_len, dim, kv_heads=1, value_dim=value_dim, dtype=F16) | {
        "bias": randn(1, 2, q_len, kv_len, dtype=F16, grad=trains_bias),
        "mask": torch.rand(1, 1, q_len, kv_len) < 0.9,
        "alibi_slopes": torch.tensor([0.01, 0.1]),
        "sinks": randn(2),
        "kv_starts": torch.tensor([3]),
        "kv_lens": torch.tensor([kv_len - 4]),
        "window": (40, 5),
        "softcap": 3.0,
        "dropout_p": 0.25,
        "return_lse": True,
    }


TRAINING = {
    "causal": lambda: qkv(1, 2, 35, 40, 512, kv_heads=1) | {"causal": True},
    "several tiles": lambda: qkv(1, 2, 70, 75, 512, kv_heads=1) | {"causal": True},
    "every option": lambda: _with_every_option(264, 392),
    "packed": lambda: packed([33, 0, 20], [40, 5, 33], 1, 512, value_dim=64, tail=2) | {"causal": True},
    "few queries": lambda: qkv(1, 2, 3, 140, 512, kv_heads=1),
}


def _with_functions():
    table = torch.randn(2, 9)
    return qkv(1, 2, 130, 260, 264, kv_heads=1, value_dim=64) | {
        "score_mod": lambda s, b, h, p, j: s + table.to(s.device)[h, (p - j) % 9] + s.tanh() / 8,
        "mask_mod": lambda b, h, p, j: (j // 128 + h) % 2 == 0,
    }


def _with_nan_in_padding():
    arguments = qkv(2, 1, 70, 270, 512) | {
        "kv_starts": torch.tensor([131, 0]),
        "kv_lens": torch.tensor([200, 0]),
    }
    for name in "kv":
        arguments[name].detach()[:, :, :131] = arguments[name].detach()[:, :, 200:] = torch.nan
    return arguments


# Long enough for csrc/strips/.
IN_STRIPS = {
    "causal group": lambda: qkv(1, 2, 140, 140, 512, kv_heads=1) | {"causal": True},
    "window": lambda: qkv(1, 1, 400, 400, 512) | {"window": (20, 0), "q_offset": 7},
    "packed": lambda: packed([130, 0, 70], [140, 5, 133], 1, 512, value_dim=64, tail=2) | {"causal": True},
    "padding mask": lambda: (
        qkv(2, 1, 65, 300, 64, value_dim=320)
        | {"mask": torch.arange(300) < torch.tensor([100, 290]).view(2, 1, 1, 1)}
    ),
    "NaN in padding": _with_nan_in_padding,
    "every option": lambda: _with_every_option(264, 392, 137, trains_bias=False),
    "functions": _with_functions,
}


def wild_training_calls():
    arguments = IN_STRIPS["packed"]()
    for wild in (boundaries([10**9, -(10**9) - 7, 150]), boundaries([140, -135, 145])):
        yield arguments | {"cu_seqlens_q": wild}
        yield arguments | {"cu_seqlens_k": wild}
    yield arguments | {"max_seqlen_q": 65, "max_seqlen_k": 65}


def wild_calls():
    """Yield calls whose index tensors are wrong, so that their values are unspecified."""
    wild = torch.tensor([2**31 - 1, -(2**31)], dtype=torch.int32)
    wild_boundaries = boundaries([10**9, -(10**9) - 7])
    for heads in (16, 72):
        step = cache([40, 20], heads, page_size=8)
        yield step | {"block_table": wild.repeat(5).view(2, 5)}
        yield step | {"kv_lens": wild}
        yield step | {"kv_indices": wild.repeat(3).view(2, 1, 1, 3)}
        yield server_step([19, 1], [40, 20], heads // 8) | {"cu_seqlens_q": wild_boundaries}
    yield server_step([40], [600], 1) | {"max_seqlen_q": 17}
    yield listing(server_step([2], [600], 16), 200) | {"max_seqlen_q": 1}
    yield packed([2, 1], [1700, 9], 2, 32, grad=False) | {"max_seqlen_k": 600, "return_lse": True}
    shared = PREFIXED["packed queries"]()
    yield shared | {"max_seqlen_q": 1}
    yield shared | {"cu_seqlens_q": torch.tensor([4, 2, 10**9, -7, 5, 3])}
    yield shared | {"kv_lens": wild.repeat(3)[:5], "block_table": -shared["block_table"]}
