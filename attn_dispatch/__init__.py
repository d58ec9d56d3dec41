"""One attention() for PyTorch that picks the fastest correct backend for each call."""

from pathlib import Path as _Path

__version__ = "0.1.0"

# In a checkout, backends/, csrc/ and configs/ lie beside this package. A wheel has them inside it.
if not (_Path(__file__).parent / "backends").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from . import compat, distributed
from ._api import attention, explain
from ._backend import Backend
from ._config import Config
from ._errors import AttnDispatchError, ConfigError, InputError, UnsupportedError
from ._explanation import Explanation
from ._merge import merge_attention
from ._quantize import quantize_kv
from ._registry import register_backend
from ._sdpa import patch_sdpa, scaled_dot_product_attention
from ._settings import configure, get_config
from ._stats import stats
from ._transformers import register_transformers

__all__ = [
    "AttnDispatchError",
    "Backend",
    "Config",
    "ConfigError",
    "Explanation",
    "InputError",
    "UnsupportedError",
    "attention",
    "compat",
    "configure",
    "distributed",
    "explain",
    "get_config",
    "merge_attention",
    "patch_sdpa",
    "quantize_kv",
    "register_backend",
    "register_transformers",
    "scaled_dot_product_attention",
    "stats",
]
