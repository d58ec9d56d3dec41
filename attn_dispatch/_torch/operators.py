"""The pair of torch.library operators through which compiled, exported and fake calls go.

The backend is chosen inside the operator, when it runs, so one compiled graph serves every length and
follows the settings.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._contract.arguments import Options, Tensors, trained_bits
from .._contract.call import accumulator_dtype, is_inference_only
from .._contract.errors import UnsupportedError
from .._contract.layout import Form, dense_strides, empty_dense, saveable, to_canonical, with_strides
from .._contract.saved import STATISTICS, saved_form
from .._execution.route import INFERENCE_ONLY
from .._execution.route_cache import find_route, route_of
from .._selection.settings import active_number
from .flops import teach_flop_counters
from .library import define_operator
from .schema import (
    FIRST_COUNT,
    NAMES,
    OVERLOADS,
    SAVED,
    SAVED_COUNT,
    differentiable,
    known_options,
    pack,
    unpack,
)
from .token import blank_token, issue_token, read_token, verify_token
from .transforms import gradients


def _statistics_shapes(t: Tensors, options: Options) -> tuple[tuple[int, ...], Form]:
    """Return the LSE's shape, and the saved tensor's shape and strides. Each is empty if nothing reads it."""
    packed = t.cu_seqlens_q is not None
    rows = tuple(to_canonical(t.q, packed, options.layout).shape[:3])
    lse = rows[1:] if packed else rows
    if options.needs_grad:
        return lse, saved_form(rows, t.v.shape[-1], t.q.dtype)
    return lse if options.return_lse else (0,), ((0,), (1,))


@functools.cache
def _placeholders(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the results that inference has no use for. They are empty, so all calls can share them."""
    with torch.inference_mode(False):
        lse = torch.empty(0, dtype=dtype, device=device)
        return lse, lse.clone(), blank_token(lse, 0)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if torch.is_grad_enabled():
        with torch.no_grad():
            return _forward(*arguments)
    tensors, options = unpack(arguments, known_options)
    out, lse, saved, route = find_route(tensors, options, active_number(options.settings)).run(tensors)
    if route.call.needs_lse and lse is None:
        raise UnsupportedError(f"backend {route.backend!r} returned no LSE for a call that needs one")
    dtype = accumulator_dtype(out.dtype)
    no_lse, no_saved, no_token = _placeholders(dtype, out.device)
    if not (options.needs_grad or options.return_lse):
        return out, no_lse, no_saved, no_token
    if lse is None:  # An inference-only call has none even if it is asked for gradients.
        lse = out.new_zeros(_statistics_shapes(tensors, options)[0], dtype=dtype)
    if not options.needs_grad:
        return out, lse.contiguous(), no_saved, no_token
    # A graph expects the same form from every backend.
    if saved is None or (route.own_plan is None and len(saved) == STATISTICS):
        given, saved = saved, out.new_empty_strided(*_statistics_shapes(tensors, options)[1], dtype=dtype)
        saved.zero_()  # Tools that compare a graph's results, such as opcheck, read all of it.
        if given is not None:
            saved[:STATISTICS] = given
    return out, lse.contiguous(), saved, issue_token(out, route.settings, route.backend)


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors, options = unpack(arguments)
    q = tensors.q
    (lse_shape, form), dtype = _statistics_shapes(tensors, options), accumulator_dtype(q.dtype)
    lse, saved = q.new_empty(lse_shape, dtype=dtype), q.new_empty_strided(*form, dtype=dtype)
    return empty_dense(q, tensors.v.shape[-1]), lse, saved, blank_token(q, int(options.needs_grad))


def _backward(
    out: Tensor,
    lse: Tensor,
    saved: Tensor,
    token: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    *arguments: Any,
) -> list[Tensor]:
    tensors, options = unpack(arguments, known_options)
    if is_inference_only(tensors):
        raise UnsupportedError(INFERENCE_ONLY)
    with torch.no_grad(), torch._C._DisableAutocast(), torch.cuda.device_of(tensors.q):
        decision = read_token(token)
        if decision is None:
            settings = active_number(options.settings)
            route = find_route(tensors, options, settings)
            verify_token(token, settings, route.backend)
        else:
            route = route_of(tensors, options, *decision)
        grads = route.backward(tensors, out, lse, saved, d_out, d_lse)
        captured = grads.captured or {}
        return [
            with_strides(
                captured[name] if name in captured else getattr(grads, name),
                dense_strides(tensor, tensor.shape),
            )
            for name, tensor in differentiable(tensors, options).items()
        ]


def _backward_fake(*arguments: Any) -> list[Tensor]:
    return [empty_dense(x) for x in differentiable(*unpack(arguments[SAVED_COUNT:])).values()]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        tensors, traced = unpack(arguments)
        # A graph that was traced without gradients may be trained all the same.
        trains_bias = tensors.bias is not None and tensors.bias.requires_grad
        trained = trained_bits(tensors, lambda tensor: tensor.requires_grad)
        ctx.options, ctx.names = (
            traced._replace(needs_grad=True, needs_bias_grad=trains_bias, trained=trained),
            NAMES[: len(arguments)],
        )
        out, lse, saved, token = _below_autograd(keys, pack(tensors, ctx.options))
        ctx.save_for_backward(*map(saveable, tensors), out, lse, saved, token)
        if not traced.needs_grad:
            lse, saved, token = (
                lse if traced.return_lse else lse.new_empty(0),
                lse.new_empty(0),
                token.new_empty(0),
            )
        ctx.mark_non_differentiable(saved, token)
        ctx.set_materialize_grads(False)
        return out, lse, saved, token

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *unused: Any) -> tuple[Any, ...]:
        *inputs, out, lse, saved, token = ctx.saved_tensors
        d_lse = d_lse if ctx.options.return_lse else None
        grads = gradients(Tensors(*inputs), ctx.options, (out, lse, saved, token), d_out, d_lse)
        return None, *map(grads.get, ctx.names)


_reaches_device: dict[int, bool] = {}  # By key set, on which each operation takes microseconds.


def _below_autograd(keys: torch.DispatchKeySet, arguments: Sequence[Any]) -> Any:
    # With nothing between here and the device, the dispatcher would only convert every argument twice more.
    if _reaches_device.get(keys.raw_repr()):
        return _forward(*arguments)
    below = keys & torch._C._after_autograd_keyset
    devices = torch.DispatchKey.CUDA, torch.DispatchKey.CPU
    _reaches_device[keys.raw_repr()] = below.highestPriorityTypeId() in devices
    forward = torch.ops.attn_dispatch.forward
    with torch._C._AutoDispatchBelowAutograd():
        return (forward.extended if len(arguments) > FIRST_COUNT else forward.default).redispatch(
            below, *arguments
        )


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def _forward_with_autograd(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    # An operator can have no forward-mode rule, and would drop tangents silently.
    if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
        raise UnsupportedError("a compiled or exported attention() has no forward-mode derivative")
    if torch._C._len_torch_dispatch_stack():
        teach_flop_counters()
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments):
        return _Differentiable.apply(keys, *arguments)  # type: ignore[no-untyped-call]
    return _below_autograd(keys, arguments)


_library = torch.library.Library("attn_dispatch", "FRAGMENT")
for _overload, _schema in OVERLOADS.items():
    define_operator(
        f"forward{_overload}", f"({_schema}) -> (Tensor, Tensor, Tensor, Tensor)", _forward, _forward_fake
    )
    define_operator(f"backward{_overload}", f"({SAVED}, {_schema}) -> Tensor[]", _backward, _backward_fake)
    _library.impl(f"forward{_overload}", _forward_with_autograd, "Autograd", with_keyset=True)
