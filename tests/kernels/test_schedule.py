"""The schedule's sections."""

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.arguments import Options, Tensors
from attn_dispatch._execution import route
from attn_dispatch.backends.kernels import abi, schedule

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


@pytest.mark.parametrize(("group", "tile_heads", "streams"), [(7, 1, 7), (7, 2, 4), (8, 8, 1)])
@pytest.mark.parametrize("kv_len", [5000, 100_000])
def test_heads_that_share_keys_stay_in_one_section(group, tile_heads, streams, kv_len):
    q, k = (
        torch.empty(4, heads, kv_len, 128, dtype=torch.bfloat16, device="meta") for heads in (8 * group, 8)
    )
    config = attn_dispatch.get_config().model_copy(update={"arch": "sm_90"})
    call, tensors, _ = route.select(Tensors(q, k, k), Options(), config)
    packed = schedule.query_schedule(call, tensors, 128, tile_heads).packed
    _, total, section, _, _ = abi.LAYOUTS["Schedule"].format.unpack(packed)
    assert section < total
    assert section % streams == 0


@on_targets(t for t in TARGETS if t.name in ("emulated-flash-90", "flash-cuda"))
def test_sections_of_unequal_width_cover_every_tile(target):
    """Each section has a group's two heads, and the last has enough for a wave of blocks."""
    target.compare(
        qkv(1, 6 if target.emulates else 150, 200, dim=64, kv_heads=3 if target.emulates else 75)
        | {"causal": True}
    )
    target.compare(qkv(1, 7 if target.emulates else 151, 140, dim=64) | {"causal": True})
