"""Which calls the kernels for short sequences can serve. gains.py says which of those they should."""

from ..._core import Call, Tensors
from ..sizes import WIDEST_HEAD
from . import gains
from .blocks import LENGTHS, BiasPlanes, backward_block, bias_planes, by_keys_block, forward_block

_LONGEST_ROW = 128  # Of scores, that a warp holds in registers.
_NOT_SERVED = frozenset({"packed", "paged", "int8", "float8"})
_PROGRAMMED = frozenset({"score_mod", "mask_mod", "block_mask"})
_TOO_LARGE = "can't hold a sequence on one multiprocessor"


def against_forward(call: Call, t: Tensors) -> str | None:
    if reason := _unable(call, _LONGEST_ROW):
        return reason
    return gains.against_forward(call) if forward_block(call, t).resident else _TOO_LARGE


def against_backward(call: Call, t: Tensors) -> str | None:
    if reason := _unable(call, _LONGEST_ROW):
        return reason
    if call.options.given_results:
        return "does not read the output that it is given"
    if "sinks" in call.features:
        return "has no gradient for sinks"
    if t.bias is not None and bias_planes(call, t) == BiasPlanes.BY_BLOCK and t.bias.shape[0] > 1:
        return "sums the gradient of a bias only if the whole batch shares it"
    return gains.against_backward(call) if backward_block(call, t).resident else _TOO_LARGE


def against_by_keys(call: Call, t: Tensors) -> str | None:
    if reason := _unable(call, LENGTHS[-1]):
        return reason
    if max(call.q_len, call.kv_len) <= _LONGEST_ROW:
        return f"takes lengths over {_LONGEST_ROW}"
    if not {"sinks", "bias", "mask"}.isdisjoint(call.features):
        return "takes no sinks, bias or mask"
    return gains.against_by_keys(call) if by_keys_block(call).resident else _TOO_LARGE


def _unable(call: Call, longest: int) -> str | None:
    if max(call.q_len, call.kv_len) > longest or max(call.head_dim, call.value_dim) > WIDEST_HEAD:
        return f"takes lengths up to {longest} and head dims up to {WIDEST_HEAD}"
    if not _NOT_SERVED.isdisjoint(call.features):
        return "takes no packed, paged or 8-bit keys"
    if not _PROGRAMMED.isdisjoint(call.features):
        return "takes no score_mod, mask_mod or block_mask"
    return None
