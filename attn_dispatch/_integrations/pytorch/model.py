"""patch_model(): serves the attention inside one module."""

import contextlib
import functools
import itertools
import json
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._contract.errors import ConfigError
from ..._contract.validation import reject
from ..._selection.checkpointing import CARRIED
from ..._selection.config import overlay
from ..._selection.scope import scope
from ..._selection.settings import get_config
from . import patch, reach

_serials = itertools.count()
_wrappers: set[Callable[..., Any]] = set()
_UNCHECKED = "_disable_side_effect_safety_checks_for_current_subtracer"


def patch_model(module: nn.Module, /, **settings: Any) -> "ModelPatch":
    """Serve the attention that runs inside `module`, under `settings`, and leave all else alone.

    The settings are those of configure(), and take precedence over the process's. The result's remove() ends
    the patch, as does the end of a `with` block.
    """
    if not isinstance(module, nn.Module):
        reject("module", type(module).__name__, "a torch.nn.Module, such as a pipeline's transformer or unet")
    config = overlay(get_config(), settings, lambda name: f"patch_model(): {name}")
    if "log" in settings:
        raise ConfigError("patch_model(): log holds for the whole process, so set it with configure()")
    return ModelPatch(module, config.model_dump(mode="json", include=set(settings), by_alias=True))


class ModelPatch(patch.Patch):
    def __init__(self, root: nn.Module, settings: dict[str, Any]) -> None:
        self.settings, self.serial = settings, next(_serials)
        # Submodules are wrapped too, because methods such as generate() and decode() call them directly.
        self.depths = weakref.WeakKeyDictionary(
            (module, name.count(".") + bool(name))
            for name, module in root.named_modules()
            if module is root or _may_attend(module)
        )
        patch.watch_other_functions()
        super().__init__(reach.NOTHING)

    def apply(self) -> None:
        super().apply()
        patch.rebind_imported_names({cls.__module__ for each in self.depths for cls in type(each).__mro__})
        self._update()

    def remove(self) -> None:
        super().remove()
        self._update()

    def _update(self) -> None:
        """Give each module its patches' settings. The nearest patch takes precedence, and then the latest."""
        patches = _model_patches()
        for module in list(self.depths):
            covering = [each for each in patches if module in each.depths]
            covering.sort(key=lambda each: (-each.depths[module], each.serial))
            merged = {name: value for each in covering for name, value in each.settings.items()}
            if covering:
                _wrap(module, json.dumps(merged, sort_keys=True))
            else:
                _unwrap(module)


def _model_patches() -> set[ModelPatch]:
    return {each for each in patch.patches.copy() if isinstance(each, ModelPatch)}


@contextlib.contextmanager
def _only(wanted: set[ModelPatch]) -> Iterator[None]:
    def change_to(patches: set[ModelPatch]) -> None:
        for each in patches - _model_patches():
            each.apply()
        for each in _model_patches() - patches:
            each.remove()

    present = _model_patches()
    try:
        change_to(wanted)
        yield
    finally:
        change_to(present)


CARRIED.append((_model_patches, _only))


def _may_attend(module: nn.Module) -> bool:
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return not is_torchs or (bool(module._modules) and type(module).forward is not nn.Module.forward)


def _wrap(module: nn.Module, settings: str) -> None:
    # A ScriptModule puts its forward() among its attributes when that is first read.
    forward, attributes = module.forward, vars(module)
    # An unpickled module has our attributes, but the forward() of its class.
    is_wrapped = "_attn_dispatch_forward" in attributes and (
        getattr(forward, "__func__", None) is not getattr(type(module), "forward", module)
    )
    attributes["_attn_dispatch_settings"] = settings
    if not is_wrapped:
        attributes["_attn_dispatch_forward"] = attributes.get("forward")
        attributes["forward"] = types.MethodType(_wrapper_for(type(module)), module)  # type: ignore[arg-type]


def _unwrap(module: nn.Module) -> None:
    attributes = vars(module)
    if getattr(attributes.get("forward"), "__func__", None) in _wrappers:
        del attributes["forward"], attributes["_attn_dispatch_settings"]
        if (inner := attributes.pop("_attn_dispatch_forward")) is not None:
            attributes["forward"] = inner
    elif "_attn_dispatch_settings" in attributes:  # Another library has since wrapped our wrapper.
        attributes["_attn_dispatch_settings"] = None


@functools.cache
def _wrapper_for(cls: type[nn.Module]) -> Callable[..., Any]:
    """Unlike a pair of hooks, a wrapper ends the scope on KeyboardInterrupt, and Dynamo guards on it."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        settings, outer, inner = self._attn_dispatch_settings, scope.model, self._attn_dispatch_forward
        if inner is None:
            inner, args = type(self).forward, (self, *args)
        if settings is None or settings == outer:
            return inner(*args, **kwargs)
        try:
            _enter(settings)
            return inner(*args, **kwargs)
        finally:
            _enter(outer)

    # Dynamo limits the graphs of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace()
    if isinstance(original := getattr(cls, "forward", None), types.FunctionType):
        functools.update_wrapper(forward, original, ("__doc__",), ())  # Libraries read the signature.
    _wrappers.add(forward)
    return forward


def _enter(model: str | None) -> None:
    # Dynamo forbids side effects inside a checkpoint. Ours are undone before it ends.
    if is_dynamo_compiling() and hasattr(torch._dynamo.utils, _UNCHECKED):
        getattr(torch._dynamo.utils, _UNCHECKED)(_set_model, model)
    else:
        scope.model = model


def _set_model(model: str | None) -> None:
    scope.model = model
