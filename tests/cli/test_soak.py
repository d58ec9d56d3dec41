"""The soak script, at a toy size: it passes, and it notices what it is for."""

import gc
import runpy
import sys

import pytest
import torch

import attn_dispatch

from ..core.plugins import Spy
from .faulty import Faulty

pytest.importorskip("psutil")


class Leaky(Spy):
    def reach(self, stage):
        if stage == "forward":
            self.stages.append(b"x" * 2**20)


@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize(
    ("plugin", "verdict"),
    [(Spy, "OK: 100 calls"), (lambda: Faulty("v"), "wrong results"), (Leaky, "host memory grew")],
)
def test_soak(plugin, verdict, monkeypatch, capsys, pytestconfig):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["soak.py", "--calls=100", "--threads=2", "--longest=16"])
    attn_dispatch.register_backend(backend := plugin())
    attn_dispatch.configure(priority=backend.name)
    try:
        status = runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "soak.py"))["main"]()
    finally:
        gc.unfreeze()
    assert verdict in capsys.readouterr().out
    assert status == (plugin is not Spy)
