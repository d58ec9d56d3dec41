"""The width of the schedule's sections."""

import pytest

from attn_dispatch.backends.kernels.schedule import section_width


@pytest.mark.parametrize(
    ("streams", "fitting", "step", "last", "expected"),
    [
        (32, 6, 1, 1, 6),  # Even work needs no more than a stream at the end.
        (32, 6, 1, 4, 7),
        (32, 6, 1, 7, 8),
        (16, 1, 1, 4, 4),
        (40, 12, 4, 7, 16),  # Heads that share keys stay together.
        (5, 2, 1, 9, 5),
        (5, 100, 1, 1, 5),
    ],
)
def test_the_last_section_is_wide_enough(streams, fitting, step, last, expected):
    assert section_width(streams, fitting, step, last) == expected
