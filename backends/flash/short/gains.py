"""The kinds of call on which the kernels for short sequences beat flash's others, as timed on an H100."""

from ..._core import Call
from ...kernels.split import MAX_QUERIES
from .blocks import LENGTHS, padded_length

# Longer sequences fill most of the other families' tiles.
_WELL_UNDER_A_TILE = 80
_WIDEST, _NARROW = 128, 64
# Past that length, a block with fewer rows than these works mostly on padding.
_FEWEST_QUERIES, _FEWEST_ROWS_BY_KEYS = 48, 72
# At the greatest length a multiprocessor holds one block, and a last turn that is half empty costs the gain.
_FEWEST_TURNS = 2
# With these, the forward pass's largest blocks start sooner than Hopper's kernel, but fall behind it in time.
_COSTLY_WHEN_LARGEST, _MANY_TURNS = frozenset({"gqa", "mask", "alibi"}), 4


def against_forward(call: Call) -> str | None:
    if padded_length(call) > _WELL_UNDER_A_TILE or _widest(call) > _WIDEST:
        return f"is faster only for lengths up to {_WELL_UNDER_A_TILE} and head dims up to {_WIDEST}"
    if call.batch * call.heads < call.device.multiprocessors:
        return "saves too little on so few sequences to be worth compiling"
    whole_sequence = 1 < call.q_len == call.kv_len and (call.training or "causal" not in call.features)
    if call.q_len <= MAX_QUERIES and not whole_sequence:
        return "would need another kernel as a cache grows"
    if "gqa" in call.features and max(2 * call.q_len, LENGTHS[1]) <= padded_length(call):
        return "can't fill its tile with the heads of a group"
    largest = padded_length(call) == _WELL_UNDER_A_TILE and _widest(call) > _NARROW
    many = call.batch * call.heads > _MANY_TURNS * call.device.multiprocessors
    if largest and many and (costly := sorted(call.features & _COSTLY_WHEN_LARGEST)):
        return f"is no faster at this size with {' or '.join(costly)}"
    return None


def against_backward(call: Call) -> str | None:
    if padded_length(call) <= _WELL_UNDER_A_TILE:
        return None
    return _against_long(call, _WIDEST, call.q_len, _FEWEST_QUERIES)


def against_by_keys(call: Call) -> str | None:
    if reason := _against_long(call, _NARROW, min(call.q_len, call.kv_len), _FEWEST_ROWS_BY_KEYS):
        return reason
    few = call.batch * call.heads < _FEWEST_TURNS * call.device.multiprocessors
    return "is no faster on so few sequences" if few and padded_length(call) == LENGTHS[-1] else None


def _against_long(call: Call, widest: int, rows: int, fewest_rows: int) -> str | None:
    if _widest(call) > widest:
        return f"is chosen at this length only for head dims up to {widest}"
    return "would work mostly on padding" if rows < fewest_rows else None


def _widest(call: Call) -> int:
    return max(call.head_dim, call.value_dim)
