"""Time workloads, or one shape, beside every installed peer.

Each result is first checked against float64. The exit status is 1 if one of ours is wrong.
"""

import argparse
import fnmatch
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .._bench.contenders import KV_DTYPES, Contender, ours
from .._bench.peers import PEER_NAMES, installed_peers, peer
from .._bench.runner import PASSES, Result, Row, passes_of, run_workload, too_large
from .._bench.summary import Summary, speedup, summarize
from .._bench.timing import DEFAULT_BUDGET
from .._bench.workloads import Workload, load_workloads
from .._errors import InputError, unknown_word
from ._options import (
    add_device,
    add_shape,
    among,
    chosen_device,
    device_name,
    given_shape,
    page_sizes,
    sizes,
    words,
)
from ._output import print_json, print_table, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a workloads file (default: the built-in one)")
    add("--groups", type=words, metavar="LIST", help="only these groups of the file")
    add("--rows", type=words, metavar="LIST", help="only these rows; * matches anything")
    add("--passes", type=words, metavar="LIST", default=PASSES, help="fwd, fwd+bwd or (default) both")
    add("--backends", type=words, metavar="LIST", default=["auto"], help="such as auto,flash,flash@sm_80")
    add("--peers", type=words, metavar="LIST", help=f"none, or some of {', '.join(PEER_NAMES)}")
    add("--page-size", type=sizes, metavar="LIST", default=[], help="also run ours on a paged cache")
    add("--kv-dtype", type=words, metavar="LIST", default=[], help="also run ours on an int8 or float8 cache")
    add("--budget", type=float, metavar="SECONDS", default=DEFAULT_BUDGET, help="of timing for each result")
    add_device(parser)
    add_shape(parser)


def run(arguments: argparse.Namespace) -> int:
    device = chosen_device(arguments)
    passes = among("pass", arguments.passes, PASSES)
    workloads = _workloads(arguments, passes, device)
    contenders = _contenders(arguments, device)
    if not 0 < arguments.budget < math.inf:
        raise InputError(f"--budget: expected a positive number of seconds, got {arguments.budget}")

    def show(line: str) -> None:
        print(line, file=sys.stderr if arguments.json else sys.stdout, flush=True)

    method = "GPU time of CUDA-graph replays" if device.type == "cuda" else "wall time"
    show(f"{device_name(device)}, torch {torch.__version__}. Median {method}, in microseconds a call.")
    lines = _Lines(workloads, contenders)
    show(lines.header())
    rows: list[Row] = []
    with progress_bar() as progress:
        task = progress.add_task("", total=sum(len(passes_of(workload, passes)) for workload in workloads))
        for workload in workloads:
            progress.update(task, description=workload.name)
            for row in run_workload(workload, contenders, device, passes, arguments.budget):
                rows.append(row)
                show(lines.row(row))
                progress.advance(task)

    summaries = summarize(rows, contenders)
    if arguments.json:
        machine = {"device": device_name(device), "torch": torch.__version__, "method": f"median {method}"}
        print_json(machine | {"rows": rows, "summary": summaries})
    else:
        _print_notes(rows)
        _print_summaries(summaries)
    own = [contender.name for contender in contenders if not contender.is_peer]
    return int(any(row.results[name].correct is False for row in rows if row.results for name in own))


def _workloads(arguments: argparse.Namespace, passes: Sequence[str], device: torch.device) -> list[Workload]:
    if shape := given_shape(arguments):
        if arguments.file or arguments.groups or arguments.rows:
            raise InputError("--q describes one call, so it goes with no file, --groups or --rows")
        if reason := too_large(shape, device):
            raise InputError(f"this shape is {reason}")
        workloads = [shape]
    else:
        workloads = load_workloads(arguments.file)
    if arguments.groups:
        groups = among("group", arguments.groups, [workload.group for workload in workloads])
        workloads = [workload for workload in workloads if workload.group in groups]
    if arguments.rows:
        names, wanted = [workload.name for workload in workloads], set()
        for pattern in arguments.rows:
            found = [n for n in names if n == pattern or fnmatch.fnmatchcase(n.lower(), pattern.lower())]
            if not found:
                raise InputError(unknown_word("row", pattern, names))
            wanted.update(found)
        workloads = [workload for workload in workloads if workload.name in wanted]
    workloads = [workload for workload in workloads if passes_of(workload, passes)]
    if not workloads:
        raise InputError("--passes: no chosen row has such a pass (fwd+bwd needs `train`)")
    return workloads


def _contenders(arguments: argparse.Namespace, device: torch.device) -> list[Contender]:
    contenders = [
        ours(spec, page_size, kv_dtype)
        for spec in arguments.backends
        for page_size in (None, *page_sizes(arguments.page_size))
        for kv_dtype in (None, *among("cache dtype", arguments.kv_dtype, KV_DTYPES))
    ]
    given = arguments.peers
    names = installed_peers(device) if given is None else among("peer", given, (*PEER_NAMES, "none"))
    contenders += [peer(name) for name in names if name != "none"]
    return list({contender.name: contender for contender in contenders}.values())


class _Lines:
    """The table of times. Its columns are fixed beforehand, so that each row prints as it finishes."""

    def __init__(self, workloads: Sequence[Workload], contenders: Sequence[Contender]) -> None:
        self._names = [contender.name for contender in contenders]
        self._peers = [contender.name for contender in contenders if contender.is_peer]
        self._own = [name for name in self._names if name not in self._peers]
        self._first = max(len("workload"), *(len(workload.name) for workload in workloads))

    def _line(self, workload: str, pass_: str, cells: Sequence[str], rest: str) -> str:
        padded = (cell.rjust(max(len(name), 9)) for name, cell in zip(self._names, cells, strict=False))
        return "  ".join([workload.ljust(self._first), pass_.ljust(7), *padded, rest]).rstrip()

    def header(self) -> str:
        return self._line("workload", "pass", self._names, "best peer's time / ours" if self._peers else "")

    def row(self, row: Row) -> str:
        if row.skipped:
            return self._line(row.workload, row.pass_, [], f"skipped: {row.skipped}")
        remarks = []
        for name in self._own:
            ratio, backend = speedup(row, name, self._peers), row.results[name].backend
            remarks += [f"{ratio:.2f}x" if ratio else "-"] if self._peers else []
            remarks += [f"({backend})"] if backend and name.startswith("auto") else []
        cells = [_cell(row.results[name]) for name in self._names]
        return self._line(row.workload, row.pass_, cells, " ".join(remarks))


def _cell(result: Result) -> str:
    if result.microseconds is None:
        return "-"
    time = f"{result.microseconds:.{1 if result.microseconds < 1000 else 0}f}"
    return time if result.correct else f"WRONG {time}"


def _print_notes(rows: Sequence[Row]) -> None:
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for name, result in row.results.items():
            if result.note:
                places.setdefault((name, result.note), []).append(f"{row.workload} {row.pass_}")
    if places:
        print()
    for (name, note), where in sorted(places.items()):
        others = f" and {len(where) - 1} more" if len(where) > 1 else ""
        print(f"{name} on {where[0]}{others}: {note}")


def _print_summaries(summaries: Sequence[Summary]) -> None:
    if summaries:
        print("\nSpeed-ups (their time / ours), over the rows that both ran:")
        print_table(
            ("ours", "group", "pass", "against", "rows", "geomean", "worst", "worst row"),
            (
                (
                    s.contender,
                    s.group,
                    s.pass_,
                    s.against,
                    str(s.rows),
                    f"{s.geometric_mean:.3f}",
                    f"{s.worst:.2f}",
                    s.worst_row,
                )
                for s in summaries
            ),
        )
