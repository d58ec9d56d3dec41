"""Every backend against float64, on drawn shapes and values for each fixed set of options."""

import pytest
from hypothesis import given, settings

import attn_dispatch

from ..support.cases import OPTION_SETS, cases
from ..support.targets import Declined


@pytest.mark.parametrize("option_set", OPTION_SETS, ids=str)
def test_matches_float64(target, option_set):
    refusals = []

    @settings(max_examples=4 if target.emulates else 8)
    @given(cases(option_set))
    def check(arguments):
        try:
            target.compare(arguments)
            refusals.append(None)
        except Declined as reasons:
            refusals.append(reasons)

    with attn_dispatch.configure(deterministic="deterministic" in option_set.options):
        check()
    if all(refusals):
        pytest.skip(f"{target.backend} declines: {refusals[0]}")
