"""Hopper's forward tiles that only large calls get."""

import pytest

from attn_dispatch.backends.flash.sm90 import forward_tiles

from ..support.cases import qkv
from ..support.targets import TARGETS, on_targets

HOPPER = [t for t in TARGETS if t.name == "flash-cuda" or t.emulates == ("flash", 90)]
pytestmark = on_targets(HOPPER)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "dim", "precision", "groups", "keys"),
    [
        (70, 77, 64, "exact", 2, 80),
        (70, 197, 128, "exact", 2, 112),
        (70, 257, 40, "exact", 2, 96),
        (190, 500, 64, "exact", 3, 96),
        (190, 500, 64, "8bit", 3, 128),
        (190, 2300, 128, "8bit", 3, 96),
    ],
)
def test_each_fitted_tile(target, monkeypatch, q_len, kv_len, dim, precision, groups, keys):
    chosen, shared_bytes = [], forward_tiles.HopperTile.shared_bytes
    monkeypatch.setattr(
        forward_tiles.HopperTile,
        "shared_bytes",
        lambda *given: chosen.append(given[0]) or shared_bytes(*given),
    )
    monkeypatch.setattr(forward_tiles, "LEAST_FITTED_ITEMS", 0)
    gainful = {usual: (three, 2) for usual, (three, _) in forward_tiles.THREE_GROUPS.items()}
    monkeypatch.setattr(forward_tiles, "THREE_GROUPS", gainful)
    target.check(qkv(1, 1, q_len, kv_len, dim, grad=False) | {"precision": precision})
    # An 8-bit call also plans an exact kernel, for the heads that 8 bits cannot hold.
    assert [tile for tile in chosen if tile.int8_keys == (precision == "8bit")][-1][:2] == (groups, keys)
