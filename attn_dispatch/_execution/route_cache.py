"""The routes that have been made, and finding the one for a call."""

import contextlib
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._contract.arguments import FIRST_CAPTURED, Options, Tensors
from .._contract.call import coarse_prefix
from .._contract.errors import UnsupportedError
from .._contract.validation import validate
from .._selection import faults, registry
from .._selection.settings import config_number
from .route import LOW_BITS, Route, Sizes

_MOST_ROUTES = 2048
# A resized route is cheap to make again. Keeping only the latest also spares the garbage collector, which
# would otherwise run again and again while lengths keep changing.
_MOST_RESIZED = 256
_PLACES, _ALL_PLACES = range(3, FIRST_CAPTURED), range(3, len(Tensors._fields))
LENGTHS = {name: Options._fields.index(name) for name in ("q_offset", "max_seqlen_q", "max_seqlen_k")}
_other_options = operator.itemgetter(*[i for i, name in enumerate(Options._fields) if name not in LENGTHS])

_routes: dict[object, Route] = {}
as_given: dict[object, Route] = {}  # The same routes, by attend()'s keys.
_latest: dict[object, Route] = {}  # By all of a call's key but its lengths.
_resized: deque[tuple[dict[object, Route], object]] = deque()  # Where such routes are kept, oldest first.


def forget_routes() -> None:
    _routes.clear()
    as_given.clear()
    _latest.clear()


def _keep(cache: dict[object, Route], key: object, route: Route) -> None:
    if route.is_resized:
        _resized.append((cache, key))
        if len(_resized) > _MOST_RESIZED:
            oldest, its_key = _resized.popleft()
            oldest.pop(its_key, None)
    # Dropping a route may destroy a library's plan, which a graph capture does not survive.
    elif len(cache) >= _MOST_ROUTES and not (
        route.call.torch_device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    ):
        for full in (cache, as_given, _latest):
            full.clear()
    cache[key] = route


registry.on_change.append(forget_routes)
faults.on_set_aside.append(forget_routes)


def facts(t: Tensor) -> tuple[Any, ...]:
    """Return all that a route may depend on in a tensor. A lazy zero has no address."""
    alignment = address & LOW_BITS if (address := t.data_ptr()) else None
    return t.shape, t.stride(), t.dtype, t.device, alignment, t.is_neg()


def find_route(tensors: Tensors, options: Options, settings: int) -> Route:
    """Return the route for gathered arguments under the numbered settings."""
    try:
        q, k, v = facts(tensors.q), facts(tensors.k), facts(tensors.v)
        rest: tuple[object, ...] = (settings, torch._C._get_deterministic_algorithms())
        for place in _PLACES if tensors.captured_0 is None else _ALL_PLACES:
            if (tensor := tensors[place]) is not None:
                rest += place, type(tensor), facts(tensor)
        route = _routes.get(key := (options, q, k, v, rest))
    except (AttributeError, TypeError, RuntimeError):
        validate(tensors, options)  # It names the argument that has no shape or no hash.
        raise
    if route:
        return route
    if options.shared_prefix and (coarse := _with_coarse_prefix(tensors, options, settings)) != options:
        return find_route(tensors, coarse, settings)

    # Each step of decoding, serving or padding-free training comes here, so first try to resize a route.
    sizes = (*q[:2], *k[:2], *v[:2])
    given = options.q_offset is None, options.max_seqlen_q is None, options.max_seqlen_k is None
    stem = _stem(sizes, (_other_options(options), given, q[2:], k[2:], v[2:], rest), options.layout)
    earlier = _latest.get(stem)
    route = earlier and earlier.resized(tensors, options, sizes)
    if route is None:
        with torch.cuda.device_of(tensors.q), torch.no_grad(), torch._C._DisableAutocast():
            route = Route(tensors, options, settings, find_route)
    _keep(_routes, key, route)
    _latest[stem] = route
    return route


def resized_as_given(
    key: object, sizes: Sizes, rest: object, tensors: Sequence[Tensor | None], given: Mapping[str, Any]
) -> Route | None:
    """Resize a route for attend()'s arguments as they were given, which spares gathering them."""
    earlier = _latest.get(_stem(sizes, rest, given.get("layout")))
    if earlier is None:
        return None
    options = [*earlier.options]
    for name, place in LENGTHS.items():
        if type(given.get(name)) is int:
            options[place] = given[name]
    if route := earlier.resized(tuple.__new__(Tensors, tensors), tuple.__new__(Options, options), sizes):
        _keep(as_given, key, route)
    return route


def keep_as_given(key: object, sizes: Sizes, rest: object, route: Route) -> None:
    _keep(as_given, key, route)
    if not route.options.dropout_p:  # The arguments as given lack its seed.
        _latest[_stem(sizes, rest, route.options.layout)] = route


def _stem(sizes: Sizes, rest: object, layout: object) -> object:
    """Return a key without its lengths. It tells one query from more, since that needs no causal mask."""
    q, k, v, heads = sizes[0], sizes[2], sizes[4], 2 if layout == "bshd" else 1
    shapes = [(x[0], x[heads], x[3]) if len(x) == 4 else (*x,)[1:] for x in (q, k, v)]
    return (*shapes, len(q), len(k), len(v), len(q) == 4 and q[3 - heads] == 1, rest)


def _with_coarse_prefix(tensors: Tensors, options: Options, settings: int) -> Options:
    """Let nearby values share a route, unless an error or `check_inputs` needs the very one."""
    keys = options.shared_prefix
    if (
        type(keys) is not int
        or keys < 0
        or tensors.block_table is None
        or config_number(settings).check_inputs
    ):
        return options
    return options._replace(shared_prefix=coarse_prefix(keys))


def route_of(tensors: Tensors, options: Options, settings: int, backend: str) -> Route:
    """Return a route for the backward pass, to the backend that ran the forward pass."""
    # Forcing comes second: it would plan again, and it lifts `no_flash_attn` inside other libraries.
    with contextlib.suppress(UnsupportedError):
        route = find_route(tensors, options, settings)
        if route.backend == backend:
            return route
    return find_route(tensors, options._replace(backend=backend), settings)
