"""A backward pass from the caller's output and LSE, which may cover more keys than the pass is given.

It is an operator, so that compiled graphs can hold it. No forward pass runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._contract.call import accumulator_dtype
from ..._contract.errors import UnsupportedError
from ..._contract.layout import dense_strides, empty_dense, materialized, with_strides
from ..._contract.symbolic import differ
from ..._contract.validation import reject, require_own_places, validate
from ..._execution.gather import gather
from ..._execution.route_cache import find_route
from ..._selection.settings import active_number
from ..._torch.library import define_operator
from ..._torch.schema import SCHEMA, known_options, pack, unpack
from ...compat._autocast import HALVES, acceptable, under_autocast
from ...compat._flash_attn import described


def direct_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    given: dict[str, Any],
    accepted: tuple[torch.dtype, ...] = HALVES,
) -> list[Tensor]:
    """Return the gradients of q, k and v, which are "bshd" or packed. Grad mode must be off."""
    if given.get("dropout_p"):
        raise UnsupportedError("dropout in a backward pass that is called directly: its mask was not kept")
    if under_autocast(q):
        q, k, v = acceptable(q, k, v, accepted)
        with torch.autocast(q.device.type, enabled=False):
            return direct_backward(q, k, v, d_out, out, lse, given)
    tensors, options = gather(q, k, v, given)
    validate(tensors, options)
    check_results(q, v, d_out, out, lse)
    # A query that sees no key has an LSE of -inf here and +inf in flash-attn. Any finite one serves.
    lse = lse.to(accumulator_dtype(q.dtype)).nan_to_num(torch.nan, 0.0, 0.0)
    d_q, d_k, d_v = torch.ops.attn_dispatch.direct_backward(
        d_out.to(q.dtype), out.to(q.dtype), lse, *pack(tensors, options)
    )
    return [d_q, d_k.sum_to_size(k.shape), d_v.sum_to_size(v.shape)]  # One row of keys may serve all.


def check_results(q: Tensor, v: Tensor, d_out: Tensor, out: Tensor, lse: Tensor) -> None:
    for name, tensor in (("dout", d_out), ("out", out)):
        check_shape(name, tensor, (*q.shape[:-1], v.shape[-1]))
    check_shape("softmax_lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]))
    if any(x.device != q.device for x in (d_out, out, lse)):
        reject("dout, out, softmax_lse", "one on another device", f"tensors on q's device, {q.device}")


def written(name: str, target: Tensor | None, result: Tensor) -> Tensor:
    """Copy a result into the caller's tensor, if there is one."""
    if target is None:
        return result
    check_shape(name, target, result.shape)
    require_own_places(name, target)
    return target.copy_(result)


def check_shape(name: str, tensor: object, shape: Sequence[int]) -> None:
    if not isinstance(tensor, Tensor) or differ(tensor.shape, shape):
        reject(name, described(tensor), f"shape {tuple(shape)}")


def _run(d_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    tensors, options = unpack(arguments, known_options)
    check_results(tensors.q, tensors.v, d_out, out, lse)  # A graph may not have known the sizes.
    options = options._replace(needs_grad=True, given_results=True)
    with torch.no_grad(), torch.cuda.device_of(out):
        route = find_route(tensors, options, active_number())
        if not route.backward_reads_output and route.backend != "math":
            route = find_route(tensors, options._replace(backend="math"), route.settings)
        out = with_strides(materialized(out), dense_strides(tensors.q, out.shape))
        grads = route.backward(tensors, out, lse.contiguous(), None, d_out, None)
    pairs = (grads.q, tensors.q), (grads.k, tensors.k), (grads.v, tensors.v)
    return [with_strides(grad, dense_strides(x, x.shape)) for grad, x in pairs]


def _fake(d_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    return [empty_dense(x) for x in arguments[:3]]


define_operator(
    "direct_backward", f"(Tensor d_out, Tensor out, Tensor lse, {SCHEMA}) -> Tensor[]", _run, _fake
)
