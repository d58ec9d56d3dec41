"""Draws a report: for each row, a bar for our speed over the best peer's, and a mark for each peer's."""

import io
import itertools
import statistics
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from ..._contract.errors import InputError, UnsupportedError
from .report import Report
from .runner import TRAINING, Row
from .summary import speedup

_FORMATS = ("png", "svg", "pdf")
_OURS, _RULE = "#a6cdf0", "#222222"
# Shapes differ as well as colours, and the largest is drawn first, so that peers that tie all show.
_MARKS = (
    ("o", "#555555", 54),
    ("s", "#e69f00", 40),
    ("D", "#009e73", 18),
    ("^", "#cc79a7", 24),
    ("v", "#d52e00", 28),
    ("X", "#4b2991", 30),
    ("P", "#0072b2", 26),
    ("*", "#000000", 34),
    ("<", "#8c564b", 22),
    (">", "#7a9a01", 22),
    ("p", "#17becf", 20),
)
_LEGEND = {"ncols": 6, "frameon": False, "columnspacing": 1.0, "handletextpad": 0.3}
# Longer bars are cut, so that one outlier does not flatten the rest. Their labels still tell.
_LONGEST_BAR = 2.5
_WIDTH, _ROW_HEIGHT = 9.0, 0.19  # Inches.


def check_plottable(path: Path) -> None:
    if _format(path) not in _FORMATS:
        raise InputError(f"--plot: expected a file that ends in .png, .svg or .pdf, got {path.name!r}")
    try:
        import_module("matplotlib.figure")
    except ImportError as error:
        raise UnsupportedError(
            f"--plot needs matplotlib ({error}): pip install matplotlib, or install with the extra [plot]"
        ) from None


def _format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def draw(report: Report, path: Path) -> bytes:
    """Return the picture in the format that `path` names."""
    # Names are users' text, in which a dollar sign is not mathematics.
    with import_module("matplotlib").rc_context({"text.parse_math": False, "font.size": 9}):
        picture = io.BytesIO()
        make_figure(report).savefig(picture, format=_format(path), dpi=150)
    return picture.getvalue()


def make_figure(report: Report) -> Any:
    groups: dict[str, list[Row]] = {}
    for row in report.rows:
        if report.ours and speedup(row, report.ours[0], report.peers):
            groups.setdefault(row.group, []).append(row)
    if not groups:
        raise InputError("--plot: no row has both a correct result of ours and a peer's time")
    heights = [len(rows) + 0.2 for rows in groups.values()]
    size = (_WIDTH, _ROW_HEIGHT * sum(heights) + 0.35 * len(groups) + 1.1)
    figure = import_module("matplotlib.figure").Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    legend: dict[str, Any] = {}
    for axes, (group, rows) in zip(panels, groups.items(), strict=True):
        _draw_group(axes, report, group, rows)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    labels = sorted(legend, key=lambda label: label in report.peers)
    figure.legend([legend[n] for n in labels], labels, loc="outside lower center", **_LEGEND)
    figure.suptitle(f"Speed relative to the fastest peer of each row (higher is better)\n{report.caption}.")
    return figure


def _draw_group(axes: Any, report: Report, group: str, rows: Sequence[Row]) -> None:
    ours = report.ours[0]
    ratios = [speedup(row, ours, report.peers) or 0.0 for row in rows]
    lengths = [min(ratio, _LONGEST_BAR) for ratio in ratios]
    axes.barh(range(len(rows)), lengths, 0.76, color=_OURS, label=f"attn_dispatch ({ours})")
    for place, (ratio, length) in enumerate(zip(ratios, lengths, strict=True)):
        cut = "» " if ratio > length else ""
        axes.text(max(length, 1) + 0.035, place, f"{cut}{ratio:.2f}x", va="center")
    for peer, (marker, colour, area) in zip(report.peers, itertools.cycle(_MARKS)):
        marks = [(x, y) for y, row in enumerate(rows) if (x := speedup(row, peer, report.peers))]
        if marks:
            style = {"marker": marker, "s": area, "color": colour, "linewidth": 0, "zorder": 3}
            axes.scatter(*zip(*marks, strict=True), label=peer, **style)
    axes.axvline(1, color=_RULE, linewidth=0.8)
    axes.set_yticks(
        range(len(rows)), [r.workload + (", fwd+bwd" if r.pass_ == TRAINING else "") for r in rows]
    )
    axes.set(xlim=(0, _LONGEST_BAR + 0.25), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks([0, 0.5, 1, 1.5, 2, 2.5], ["0", "0.5x", "1x", "1.5x", "2x", "2.5x"])
    title = f"{group}: geometric mean {statistics.geometric_mean(ratios):.2f}x"
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
