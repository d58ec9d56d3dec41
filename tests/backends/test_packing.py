import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_dispatch.backends._packing import safe_boundaries

from ..support.cases import boundaries


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_valid_boundaries_are_kept_and_their_tensor_is_untouched(dtype):
    given_bounds = boundaries([5, 0, 70, 9], dtype) + 3
    assert safe_boundaries(given_bounds, 100, 70).tolist() == given_bounds.tolist() == [3, 8, 8, 78, 87]


@settings(max_examples=100)
@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-5, 60), min_size=2, max_size=8))
def test_any_boundaries_become_safe(values):
    bounds = safe_boundaries(torch.tensor(values), 50, 20)
    assert 0 <= bounds.min() <= bounds.max() <= 50
    assert 0 <= bounds.diff().min() <= bounds.diff().max() <= 20
