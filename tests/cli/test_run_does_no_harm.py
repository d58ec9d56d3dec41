"""Small programs, written as public ones are, give the same results with and without `run`."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from attn_dispatch._integrations.imports import finder
from attn_dispatch._tools.cli import main

pytestmark = pytest.mark.skipif(
    not hasattr(os, "fork") or any(map(finder.is_installed, finder.PACKAGES)),
    reason="needs fork(), and none of the packages that we stand in for",
)

# Each program gets q, k and v as (batch, length, heads, dim), and sets `path` and `out`.
PROGRAMS = {
    "prefers_flash_attention_3": """
try:
    import flash_attn_interface
    path = "3"
except ModuleNotFoundError:
    try:
        import flash_attn
        path = "2"
    except ModuleNotFoundError:
        path = "torch"
if path == "3":
    out = flash_attn_interface.flash_attn_func(q, k, v)[0]  # Its betas returned a tuple.
else:
    out = flash_attn.flash_attn_func(q, k, v) if path == "2" else sdpa(q, k, v)
""",
    "prefers_sageattention": """
try:
    from sageattention import sageattn
except:
    sageattn = None
path, out = ("sage", sageattn(q, k, v, tensor_layout="NHD")) if sageattn else ("torch", sdpa(q, k, v))
""",
    "prefers_xformers": """
import importlib.util
try:
    import xformers.ops
    path = "xformers"
except ImportError:
    path = "xformers" if importlib.util.find_spec("xformers") else "torch"
out = xformers.ops.memory_efficient_attention(q, k, v) if path == "xformers" else sdpa(q, k, v)
""",
    "prefers_fused_norms": """
try:
    from flash_attn.ops.rms_norm import RMSNorm
    path = "fused"
except ImportError:
    from torch.nn import RMSNorm
    path = "torch"
out = RMSNorm(8, eps=1e-5)(sdpa(q, k, v))
""",
    "probes_then_imports_activations": """
import importlib.util
if importlib.util.find_spec("flash_attn"):
    from flash_attn import flash_attn_func
    from flash_attn.ops.activations import swiglu
    path, out = "2", swiglu(flash_attn_func(q, k, v), q)
else:
    path, out = "torch", torch.nn.functional.silu(sdpa(q, k, v)) * q
""",
    "reads_metadata_then_imports_the_extension": """
from importlib import metadata
try:
    metadata.version("flash-attn")
except metadata.PackageNotFoundError:
    path, out = "torch", sdpa(q, k, v)
else:
    import flash_attn_2_cuda
    out = flash_attn_2_cuda.fwd(q, k, v, None, None, 0.0, 8**-0.5, False, -1, -1, 0.0, False, None)[0]
    path = "2"
""",
    "loads_from_the_hub": """
try:
    from kernels import get_kernel, has_kernel
    assert has_kernel("kernels-community/flash-attn3", version=1)
    attend = get_kernel("kernels-community/flash-attn3", version=1).flash_attn_interface.flash_attn_func
    path = "hub"
except Exception:
    path, attend = "torch", sdpa
out = attend(q, k, v)
""",
}
PATHS_UNDER_RUN = {
    "prefers_flash_attention_3": "2",
    "probes_then_imports_activations": "2",
    "reads_metadata_then_imports_the_extension": "2",
    "loads_from_the_hub": "hub" if importlib.util.find_spec("kernels") else "torch",
}
# Importing torch takes seconds, so the programs are forked from one process.
LAUNCHER = """
import os, runpy, sys, torch

def sdpa(*tensors):
    tensors = [x.transpose(1, 2) for x in tensors]
    return torch.nn.functional.scaled_dot_product_attention(*tensors).transpose(1, 2)

torch.set_num_threads(1)
torch.manual_seed(0)
given = dict(zip("qkv", torch.randn(3, 2, 5, 2, 8)), torch=torch, sdpa=sdpa)
for name in sys.argv[2:]:
    if not os.fork():
        found = runpy.run_path(f"{name}.py", given)
        ours = sys.modules.get("attn_dispatch")
        calls = ours and sum(counters.calls for counters in ours.stats().values())
        torch.save((found["path"], found["out"], calls), f"{name}.{sys.argv[1]}")
        os._exit(0)
    os.wait()
"""
# Two threads begin their imports while the main one is in the middle of torch's.
THREADS = """
import sys, threading

class Watcher:
    def find_spec(self, name, path, target=None):
        if name == "torch.nn" and not inside.is_set():
            inside.set()

def later(name):
    inside.wait()
    __import__(name)

inside = threading.Event()
sys.meta_path.insert(0, Watcher())
threads = [threading.Thread(target=later, args=[name]) for name in ("flash_attn", "attn_dispatch")]
for thread in threads:
    thread.start()
import torch
for thread in threads:
    thread.join()
sys.modules["flash_attn"].flash_attn_func(*torch.ones(3, 1, 1, 2, 8))
torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name, source in {**PROGRAMS, "launcher": LAUNCHER}.items():
        (folder / f"{name}.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(folder))
        with subprocess.Popen([sys.executable, "launcher.py", "alone", *PROGRAMS]):
            main(["run", "launcher.py", "run", *PROGRAMS])
    return folder


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_its_own_results_and_reaches_us(name, folder):
    (own_path, expected, _), (path, out, calls) = (
        torch.load(folder / f"{name}.{x}") for x in ("alone", "run")
    )
    assert (own_path, path, calls) == ("torch", PATHS_UNDER_RUN.get(name, "torch"), 1)
    assert_close(out, expected)


def test_threads_that_import_at_once(tmp_path, capfd):
    (tmp_path / "program.py").write_text(THREADS)
    assert main(["run", "--json", str(tmp_path / "program.py")]) == 0
    assert sum(json.loads(capfd.readouterr().err)["calls"].values()) == 2
