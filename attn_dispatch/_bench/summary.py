"""Speed-ups: another contender's time over ours, so that above 1 we are faster."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .contenders import Contender
from .runner import PASSES, Row

BEST_PEER = "best peer"
ALL = "all"


@dataclass(frozen=True)
class Summary:
    contender: str
    against: str
    group: str
    pass_: str
    rows: int
    geometric_mean: float
    worst: float
    worst_row: str


def speedup(row: Row, name: str, others: Sequence[str]) -> float | None:
    """Compare with the fastest of `others`. A wrong result of ours has no speed; a peer's still counts."""
    own = row.results.get(name)
    times = [time for other in others if other in row.results and (time := row.results[other].microseconds)]
    return min(times) / own.microseconds if own and own.microseconds and own.correct and times else None


def summarize(rows: Sequence[Row], contenders: Sequence[Contender]) -> list[Summary]:
    """Compare each contender of ours with the best peer, each peer, and the first of ours."""
    peers = [contender.name for contender in contenders if contender.is_peer]
    own = [contender.name for contender in contenders if not contender.is_peer]
    rivals = ({BEST_PEER: peers} if len(peers) > 1 else {}) | {name: [name] for name in peers + own[:1]}
    groups = dict.fromkeys(row.group for row in rows)
    parts = {(g, p): [r for r in rows if (r.group, r.pass_) == (g, p)] for g in groups for p in PASSES}
    if sum(map(bool, parts.values())) > 1:
        parts[ALL, ALL] = list(rows)
    summaries = []
    for name in own:
        for (group, pass_), members in parts.items():
            for against, others in rivals.items():
                ratios = [(ratio, row) for row in members if (ratio := speedup(row, name, others))]
                if ratios and against != name:
                    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
                    worst, row = min(ratios, key=lambda pair: pair[0])
                    label = f"{row.workload} {row.pass_}" if pass_ == ALL else row.workload
                    summaries.append(Summary(name, against, group, pass_, len(ratios), mean, worst, label))
    return summaries
