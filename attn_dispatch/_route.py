"""A route: everything decided about a call, kept so that the next call like it only has to launch."""

import functools

import torch
from torch import Tensor

from . import _faults, _log, _registry, _settings, _stats
from ._adapt import canonical, make_plan
from ._arguments import Gradients, Options, Tensors
from ._call import Call, describe
from ._check_values import check_index_values
from ._config import Config
from ._device import describe_device
from ._errors import UnsupportedError
from ._layout import dense_strides, from_canonical, to_canonical, with_strides
from ._select import Selection, forced_backend
from ._validate import reject, validate

# Decoding makes a route for each key length, so the cache must be bounded. Rebuilding one is cheap.
MAX_ROUTES = 2048
_LOW_BITS = 15  # Of an address: they give its alignment.
_gpu_count = functools.cache(torch.cuda.device_count)
_deterministic_algorithms = torch._C._get_deterministic_algorithms

_routes: dict[tuple[object, ...], "Route"] = {}
_registry.on_change.append(_routes.clear)

Results = tuple[Tensor, Tensor | None, Tensor | None]


def select(tensors: Tensors, options: Options, config: Config) -> tuple[Call, Tensors, Selection]:
    """Validate and describe a call. Also return its tensors in canonical layout."""
    validate(tensors, options)
    tensors = canonical(tensors, options)
    forced = forced_backend(options.backend, config)
    call = describe(
        tensors,
        options,
        describe_device(tensors.q.device, config.arch),
        deterministic=config.deterministic or torch.are_deterministic_algorithms_enabled(),
        allow_flash=forced is not None or not config.no_flash_attn,
    )
    return call, tensors, Selection(call, tensors, config, forced)


class Route:
    """Takes the caller's tensors to the chosen backend's plan, and its results back to their layout."""

    def __init__(self, tensors: Tensors, options: Options, config: Config) -> None:
        _require_storage(tensors)
        self._options = options
        self._packed = tensors.cu_seqlens_q is not None
        self._permutes = self._packed or options.layout != "bhsd"
        self._views = self._permutes or tensors.k_scale is not None
        self._inspects = config.check_inputs or config.log == "debug"
        self._config = config
        self.call, viewed, selection = select(tensors, options, config)
        # The GPU that must be current, where there is more than one.
        self.gpu = tensors.q.device.index if tensors.q.is_cuda and _gpu_count() > 1 else None
        self._may_fall_back = selection.may_fall_back
        shape = (*tensors.q.shape[:-1], self.call.value_dim)
        self._out_strides = dense_strides(tensors.q, shape) if self._permutes else self.call.out_strides
        while True:
            self._chosen, self._refused = selection.choose()
            self.backend = self._chosen.name
            try:
                self._plan = make_plan(_registry.load(self.backend), self.call, viewed)
                break
            except Exception as error:
                if not self.survives(error):
                    raise
        self._counters = _stats.counters(self.backend)

    def survives(self, error: Exception) -> bool:
        """Record the backend's failure, and tell whether another backend should get the call."""
        if _faults.is_fatal(error):
            return False
        _faults.record(self.backend, self.call.kind, error, fall_back=self._may_fall_back)
        if self._may_fall_back:
            _routes.clear()
        return self._may_fall_back

    def forward(self, tensors: Tensors) -> Results | None:
        """Return the output, the LSE and what the backend saves; None if another backend must try."""
        if self._views:
            tensors = canonical(tensors, self._options)
        if self._inspects:
            self._inspect(tensors)
        try:
            out, lse, saved = self._plan.forward(tensors)
        except Exception as error:
            if self.survives(error):
                return None
            raise
        self._counters.calls += 1
        if self._permutes:
            out = from_canonical(out, self._packed, self._options.layout)
            if self._packed and lse is not None:
                lse = lse[0]
        if out.stride() != self._out_strides:
            out = with_strides(out, self._out_strides)
        return out, lse, saved

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        if not self.call.training:
            raise UnsupportedError(INFERENCE_ONLY)
        packed, layout = self._packed, self._options.layout
        if packed:
            lse, d_lse = lse[None], None if d_lse is None else d_lse[None]
        out, d_out = to_canonical(out, packed, layout), to_canonical(d_out, packed, layout)
        try:
            grads = self._plan.backward(canonical(tensors, self._options), out, lse, saved, d_out, d_lse)
        except Exception as error:
            if not _faults.is_fatal(error):
                _faults.record(self.backend, self.call.kind, error, fall_back=False)
            raise
        d_q, d_k, d_v = (from_canonical(grad, packed, layout) for grad in grads[:3])
        return Gradients(d_q, d_k, d_v, _like(grads.bias, tensors.bias), _like(grads.sinks, tensors.sinks))

    def _inspect(self, tensors: Tensors) -> None:
        if self._config.check_inputs:
            check_index_values(tensors, self._options)
        for candidate in self._refused:
            _log.debug(candidate.name, "passed over: %s", "; ".join(candidate.reasons))
        _log.debug(self.backend, "serves %s", self.call)


INFERENCE_ONLY = "attention() with block_table, k_scale or v_scale is for inference only and has no gradient"


def _require_storage(tensors: Tensors) -> None:
    """Kernels read tensors by address. A subclass that wraps others has none, and would count as absent."""
    for name, tensor in zip(Tensors._fields, tensors, strict=True):
        if isinstance(tensor, Tensor) and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            reject(name, type(tensor).__name__, "a plain tensor, as q, k and v are")


def _like(grad: Tensor | None, source: Tensor | None) -> Tensor | None:
    return None if grad is None or source is None else grad.to(source.dtype)


def find_route(tensors: Tensors, options: Options, settings: int) -> Route:
    """Return the route for these arguments under the numbered settings. The key is all that a plan fixes."""
    try:
        # One flat tuple, with nothing for absent tensors, is the cheapest key to build, hash and compare.
        key: tuple[object, ...] = (settings, _deterministic_algorithms(), options)
        position = 0
        for t in tensors:
            position += 1  # noqa: SIM113 (enumerate is slower)
            if t is not None:
                key += position, type(t), t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & _LOW_BITS
        route = _routes.get(key)
    except (AttributeError, TypeError, RuntimeError):
        validate(tensors, options)  # It names the argument that has no shape or no hash.
        raise
    if route is None:
        with torch.cuda.device_of(tensors.q):
            route = Route(tensors, options, _settings.config_number(settings))
        # Dropping a route may destroy a library's plan, which a graph capture does not survive.
        if len(_routes) >= MAX_ROUTES and not (
            tensors.q.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            _routes.clear()
        _routes[key] = route
    return route


def run_forward(tensors: Tensors, options: Options, settings: int) -> tuple[Route, Results]:
    """Run a call on the first backend that works, on the tensors' own GPU."""
    while True:
        route = find_route(tensors, options, settings)
        if route.gpu is None or route.gpu == torch._C._cuda_getDevice():
            results = route.forward(tensors)
        else:
            with torch.cuda.device(route.gpu):
                results = route.forward(tensors)
        if results is not None:
            return route, results
