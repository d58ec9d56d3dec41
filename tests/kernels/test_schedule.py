"""The schedule's sections."""

import pytest

from attn_dispatch.backends.kernels import schedule

from ..support.cases import qkv
from ..support.targets import TARGETS, on_targets


@pytest.mark.parametrize(
    ("streams", "fitting", "least_last", "expected"),
    [
        (32, 6, 1, (6, 5)),  # Even work needs no more than a stream at the end.
        (32, 6, 4, (6, 4)),
        (32, 6, 8, (6, 4)),
        (32, 6, 9, (6, 3)),
        (16, 1, 4, (1, 12)),
        (5, 2, 9, (2, 0)),
        (5, 100, 1, (5, 0)),
    ],
)
def test_only_the_last_section_is_widened(streams, fitting, least_last, expected):
    assert schedule.cut_sections(streams, fitting, least_last) == expected


@on_targets(t for t in TARGETS if t.name in ("emulated-flash-90", "flash-cuda"))
@pytest.mark.parametrize("least_last", [1, 3])
def test_sections_of_unequal_width_cover_every_tile(target, least_last, monkeypatch):
    cut = schedule.cut_sections
    monkeypatch.setattr(schedule, "cut_sections", lambda streams, *_: cut(streams, 2, least_last))
    target.compare(qkv(1, 7, 140, dim=64) | {"causal": True})
