"""Recognises a sparse model by its code, and wraps the functions through which we serve it."""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ...._contract import log
from ...._selection.settings import get_config
from .blocks import Blocks
from .compressed import Compressed
from .kind import KNOWN, Kind
from .latent import Latent
from .pooled import Pooled
from .quantized import Quantized
from .scores import Scores

# By the digest of the code that _parts() lists, in transformers 5.27. The log gives an unknown model's.
# Add one once you have read that code beside its kind, and test_transformers_sparse.py passes for the model.
KINDS: dict[str, type[Kind]] = {
    "82305a0a7813": Latent,  # deepseek_v32
    "8eb411791ea3": Latent,  # axk2
    "b9b67607120f": Latent,  # dots3_note
    "7e60466ac5d7": Latent,  # glm_moe_dsa
    "cf2d0623ea39": Latent,  # glm5_next
    "dc02daebcf25": Latent,  # hy_v4, hy_v4_vl
    "bd1f6a63d442": Latent,  # mistral_large4
    "a86b15d6e895": Pooled,  # qwen4, qwen4_exp, qwen4_moe
    "81f36a8d0dee": Blocks,  # minimax_m3_vl
    "4278f9ac447e": Compressed,  # deepseek_v4
    "54ee13b1e44b": Quantized,  # kolibri1_1
}

_SELECTORS = ("select_indexer_tokens", "select_compression_indices")
_HELPERS = (*_SELECTORS, "select_topk_indices")
_NOT_BEHAVIOUR = ("annotation", "returns", "decorator_list", "type_comment")


def serve_sparse_layers(namespace: dict[str, Any], name: str) -> None:
    """Given a model's module, have its sparse layers served whenever their implementation is `name`."""
    classes = [x for x in namespace.values() if isinstance(x, type) and issubclass(x, nn.Module)]
    classes = [x for x in classes if x.__module__ == namespace["__name__"]]
    indexers = [x for x in classes if x.__name__.endswith(("Indexer", "IndexerScorer", "Compressor"))]
    layers = [x for x in classes if x.__name__.endswith("Attention") and _has_indexer(x)]
    if not indexers or not layers or hasattr(layers[0].forward, "sparse_kind"):
        return
    parts = _parts(namespace, layers, indexers)
    found = digest(parts)
    if found not in KINDS:
        _log(layers[0].__name__, f"its code ({found}) is not that of transformers 5.27", get_config().log)
        return
    KNOWN.update(dict.fromkeys(parts, sys.modules[namespace["__name__"]]))
    for selector in namespace.keys() & _SELECTORS:
        namespace[selector] = _selecting(namespace[selector])
    namespace["create_compression_mask"] = _marking(namespace["create_compression_mask"], name)
    layers[0].forward = _serving(layers[0].forward, KINDS[found], name)  # type: ignore[method-assign, unused-ignore]


def _has_indexer(layer: Any) -> bool:
    names = getattr(getattr(inspect.unwrap(layer.__init__), "__code__", None), "co_names", ())
    return "indexer" in names or "compressor" in names


def _parts(namespace: dict[str, Any], layers: list[Any], indexers: list[Any]) -> list[Any]:
    """List the functions that we replace, or that meet our stand-ins."""
    methods = [getattr(x, name, None) for x in layers + indexers for name in ("forward", "expand_kv")]
    return [x for x in methods + [namespace.get(name) for name in _HELPERS] if x is not None]


def digest(functions: list[Any]) -> str:
    """Sum up what some functions do. Comments, docstrings, annotations and Python's version don't count."""
    trees = []
    for function in functions:
        try:
            while hasattr(function, "__wrapped__"):
                if function.__globals__["__name__"].split(".")[0] not in ("torch", "transformers"):
                    return "wrapped by another library"
                function = function.__wrapped__
            trees.append(_spelled(ast.parse(textwrap.dedent(inspect.getsource(function))).body))
        except (AttributeError, OSError, SyntaxError, TypeError):
            return "with no source"
    return hashlib.sha256(repr(trees).encode()).hexdigest()[:12]


def _spelled(node: Any) -> Any:
    if isinstance(node, list):
        return [
            _spelled(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, x) for name, x in ast.iter_fields(node) if name not in _NOT_BEHAVIOUR and x not in (None, [])
    ]
    return type(node).__name__, [(name, _spelled(x)) for name, x in fields]


@functools.cache
def _log(layer: str, reason: str, level: str) -> None:
    """Give each line once for each value of the `log` setting."""
    log.info("transformers", "%s keeps the model's own dense path: %s", layer, reason)


def _serving(forward: Callable[..., Any], kind: type[Kind], name: str) -> Callable[..., Any]:
    names = list(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def served(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Continuous batching keeps no indexer's keys.
        if self.config._attn_implementation != name or "read_index" in kwargs:
            return forward(self, *args, **kwargs)
        arguments = {names[place]: x for place, x in enumerate(args)} | kwargs
        if "past_key_values" in arguments:  # The cache's older name.
            older = arguments.pop("past_key_values")
            arguments.setdefault("cache", older)
        layer = kind(self, arguments)
        if layer.is_sparse():
            obstacle = layer.obstacle()
            if obstacle is None:
                return layer.run(forward)
            if not is_compiling():
                _log(type(self).__name__, obstacle, get_config().log)
        return forward(self, *args, **kwargs)

    served.sparse_kind = kind  # type: ignore[attr-defined]
    return served


def _selecting(select: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(select)
    def selects(scores: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(scores, Scores):
            return select(scores, *args, **kwargs)
        return scores.select(
            *args, **{name: kwargs[name] for name in ("group_size", "include_tail") if name in kwargs}
        )

    return selects


def _marking(create: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """Only here can the host tell, without waiting for the GPU, that the counts have no gaps."""

    @functools.wraps(create)
    def creates(config: Any, inputs_embeds: Tensor, attention_mask: Any, *args: Any, **kwargs: Any) -> Tensor:
        counts: Any = create(config, inputs_embeds, attention_mask, *args, **kwargs)
        if config._attn_implementation == name and attention_mask is None and counts.dim() == 2:
            counts.unpadded = True
        return counts  # type: ignore[no-any-return]

    return creates
