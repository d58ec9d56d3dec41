"""Many queries on a paged or 8-bit cache, whose rows our kernels gather and widen into tiles."""

import pytest
import torch

from attn_dispatch._selection.pins import pin

from ..support.cases import BF16, F16, F32, F64, paged, qkv, quantized
from ..support.targets import TARGETS, on_targets

pytestmark = on_targets(t for t in TARGETS if "flash" in t.name)

FLOAT8 = torch.float8_e4m3fn
# Head dim, value dim, page size, and the cache's dtype if it is not the queries'.
LAYOUTS = [
    (40, 72, 5, None),
    (128, 256, 1, None),
    (96, 48, None, torch.int8),
    (192, 128, 16, torch.int8),
    (256, 256, 3, FLOAT8),
    (16, 160, None, FLOAT8),
]


def prefill(dim, value_dim, page_size, stored):
    arguments = qkv(2, 2, 150, 420, dim, kv_heads=1, value_dim=value_dim, grad=False)
    arguments |= {"kv_lens": torch.tensor([419, 163]), "kv_starts": torch.tensor([131, 0]), "causal": True}
    if page_size:
        arguments |= paged(arguments["k"], arguments["v"], arguments["kv_lens"], page_size)
    return quantized(arguments, stored) if stored else arguments


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_way_to_share_rows_among_threads(target, layout):
    target.check(prefill(*layout))


@pytest.mark.parametrize("layout", [x for x in LAYOUTS if x[3]], ids=str)
def test_a_cache_that_is_dequantized_first(target, layout):
    with pin("sm90/forward dequantizes_first=true"):
        target.check(prefill(*layout) | {"window": (100, 0)})


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("stored", [torch.int8, FLOAT8], ids=str)
@pytest.mark.parametrize("scale_dtype", [F16, F32, F64], ids=str)
def test_every_byte_is_widened_to_its_value(target, dtype, stored, scale_dtype):
    """Each query sees one key, so its output is that key's values. These scales leave nothing to round."""
    values = torch.arange(256, dtype=torch.uint8).view(stored).float().nan_to_num(0)
    values = torch.stack([values.roll(row)[:128] for row in range(256)])[None, None]
    scale = (2.0 ** torch.randint(-4, 4, (1, 1, 256, 1))).to(scale_dtype)
    arguments = qkv(1, 1, 256, dim=128, dtype=dtype, grad=False) | {"window": (0, 0)}
    arguments["q"].zero_()
    arguments |= {"k": values.to(stored), "v": values.to(stored), "k_scale": scale, "v_scale": scale}
    out = target.attention(**target.require(arguments))
    assert torch.equal(out.cpu(), (values * scale).to(dtype))
