"""One attention() for PyTorch that picks the fastest correct backend for each call."""

import sys as _sys
from pathlib import Path as _Path

__version__ = "0.2.0"

# In a checkout, backends/, csrc/ and configs/ lie beside this package. A wheel has them inside it.
if not (_Path(__file__).parent / "backends").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from . import compat, distributed
from ._api import attention, explain
from ._contract.errors import AttnDispatchError, ConfigError, InputError, UnsupportedError
from ._integrations.imports import patch_imports
from ._integrations.pytorch import patch_model, patch_sdpa
from ._integrations.sdpa import scaled_dot_product_attention
from ._integrations.transformers import register_transformers
from ._ops.append import append_kv
from ._ops.merge import merge_attention
from ._ops.quantize import quantize_kv
from ._ops.select import select_keys
from ._ops.weights import attention_weights
from ._selection.backend import Backend
from ._selection.config import Config
from ._selection.explanation import Explanation
from ._selection.registry import register_backend
from ._selection.settings import configure, get_config
from ._selection.stats import stats

__all__ = [
    "AttnDispatchError",
    "Backend",
    "Config",
    "ConfigError",
    "Explanation",
    "InputError",
    "UnsupportedError",
    "append_kv",
    "attention",
    "attention_weights",
    "compat",
    "configure",
    "distributed",
    "explain",
    "get_config",
    "merge_attention",
    "patch_imports",
    "patch_model",
    "patch_sdpa",
    "quantize_kv",
    "register_backend",
    "register_transformers",
    "scaled_dot_product_attention",
    "select_keys",
    "stats",
]

# Pickles name a class or a function by its module, and those of earlier releases name these.
for _then, _now, _modules in (
    ("_", "_contract", "errors"),
    ("_", "_selection", "backend config explanation registry rules settings stats"),
    ("_", "_ops", "merge quantize"),
    ("_", "_integrations", "sdpa transformers"),
    ("_execution.", "_ops", "append merge quantize weights"),
):
    for _name in _modules.split():
        _sys.modules[f"{__name__}.{_then}{_name}"] = _sys.modules[f"{__name__}.{_now}.{_name}"]
vars(_sys.modules[f"{__name__}._sdpa"])["patch_sdpa"] = patch_sdpa
