"""Say which backend one call would get, and why.

It runs nothing. The exit status is 1 if no allowed backend can serve the call.
"""

import argparse
from typing import Any

import torch

from .._api import explain
from .._bench.contenders import KV_DTYPES, Declined, call_arguments
from .._bench.problem import Problem
from .._bench.workloads import Workload
from .._errors import InputError
from .._settings import configure
from ._options import add_device, add_shape, among, chosen_device, given_shape, page_sizes
from ._output import print_json

_MOST_BYTES = 2**32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", metavar="sm_XY", help="answer for such a GPU, whether or not you have one")
    add("--backend", metavar="NAME", help="force this backend")
    add_device(parser)
    add = add_shape(parser).add_argument
    add("--alibi", action="store_true")
    add("--lse", action="store_true", help="return the LSE")
    add("--packed", action="store_true", help="pack the batch's rows as sequences")
    add("--page-size", type=int, metavar="N", help="with a paged cache")
    add("--kv-dtype", metavar="DTYPE", help="with an int8 or float8 cache")


def run(arguments: argparse.Namespace) -> int:
    workload = given_shape(arguments)
    if workload is None:
        raise InputError(
            "describe the call, as in: attn-dispatch explain --q 1,32,4096,128 --kv 8,4096 --causal"
        )
    imagined = arguments.arch is not None and arguments.device is None
    device = torch.device("meta") if imagined else chosen_device(arguments)
    if not imagined and workload.input_bytes > _MOST_BYTES:
        raise InputError(
            f"these inputs take over {_MOST_BYTES >> 30} GiB; use --arch alone, which allocates none"
        )
    with configure(**({} if arguments.arch is None else {"arch": arguments.arch})):
        explanation = explain(**_call(workload, device, arguments), backend=arguments.backend)
    if arguments.json:
        print_json(explanation)
    else:
        print(explanation)
    return int(explanation.backend is None)


def _call(workload: Workload, device: torch.device, arguments: argparse.Namespace) -> dict[str, Any]:
    problem = Problem(workload, device, values=False)
    inputs = problem.sets[0].leaves() if workload.train else problem.sets[0]
    page_size = None if arguments.page_size is None else page_sizes([arguments.page_size])[0]
    kv_dtype = arguments.kv_dtype and KV_DTYPES[among("cache dtype", [arguments.kv_dtype], KV_DTYPES)[0]]
    try:
        call = call_arguments(problem, inputs, page_size, kv_dtype)
    except Declined as reason:
        raise InputError(str(reason)) from None
    if arguments.alibi:
        call["alibi_slopes"] = torch.ones(workload.q[1], device=device)
    if arguments.packed:
        sides = {"q": ["q"]} | ({} if page_size else {"k": ["k", "v", "k_scale", "v_scale"]})
        for side, names in sides.items():
            length = call[f"max_seqlen_{side}"] = call[side].shape[2]
            call[f"cu_seqlens_{side}"] = (torch.arange(workload.q[0] + 1, device=device) * length).int()
            call |= {name: call[name].transpose(1, 2).flatten(0, 1) for name in names if name in call}
    return call | {"return_lse": arguments.lse}
