"""A checkpoint may hold a model's attention function, its settings or an explanation."""

import pickle
from pathlib import Path

import attn_dispatch

DATA = Path(__file__).parent / "data"


def test_public_names_and_their_values_load():
    names, config, explanation, counters = pickle.loads((DATA / "public.pickle").read_bytes())
    assert names == {name: getattr(attn_dispatch, name) for name in names}
    assert config.rules[0].when.q_len.max == 4
    assert explanation.backend == "math"
    assert "chosen by" in repr(explanation)
    assert counters["math"].calls == 0


def test_a_config_gains_the_settings_added_since():
    config = pickle.loads((DATA / "public.pickle").read_bytes())[1]
    assert config == attn_dispatch.Config(rules=config.rules, cache_dir="/kernels")
    assert config.precision == "exact"
