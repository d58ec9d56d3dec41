import logging

import pytest

from attn_dispatch import attention, configure, stats

from ..support.cases import qkv

pytestmark = pytest.mark.usefixtures("fresh")


def test_off_is_silent_even_if_the_application_logs_everything(caplog):
    caplog.set_level(logging.DEBUG)
    attention(**qkv())
    assert not [record for record in caplog.records if record.name.startswith("attn_dispatch")]


def test_info_gives_a_line_for_each_new_decision_not_each_length(caplog):
    configure(log="info")
    for length in range(1, 20):
        attention(**qkv(q_len=1, kv_len=length))
    attention(**qkv(), softcap=3.0)
    assert [record.name for record in caplog.records] == ["attn_dispatch.sdpa", "attn_dispatch.math"]
    assert "configs/cpu.toml" in caplog.records[0].message


def test_debug_gives_every_call_with_each_refusal(caplog):
    configure(log="debug")
    for _ in range(2):
        attention(**qkv(), softcap=3.0)
    lines = [f"{record.name} {record.message}" for record in caplog.records]
    assert lines.count("attn_dispatch.sdpa passed over: does not support softcap") == 2
    assert sum(line.startswith("attn_dispatch.math serves") for line in lines) == 2


def test_lines_reach_standard_error_if_the_application_has_no_logging(capsys, monkeypatch):
    configure(log="info")
    with monkeypatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", [])
        attention(**qkv())
    assert capsys.readouterr().err.startswith("attn_dispatch.sdpa: chosen by")
    attention(**qkv(dim=8))
    assert capsys.readouterr().err == ""


def test_stats_is_a_snapshot_of_forward_passes():
    before = stats()
    attention(**qkv()).sum().backward()
    attention(**qkv(), backend="math")
    assert {name: counters.calls for name, counters in stats().items() if counters.calls} == {
        "sdpa": 1,
        "math": 1,
    }
    assert before["sdpa"].calls == 0
