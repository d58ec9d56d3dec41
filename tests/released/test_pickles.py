"""A checkpoint may hold a model's attention function, its settings or an explanation."""

import dataclasses
import pickle
from pathlib import Path

import pytest
import torch

import attn_dispatch
from attn_dispatch import compat

DATA = Path(__file__).parent / "data"


@pytest.fixture(params=sorted(DATA.glob("*/public.pickle")), ids=lambda path: path.parent.name)
def stored(request):
    return pickle.loads(request.param.read_bytes())


def test_public_names_and_their_values_load(stored):
    names, config, explanation, counters = stored
    assert names == {name: getattr(attn_dispatch, name) for name in names}
    assert config.rules[0].when.q_len.max == 4
    assert dataclasses.asdict(explanation)["backend"] == "math"
    assert "chosen by" in repr(explanation)
    assert dataclasses.asdict(counters["math"])["calls"] == 0


def test_a_config_gains_the_settings_added_since(stored):
    rules = [{"when": {"q_len": {"max": 4}}, "prefer": ["math"]}]
    assert stored[1].model_dump() == attn_dispatch.Config(rules=rules, cache_dir="/kernels").model_dump()
    assert stored[1].precision == "exact"


def test_the_drop_ins_with_their_masks_and_layers_load():
    names, mask, rotary, qkv, out = torch.load(DATA / "fdd83ff" / "drop_ins.pt", weights_only=False)
    assert names == {name: getattr(compat, name) for name in names}
    torch.testing.assert_close(compat.memory_efficient_attention(*rotary(qkv).unbind(2), mask), out)
