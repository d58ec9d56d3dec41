"""patch_imports(): what can be imported, what probes see, and what happens to installed packages."""

import importlib.metadata
import importlib.util
import runpy
import sys
import threading
from importlib import import_module

import pytest

from attn_dispatch import InputError, compat, patch_imports
from attn_dispatch._integrations.imports import finder
from attn_dispatch._integrations.imports.contents import MODULES
from attn_dispatch.backends.xformers import library

from .stand_ins import undoing_patches

pytestmark = pytest.mark.filterwarnings("ignore:.*diffusers won't see")

# Each of these lines is in public programs.
IMPORTS = """
from flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func, flash_attn_with_kvcache
from flash_attn.bert_padding import index_first_axis, pad_input, rearrange, unpad_input
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.ops import activations
from flash_attn.ops.fused_dense import FusedDense
from flash_attn.ops.rms_norm import dropout_add_rms_norm, rms_norm
from flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn
from flash_attn_2_cuda import varlen_bwd
import dropout_layer_norm, fused_dense_lib, xentropy_cuda_lib
from flash_attn.flash_attn_interface import _flash_attn_forward, flash_attn_varlen_func
from flash_attn.flash_attn_interface import _wrapped_flash_attn_backward, _wrapped_flash_attn_forward
from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from flash_attn.ops.triton.rotary import apply_rotary
from flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from sageattention import sageattn, sageattn_qk_int8_pv_fp8_cuda_sm90, sageattn_varlen
from xformers import ops as xops
from xformers.ops import AttentionBias, LowerTriangularMask, MemoryEfficientAttentionFlashAttentionOp, SwiGLU
from xformers.ops import fmha, index_select_cat, memory_efficient_attention, scaled_index_add, unbind
from xformers.ops.fmha.attn_bias import BlockDiagonalCausalWithOffsetPaddedKeysMask, BlockDiagonalMask
from xformers.ops.fmha.flash import BwOp, FwOp
"""


@pytest.fixture(autouse=True)
def _undone():
    with undoing_patches():
        yield


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Install packages, given as {path: text}."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    # Leave out the packages that this machine really has.
    spec_of = finder.PathFinder.find_spec

    def only_ours(name, path=None, target=None):
        return spec_of(name, [str(tmp_path)] if name in finder._BY_ROOT else path, target)

    monkeypatch.setattr(finder.PathFinder, "find_spec", only_ours)
    return write


def flash_attn_files(source):
    metadata = "Metadata-Version: 2.1\nName: flash-attn\nVersion: 2.5.0\n"
    return {"flash_attn/__init__.py": source, "flash_attn-2.5.0.dist-info/METADATA": metadata}


@pytest.mark.usefixtures("installed")
def test_what_programs_import():
    patch_imports()
    names = {}
    exec(IMPORTS, names)
    assert names["memory_efficient_attention"] is compat.memory_efficient_attention
    assert names["fmha"].attn_bias.BlockDiagonalMask is names["fmha"].BlockDiagonalMask
    assert isinstance(names["LowerTriangularMask"](), names["AttentionBias"])
    assert all(import_module(name).__name__ == name for name in MODULES)
    module = import_module("flash_attn")
    patch_imports()
    patch_imports(replace=True)
    assert import_module("flash_attn") is module


@pytest.mark.parametrize(
    ("module", "distribution"),
    [
        ("flash_attn", "flash-attn"),
        ("flash_attn_interface", "flash_attn_3"),
        ("xformers", "xformers"),
        ("sageattention", "SageAttention"),
    ],
)
def test_probes(module, distribution):
    patch_imports(replace=True, packages="all")
    assert importlib.util.find_spec(module).name == module
    assert importlib.metadata.version(distribution) == import_module(module).__version__
    assert importlib.util.find_spec(module).name == module
    assert importlib.util.find_spec(f"{module}.absent") is None
    assert not list(importlib.metadata.distributions(name=distribution, path=[]))


@pytest.mark.parametrize(
    ("line", "error", "name"),
    [
        ("from flash_attn import flash_attn_unpadded_func", ModuleNotFoundError, "flash_attn_unpadded_func"),
        ("from flash_attn.modules.mha import MHA", ModuleNotFoundError, "flash_attn.modules"),
        ("import xformers.components.attention", ModuleNotFoundError, "xformers.components"),
        ("import xformers; xformers.ops.rope_padded", AttributeError, "xformers.ops.rope_padded"),
    ],
)
def test_a_name_that_we_lack_says_so(line, error, name):
    patch_imports(replace=True, packages="all")
    with pytest.raises(error, match=f"{name} is not served by attn_dispatch"):
        exec(line, {})
    assert not hasattr(import_module("flash_attn"), "flash_attn_unpadded_func")


def test_a_package_that_works_is_left_alone_unless_replaced(installed):
    installed(flash_attn_files("__version__ = '2.5.0'\nflash_attn_func = 'real'"))
    patch_imports()
    assert import_module("flash_attn").flash_attn_func == "real"
    assert importlib.metadata.version("flash_attn") == "2.5.0"
    assert importlib.util.find_spec("flash_attn.bert_padding") is None
    assert import_module("sageattention").sageattn is compat.sageattn
    patch_imports(replace=True)
    assert import_module("flash_attn").flash_attn_func is compat.flash_attn_func
    assert importlib.metadata.version("flash_attn") == "2.8.3"


def test_a_release_with_other_names_is_not_broken(installed):
    installed(flash_attn_files("__version__ = '1.0.9'"))
    patch_imports()
    assert import_module("flash_attn").__version__ == "1.0.9"


def test_a_folder_of_the_same_name_is_no_package(installed):
    installed({"xformers/README.md": ""})
    finder.install({})
    assert import_module("xformers.ops").memory_efficient_attention is compat.memory_efficient_attention


def test_a_broken_package_gives_way(installed):
    installed(flash_attn_files("from . import half\nraise ImportError('undefined symbol')"))
    installed({"flash_attn/half.py": ""})
    with pytest.warns(RuntimeWarning, match="flash_attn does not work .*undefined symbol"):
        patch_imports()
    assert import_module("flash_attn").flash_attn_func is compat.flash_attn_func
    assert importlib.metadata.version("flash_attn") == "2.8.3"
    assert "flash_attn.half" not in sys.modules


def test_flash_attention_4_stays_importable(installed):
    installed(
        {"flash_attn/cute/__init__.py": "from .interface import *", "flash_attn/cute/interface.py": "n=4"}
    )
    patch_imports()
    assert import_module("flash_attn.cute").n == 4
    assert import_module("flash_attn").flash_attn_func is compat.flash_attn_func


@pytest.mark.parametrize("first", ["flash_attn", "xformers.ops"])
def test_a_real_xformers_does_not_see_our_flash_attn(installed, first):
    source = "import importlib.util\nmemory_efficient_attention = importlib.util.find_spec('flash_attn')"
    installed({"xformers/__init__.py": "", "xformers/ops.py": source})
    finder.install({})  # As in a worker, which imports nothing to see if it works.
    import_module(first)
    assert import_module("xformers.ops").memory_efficient_attention is None
    assert import_module("flash_attn").flash_attn_func is compat.flash_attn_func


def test_our_xformers_backend_does_not_call_the_stand_in():
    patch_imports(replace=True, packages="all")
    assert library.load.__wrapped__().problem


def test_a_broken_package_that_the_program_can_do_without_is_not_served(installed):
    installed({"sageattention/__init__.py": "raise ImportError('undefined symbol')"})
    with pytest.warns(RuntimeWarning, match="sageattention does not work"):
        patch_imports()
    with pytest.raises(ImportError, match="undefined symbol"):
        import_module("sageattention")
    assert import_module("sageattention").sageattn is compat.sageattn


def is_found(name):
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


CORE = {"flash_attn", "flash_attn.bert_padding", "flash_attn.layers.rotary", "flash_attn.ops.triton.rotary"}
EXTRAS = {"flash_attn.ops.rms_norm", "flash_attn.losses.cross_entropy", "flash_attn_2_cuda"}
OTHERS = {"flash_attn_interface", "xformers.ops", "sageattention"}


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("packages", "expected", "missed"),
    [
        (None, CORE, 4),
        ("none", set(), 4),
        ("all", CORE | EXTRAS | OTHERS, 0),
        (["flash_attn"], CORE | EXTRAS, 3),
        ("xformers, flash_attn_3", {"xformers.ops", "flash_attn_interface"}, 2),
    ],
)
def test_what_looks_installed(packages, expected, missed):
    patch_imports(packages=packages)
    patch_imports()  # As a program does that runs under `run --provide`.
    assert {name for name in CORE | EXTRAS | OTHERS | {"fused_dense_lib"} if is_found(name)} == expected
    ours = {each.name for each in finder._finder.find_distributions()}
    assert ours == {finder._BY_ROOT[name.partition(".")[0]].distribution for name in expected}
    assert len(finder.missed()[0]) == missed


@pytest.mark.parametrize("packages", ["flash", "", ["none", "xformers"], 3, [None]])
def test_an_unknown_package(packages):
    with pytest.raises(InputError, match=r"can't provide .*: name some of flash_attn, "):
        patch_imports(packages=packages)


def try_import(handler):
    return f"try:\n    import sageattention\n{handler}"


def try_call(inner, handler):
    body = inner.replace("\n", "\n    ")
    return f"def load():\n    {body}\ntry:\n    load()\n{handler}"


GUARDED = [
    try_import("except ImportError: pass"),
    try_import("except: print('slow')"),
    try_import("except (OSError, builtins.ModuleNotFoundError): pass"),
    try_import("except OSError: raise\nexcept Exception: pass"),
    try_import("except ImportError:\n    if len(sys.argv) > 99: sys.exit(1)"),
    "ERRORS = ImportError, OSError\n" + try_import("except ERRORS: pass"),
    "with contextlib.suppress(ImportError):\n    importlib.import_module('sageattention')",
    "for _ in 'a':\n try: import sageattention\n except ImportError:\n  if _: continue\n  raise",
    try_call("from sageattention.core import sageattn", "except ImportError: pass"),
    try_call(try_import("except ImportError as error: raise error"), "except ImportError: pass"),
    try_call(try_import("except ImportError: raise RuntimeError('no')"), "except RuntimeError: pass"),
    "importlib.util.find_spec('sageattention')",
]
UNGUARDED = [
    "import sageattention",
    try_import("finally: pass"),
    try_import("except KeyboardInterrupt: pass"),
    try_import("except ImportError as error: raise ImportError('pip install it') from error"),
    try_import("except ImportError:\n    print('pip install it')\n    sys.exit(1)"),
    "try: import absent\nexcept ImportError: import sageattention",
    "try: pass\nexcept ImportError: pass\nelse: import sageattention",
    "try:\n    def load():\n        import sageattention\nexcept ImportError: pass\nload()",
    "with contextlib.nullcontext(1):\n    import sageattention",
    try_call("import sageattention", "except Exception:\n    print('failed')\n    raise"),
    try_call(try_import("except ImportError: raise RuntimeError('no')"), "except ImportError: pass"),
    try_call(try_import("except ImportError: raise SystemExit(1)"), "except Exception: pass"),
]


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("source", GUARDED + UNGUARDED, ids=range(len(GUARDED + UNGUARDED)))
def test_an_import_is_served_only_if_the_program_would_fail(source, tmp_path):
    patch_imports()
    (tmp_path / "program.py").write_text(f"import builtins, contextlib, importlib.util, sys\n{source}\n")
    runpy.run_path(str(tmp_path / "program.py"))
    assert ("sageattention" in sys.modules) == (source in UNGUARDED)
    assert finder.missed()[0] == ["sageattention"] * (source in GUARDED)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("condition", ["True", "util.find_spec('flash_attn')", "__import__('flash_attn')"])
def test_a_plugin_that_found_flash_attn_still_loads(condition, tmp_path):
    patch_imports()
    plugin = f"if {condition}: from flash_attn.ops.activations import swiglu"
    (tmp_path / "program.py").write_text("from importlib import util\n" + try_call(plugin, "except: pass"))
    runpy.run_path(str(tmp_path / "program.py"))
    assert ("flash_attn.ops.activations" in sys.modules) == (condition != "True")
    with pytest.raises(ModuleNotFoundError):
        import_module("flash_attn.ops.rms_norm")


@pytest.mark.usefixtures("installed")
def test_guards_in_code_that_has_no_source():
    patch_imports()
    exec(try_import("except ImportError: pass\nimport xformers"), {})
    assert ("sageattention" in sys.modules, "xformers" in sys.modules) == (False, True)


@pytest.mark.usefixtures("installed")
def test_reporting_a_threads_exception_is_no_guard():
    patch_imports()
    thread = threading.Thread(target=import_module, args=["xformers.ops"])
    thread.start()
    thread.join()
    # What has been imported answers probes from then on.
    assert importlib.metadata.version("xformers") == sys.modules["xformers"].__version__


@pytest.mark.usefixtures("installed")
def test_transformers_check_of_a_models_own_code_is_no_guard(tmp_path):
    loading = pytest.importorskip("transformers.dynamic_module_utils")
    patch_imports()
    (tmp_path / "modeling.py").write_text("import xformers.ops")
    loading.check_imports(tmp_path / "modeling.py")
    assert "xformers" in sys.modules


@pytest.mark.usefixtures("installed")
def test_looking_for_our_own_backends_is_not_the_programs_wish():
    patch_imports()
    assert "not installed" in library.load.__wrapped__().problem
    assert finder.missed()[0] == []
