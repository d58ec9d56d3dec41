"""Options that several commands take."""

import argparse
import math
from collections.abc import Iterable

import torch

from ..._contract.errors import InputError, unknown_word
from ..bench.workloads import Workload, make_workload

_LARGEST_PAGE = 2**20


def words(text: str) -> list[str]:
    """Split a comma-separated list, and drop repeats."""
    return list(dict.fromkeys(word.strip() for word in text.split(",") if word.strip()))


def among(what: str, given: Iterable[str], valid: Iterable[str]) -> list[str]:
    """Return the valid words that were given, in any case."""
    spellings = {word.lower(): word for word in valid}
    for word in given:
        if word.lower() not in spellings:
            raise InputError(unknown_word(what, word, spellings.values()))
    return list(dict.fromkeys(spellings[word.lower()] for word in given))


def sizes(text: str) -> list[int]:
    """Read sizes such as "1,32,4096,128", "1x32x4096x128" or "[1, 32, 4096, 128]"."""
    return [int(size) for size in text.lower().strip("[]() ").replace("x", " ").replace(",", " ").split()]


def page_sizes(given: list[int]) -> list[int]:
    if not all(0 < size <= _LARGEST_PAGE for size in given):
        raise InputError(f"--page-size: expected sizes from 1 to {_LARGEST_PAGE}, got {given}")
    return given


def chosen_budget(arguments: argparse.Namespace, default: float) -> float:
    budget: float = default if arguments.budget is None else arguments.budget
    if not 0 < budget < math.inf:
        raise InputError(f"--budget: expected a positive number of seconds, got {budget}")
    return budget


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def chosen_device(arguments: argparse.Namespace) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    name = (arguments.device or ("cuda" if gpus else "cpu")).strip().lower()
    if name not in ["cpu", *gpus, *(["cuda"] if gpus else [])]:
        raise InputError(f"--device: this machine has {', '.join(['cpu', *gpus])}, not {name!r}")
    return torch.device("cuda:0" if name == "cuda" else name)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def add_shape(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add an option for each field of a workload."""
    group = parser.add_argument_group("one call")
    add = group.add_argument
    add("--q", type=sizes, metavar="B,H,S,D", help="the queries' batch, heads, length and head dim")
    add("--kv", type=sizes, metavar="H,S", help="the keys' heads and length (default: the queries')")
    add("--dv", type=int, help="the values' head dim (default: the queries')")
    add("--dtype", help="float16, bfloat16 (default), float32 or float64")
    add("--causal", nargs="?", const=True, choices=["top_left"], help="aligned to the last key, or the first")
    add("--window", type=int, metavar="N", help="keys seen before the query's own position")
    add("--softcap", type=float, metavar="X")
    add("--dropout", type=float, metavar="P")
    add("--sinks", action="store_true", default=None)
    add("--bias", nargs="?", const=True, choices=["rows"], help="a trained bias, or a fixed one for each row")
    add("--lens", choices=["ragged"], help="give each row another number of valid keys")
    add(
        "--mask",
        choices=["padding", "documents", "random", "tree", "blocks", "neighbourhood"],
        help="padding needs --lens",
    )
    add("--latent", action="store_true", default=None, help="the values are the keys' first --dv dims")
    add("--paged", type=int, metavar="N", help="the keys lie in pages of this size")
    add("--shared-prefix", type=int, metavar="N", help="first keys that all rows share; needs --paged")
    add("--top-k", type=int, metavar="N", help="list this many keys for each query")
    add("--index-block", type=int, metavar="N", help="--top-k lists runs of this many keys")
    add("--noise", metavar="X", help="how far the queries' lists differ: a number, or `only`")
    add("--functions", action="store_true", default=None, help="give causal, window and softcap as functions")
    add("--gate", action="store_true", default=None, help="a forgetting gate, as a score_mod")
    add("--deterministic", action="store_true", default=None, help="under that setting")
    add("--batch-invariant", action="store_true", default=None, help="under that setting")
    add("--train", action="store_true", default=None, help="with a backward pass")
    return group


def given_shape(arguments: argparse.Namespace) -> Workload | None:
    fields = {n: value for n in Workload.model_fields if (value := getattr(arguments, n, None)) is not None}
    if "q" not in fields:
        if fields:
            raise InputError(
                f"--{next(iter(fields)).replace('_', '-')} describes one call, and needs --q B,H,S,D"
            )
        return None
    for name, form in (("q", "B,H,S,D"), ("kv", "H,S")):
        if name in fields and len(fields[name]) != len(form.split(",")):
            raise InputError(f"--{name}: expected the sizes {form}, got {fields[name]}")
    return make_workload("shape", "given", {"kv": fields["q"][1:3]} | fields)
