"""Optional packages that are missing, half installed or mismatched give a reason and a cure, and no noise."""

import logging
import sys
import warnings

import pytest
import torch

import attn_dispatch
from attn_dispatch.backends.cudnn import library as cudnn
from attn_dispatch.backends.fa4 import library as fa4
from attn_dispatch.backends.xformers import library as xformers

PACKAGES = ("cudnn", "flash_attn", "xformers", "mslk")
NOISE = """
import logging, warnings
warnings.simplefilter("always")
warnings.warn("built for another torch")
logging.error("could not load the library")
logging.getLogger(__name__).warning("some optimizations are off")
"""


def _unload():
    cudnn.load.cache_clear()
    fa4.load.cache_clear()
    xformers.load.cache_clear()
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in PACKAGES}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write packages that hide any real ones. None stands for a package that is not installed."""
    real = _unload()

    def write(files):
        for name, text in files.items():
            if text is None:
                sys.modules[name] = None
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    _unload()
    sys.modules.update(real)


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)


def reasons(backend, dtype=torch.bfloat16, arch="sm_90"):
    q = torch.empty(2, 4, 128, 64, dtype=dtype, device="meta")
    with attn_dispatch.configure(arch=arch):
        return "; ".join(attn_dispatch.explain(q, q, q, backend=backend).candidates[0].reasons)


def frontend(version="1.22.1", backend=91900):
    source = f"__version__ = {version!r}\npygraph = object\nbackend_version = lambda: {backend}"
    return {"cudnn/__init__.py": source}


def xformers_package(version="0.0.36", mslk=""):
    files = {"xformers/__init__.py": f"__version__ = {version!r}", "xformers/ops/__init__.py": ""}
    files |= {f"xformers/ops/fmha/{name}.py": "import mslk" for name in ("flash", "common", "attn_bias")}
    files["xformers/ops/fmha/cutlass.py"] = "class FwOp: CUDA_MAXIMUM_COMPUTE_CAPABILITY = (9, 0)"
    return files | ({"mslk": None} if mslk is None else {"mslk/__init__.py": mslk})


def fa4_package(first="", arguments="dlse, learnable_sink"):
    source = f"def _flash_attn_fwd(): ...\ndef _flash_attn_bwd({arguments}): ..."
    return {"flash_attn/__init__.py": first, "flash_attn/cute/interface.py": source}


BROKEN = {
    "fa4 missing": ({"flash_attn": None}, 'not installed: pip install --upgrade "attn-dispatch[fa4]"'),
    "fa4 beside flash-attn 2": ({"flash_attn/__init__.py": ""}, "FlashAttention-4 is not installed"),
    "fa4 without its compiler": (fa4_package(NOISE + "import no_cutlass"), "'no_cutlass'): pip install"),
    "fa4 too old": (fa4_package(arguments="dlse"), "lacks the passes of 4.0.0b36: pip install"),
    "cudnn without its extension": (
        {"cudnn/__init__.py": "import cudnn._compiled"},
        "'cudnn._compiled'): pip",
    ),
    "cudnn without a library": (
        {"cudnn/__init__.py": NOISE + "raise OSError('libcudnn.so.9: not found\\nmore')"},
        "(OSError: libcudnn.so.9: not found): pip install --upgrade --force-reinstall",
    ),
    "cudnn hidden by a script": ({"cudnn.py": ""}, "cudnn.py is not a whole nvidia-cudnn-frontend: rename"),
    "cudnn too old": (frontend("1.9.0"), "1.9.0 is older than 1.22: pip install --upgrade"),
    "cudnn on another library": (frontend(backend=90100), "cuDNN 9.1.0 and torch loaded 9.19.0: remove"),
    "xformers missing": ({"xformers": None}, 'not installed: pip install "attn-dispatch[xformers]"'),
    "xformers for another torch": (
        {"xformers/__init__.py": NOISE + "raise ImportError('undefined symbol')"},
        "(ImportError: undefined symbol): pip uninstall xformers",
    ),
    "xformers too old": (xformers_package("0.0.33.post2"), "0.0.33.post2 is older than 0.0.36: pip install"),
    "xformers without mslk": (xformers_package(mslk=None), "--no-deps mslk-cuda"),
    "xformers beside fa4": (
        fa4_package() | xformers_package(mslk="import flash_attn.flash_attn_interface"),
        "beside FlashAttention-4",
    ),
    "xformers with a broken mslk": (
        xformers_package(mslk=NOISE + "raise OSError('mslk.so')"),
        "OSError: mslk.so",
    ),
}


@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize("case", BROKEN)
def test_reason_and_cure(install, case, caplog):
    files, expected = BROKEN[case]
    install(files)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert expected in reasons(case.split()[0])
    assert not caught
    assert not caplog.records


@pytest.mark.usefixtures("cuda_build")
def test_whole_installs_are_eligible(install):
    install(frontend("1.35.1") | xformers_package() | fa4_package())
    assert reasons("fa4") == reasons("fa4", arch="sm_103") == ""
    assert "not sm_120" in reasons("fa4", arch="sm_120")
    assert reasons("cudnn") == reasons("xformers") == reasons("xformers", torch.float32) == ""
    assert "ends at sm_90" in reasons("xformers", torch.float32, "sm_120")


def test_torch_without_cudnn(install, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    install(frontend())
    assert "install a CUDA build of torch" in reasons("cudnn")


def test_import_leaves_logging_as_it_was(install, monkeypatch, capsys):
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    install(xformers_package(mslk=NOISE))
    assert reasons("xformers") == ""
    assert root.handlers == root.filters == []
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("cuda_build")
@pytest.mark.parametrize(("version", "serves"), [(91002, False), (91501, True)])
def test_torchs_cudnn_stands_in_for_a_missing_frontend(install, monkeypatch, version, serves):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    install({"cudnn": None})
    missing = 'nvidia-cudnn-frontend is not installed: pip install "attn-dispatch[cudnn]"'
    assert reasons("cudnn") == ("" if serves else missing)
