"""Which family of kernels serves a call: the first in its table that has no objection."""

import functools
from collections.abc import Callable

from .._core import Call, Tensors
from ..kernels.combine import RAGGED
from ..kernels.families import Family
from ..kernels.passes import BackwardPass, ForwardPass
from ..kernels.split import MAX_QUERIES
from . import decode, strips
from .backward import Backward
from .eight_bit import EightBitForward
from .short import backward as short_backward
from .short import scope as short_scope
from .short.forward import ShortForward
from .sizes import WIDEST_HEAD, WIDEST_VALUE
from .sm80.backward import Sm80KeyPass
from .sm80.forward import Sm80Forward
from .sm90 import few_queries, scope
from .sm90.backward import Sm90KeyPass
from .sm90.forward import Sm90Forward
from .sm90.widened import sm90_forward
from .wide import scope as wide
from .wide.forward import wide_pass
from .wide.tiles import mma_tile, wgmma_tile

_Objection = Callable[[Call, Tensors], str | None]
_TOO_WIDE = f"takes head dims up to {WIDEST_HEAD}"


def _against_sm90_forward(call: Call, t: Tensors) -> str | None:
    if reason := scope.unable(call, t):
        return reason
    if wide.is_wide(call):
        return _against_wide_heads_on_sm90(call, t)
    tile_heads = few_queries.share_work(call, t).heads
    if decode.objection(call, t):
        return scope.too_small_for_dropout(call) or (scope.too_short(call) if tile_heads == 1 else None)
    # Either kernel is bound by its reads of the keys.
    decode_reads = call.batch * decode.tiles_of_group(call)
    if scope.copies_rows(t) and (call.q_len <= MAX_QUERIES or decode_reads <= call.batch):
        return "can't bring these keys through the TMA"
    if call.q_len > MAX_QUERIES:
        return None
    if few_queries.tiles_of_key_head(call, tile_heads) >= decode_reads:
        return "would read the keys as often as the decoding kernel"
    return None if RAGGED.isdisjoint(call.features) else "does not balance rows of unequal length"


def _against_wide_heads_on_sm90(call: Call, t: Tensors) -> str | None:
    if call.head_dim > WIDEST_VALUE:
        return f"takes head dims up to {WIDEST_VALUE}"
    if scope.copies_rows(t):
        return "can't bring these keys through the TMA"
    return f"is for over {MAX_QUERIES} queries at these head dims" if call.q_len <= MAX_QUERIES else None


def _against_sm80_forward(call: Call, t: Tensors) -> str | None:
    return _TOO_WIDE if wide.is_wide(call) else None


def _against_sm90_backward(call: Call, t: Tensors) -> str | None:
    return scope.unable(call, t) or (_TOO_WIDE if wide.is_wide(call) else scope.too_short(call))


def _ordinary(objection: _Objection) -> _Objection:
    return lambda call, t: wide.against_others(call) or objection(call, t)


FORWARD: list[Family[ForwardPass]] = [
    Family("short/forward", ShortForward, _ordinary(short_scope.against_forward)),
    Family("sm90/forward", sm90_forward, _ordinary(_against_sm90_forward)),
    Family("decode/split_kv", decode.decode_pass, _ordinary(decode.objection)),
    Family("sm80/forward", Sm80Forward, _ordinary(_against_sm80_forward)),
    Family("wide/wgmma", functools.partial(wide_pass, wgmma_tile), wide.against_wgmma),
    Family("wide/mma", functools.partial(wide_pass, mma_tile)),
]
EIGHT_BIT: list[Family[ForwardPass]] = [
    Family("sm90/forward", functools.partial(EightBitForward, Sm90Forward), scope.unable),
    Family("sm80/forward", functools.partial(EightBitForward, Sm80Forward)),
]
BACKWARD: list[Family[BackwardPass]] = [
    Family("short/backward", short_backward.by_queries, short_scope.against_backward),
    Family("short/backward_by_keys", short_backward.by_keys, short_scope.against_by_keys),
    Family("sm90/backward", lambda call, t: Backward(call, t, Sm90KeyPass(call, t)), _against_sm90_backward),
    Family("strips/products", lambda call, t: Backward(call, t, strips.Strips(call, t)), strips.objection),
    Family("sm80/backward", lambda call, t: Backward(call, t, Sm80KeyPass(call, t))),
]
