"""Calls that another library accepts and then gets wrong, by its version and the GPU's architecture.

A backend declines these. Faults that a backend works around are described where it does so.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

import torch

from ._core import Call
from ._optional import release
from ._spans import PER_ROW

Version = tuple[int, ...]
TORCH_VERSION = release(torch.__version__)

CUDNN = "cuDNN"
# torch's own kernels, whose version is torch's. xformers launches the last two as well.
CPU_KERNEL = "torch's CPU kernel"
FLASH_2 = "FlashAttention-2"
EFFICIENT = "the memory-efficient kernel"


class Fault(NamedTuple):
    library: str
    reason: str  # Completes a sentence that starts with the library's name.
    strikes: Callable[[Call], bool]
    since: Version = ()
    fixed: Version | None = None  # None while no version is known to be right.
    archs: Container[int] | None = None


def _has(call: Call, *features: str) -> bool:
    return not call.features.isdisjoint(features)


def _most_elements(call: Call) -> int:
    """Bound the size of any tensor of the backward pass, which pads lengths and may repeat grouped heads."""
    rows, _, q_rows, _ = call.out_shape
    longest = max(q_rows, call.kv_len * (call.batch if "packed" in call.features else 1))
    return rows * call.heads * (1 << (longest - 1).bit_length()) * max(call.head_dim, call.value_dim)


FAULTS = (
    Fault(CUDNN, "has faults in every attention kernel", lambda call: True, (9, 10, 0), (9, 10, 2)),
    Fault(
        CUDNN,
        "mishandles a window with an open right side over more than 1024 keys",
        lambda call: call.left is not None and call.right is None and call.kv_len > 1024,
        since=(9, 14, 0),
        fixed=(9, 14, 1),
    ),
    Fault(CUDNN, "computes a wrong LSE for large scores", lambda call: call.needs_lse, fixed=(9, 3)),
    Fault(CUDNN, "fails on some calls with dropout", lambda call: _has(call, "dropout"), (9, 11), (9, 14)),
    Fault(
        CUDNN,
        "may round a dropout rate to a multiple of 1/16",
        lambda call: call.dropout_p * 16 % 1 != 0,
        # The rates of Hopper's kernels were measured, and are right.
        archs=frozenset(range(80, 1000)) - {90},
    ),
    Fault(
        CUDNN,
        "may fail in backward unless the queries are a multiple of 128",
        lambda call: call.training and call.q_len % 128 != 0,
        fixed=(9, 15, 1),
    ),
    Fault(
        CUDNN,
        "miscomputes a single query on data-centre Blackwell",
        lambda call: call.q_len == 1,
        since=(9, 19),
        fixed=(9, 25, 1),
        archs=range(100, 120),
    ),
    Fault(
        CUDNN,
        "may misplace the causal bound of a single query with grouped heads",
        # Otherwise the query sees every key, and the backend passes no causal bound.
        lambda call: (
            call.q_len == 1
            and _has(call, "gqa")
            and call.right is not None
            and (call.left is not None or call.q_offset == 0)
        ),
    ),
    Fault(
        CUDNN,
        "is reported to miscompute masked calls of unequal lengths on Blackwell",
        lambda call: _has(call, "mask", "bias") and call.q_len != call.kv_len,
        archs=range(100, 130),
    ),
    Fault(
        CUDNN,
        "computes wrong gradients for tensors of 2**31 elements or more",
        lambda call: call.training and _most_elements(call) >= 2**31,
    ),
    Fault(CPU_KERNEL, "reads out of bounds with grouped heads", lambda call: _has(call, "gqa"), fixed=(2, 9)),
    Fault(
        FLASH_2,
        "misplaces a window's right edge when queries outnumber keys",
        lambda call: _has(call, "window") and call.right != 0 and call.q_len > call.kv_len,
    ),
    Fault(
        EFFICIENT,
        "gives a query that sees no key a finite LSE",
        lambda call: _has(call, "lse") and _has(call, "mask", "bias", "empty_rows", *PER_ROW),
    ),
)


def known_faults(library: str, version: Version, call: Call) -> list[str]:
    """Give a reason for each known fault that this call would meet."""
    arch = call.device.real_arch
    return [
        f"{library} {fault.reason}" + (f" (fixed in {dotted(fault.fixed)})" if fault.fixed else "")
        for fault in FAULTS
        if fault.library == library
        and fault.since <= version
        and (fault.fixed is None or version < fault.fixed)
        and (fault.archs is None or arch in fault.archs)
        and fault.strikes(call)
    ]


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
