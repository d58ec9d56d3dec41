"""attn-dispatch run."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from attn_dispatch._tools.cli import main

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "integrations" / "programs"

ECHO = """
import importlib.metadata, json, sys
print(json.dumps([__name__, sys.argv, sys.path[0], importlib.metadata.version("flash_attn")]))
assert "torch" not in sys.modules
sys.exit(7)
"""
WITH_A_WORKER = """
import multiprocessing

def in_worker():
    import torch
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8))

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=in_worker)
    worker.start()
    from flash_attn import flash_attn_func
    import torch
    flash_attn_func(*torch.ones(3, 1, 1, 2, 8))
    in_worker()
    worker.join()
    raise SystemExit(worker.exitcode)
"""
# A terminal sends Ctrl-C to both processes.
INTERRUPTED = """
import os, signal, time
try:
    time.sleep(0.2)
    os.kill(os.getppid(), signal.SIGINT)
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    time.sleep(0.6)
    raise SystemExit(9)
"""
PROBING = """
from importlib import metadata, util
found = [util.find_spec("sageattention"), *metadata.distributions(name="flash-attn-3")]
raise SystemExit(sum(map(bool, found)))
"""


def reports(err):
    return [json.loads(line) for line in err.splitlines() if line.startswith("{")]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("words", [["echo.py"], ["-m", "echo"], ["--", sys.executable, "echo.py"]])
def test_the_program_has_its_own_argv_main_and_status(words, tmp_path, capfd):
    Path("echo.py").write_text(ECHO)
    arguments = ["-m", "--json", "--help", "--", "two words"]
    assert main(["run", "--replace", *words, *arguments]) == 7
    out, err = capfd.readouterr()
    name, argv, folder, version = json.loads(out)
    assert (name, Path(argv[0]).name, argv[1:], version) == ("__main__", "echo.py", arguments, "2.8.3")
    assert Path(folder).samefile(tmp_path)
    assert err == "attn-dispatch: calls per backend: none in the main process\n"


def test_a_worker_is_patched_and_reports_too(capfd):
    Path("program.py").write_text(WITH_A_WORKER)
    assert main(["run", "--replace", "--json", "program.py"]) == 0
    calls = [(bool(each["worker"]), sum(each["calls"].values())) for each in reports(capfd.readouterr().err)]
    assert calls == [(True, 1), (False, 2)]


def test_precision_becomes_the_setting(monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_PRECISION", "exact")
    Path("program.py").write_text(
        "import os; raise SystemExit(os.environ['ATTN_DISPATCH_PRECISION'] == '8bit')"
    )
    assert [main(["run", *flags, "program.py"]) for flags in ([], ["--precision", "8bit"])] == [0, 1]


def test_another_sitecustomize_still_runs(tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text("status = 5")
    Path("program.py").write_text("import sitecustomize; raise SystemExit(sitecustomize.status)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert main(["run", "--replace", "program.py"]) == 5


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_the_program_takes_the_commands_place_with_the_usual_signals():
    script = "echo $$; kill -PIPE $$; echo ignored"
    for launcher in ([], [sys.executable, "-m", "attn_dispatch", "run", "--replace"]):
        with subprocess.Popen([*launcher, "sh", "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as process:
            out = process.stdout.read()
        assert (out, process.returncode) == (b"%d\n" % process.pid, -signal.SIGPIPE)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_after_ctrl_c_a_program_that_is_our_child_cleans_up():
    Path("program.py").write_text(INTERRUPTED)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        assert main(["run", "--replace", "program.py"]) == 9
    finally:
        signal.signal(signal.SIGINT, handler)
    assert main(["run", "--replace", "sh", "-c", "kill -TERM $$"]) == 128 + signal.SIGTERM


def test_it_says_what_the_program_looked_for(capfd):
    Path("program.py").write_text(PROBING)
    assert main(["run", "program.py"]) == 0
    advice = "looked in vain for flash_attn_3, sageattention; try --provide flash_attn,flash_attn_3,sage"
    assert advice in capfd.readouterr().err
    assert main(["run", "--provide", "flash_attn,flash_attn_3,sageattention", "program.py"]) == 2
    assert "in vain" not in capfd.readouterr().err


def test_a_programs_own_module_named_kernels_is_left_alone():
    Path("kernels.py").write_text("def get_kernel(name): return 4")
    Path("program.py").write_text("import kernels; exit(kernels.get_kernel('kernels-community/flash-attn2'))")
    assert main(["run", "program.py"]) == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "name the program"), (["absent.py"], "'absent.py'"), (["--provide", "sage", "sh"], "'sage'")],
)
def test_errors(words, message, capfd):
    assert main(["run", *words]) == 2
    assert message in capfd.readouterr().err


def backends_that_served(program, capfd):
    """Run a program that compares itself with eager attention."""
    status = main(["run", "--replace", "--provide", "all", "--json", str(PROGRAMS / program)])
    out, err = capfd.readouterr()
    print(out, err)
    assert status == 0
    return {name for report in reports(err) for name in report["calls"]}


@pytest.mark.gpu
def test_transformers_runs_unedited_on_flash_attention(capfd):
    pytest.importorskip("transformers")
    backends = backends_that_served("flash_attention_model.py", capfd)
    assert backends
    assert "math" not in backends


def test_diffusers_runs_unedited_on_xformers(capfd):
    if not importlib.util.find_spec("diffusers"):  # Importing it takes seconds.
        pytest.skip("needs diffusers")
    assert backends_that_served("xformers_pipeline.py", capfd)
