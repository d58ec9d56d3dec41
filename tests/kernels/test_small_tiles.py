"""GPUs with 99 KB of shared memory get tile shapes of their own for wide heads. The emulator runs those."""

import pytest

from ..support.cases import qkv
from ..support.targets import emulated

SM_86 = emulated("flash", 86)


@pytest.mark.parametrize("target", [pytest.param(SM_86, marks=SM_86.marks, id=SM_86.name)], indirect=True)
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (256, 256), (256, 48)])
@pytest.mark.parametrize("q_len", [3, 150])
def test_matches_float64(target, dim, value_dim, q_len):
    target.compare(qkv(1, 4, q_len, 170, dim, kv_heads=2, value_dim=value_dim) | {"causal": True})
