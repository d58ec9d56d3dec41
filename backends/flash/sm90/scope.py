"""Which calls Hopper's kernels can serve, and which suit them."""

from ..._core import Call, Tensors
from ...jit.tensor_map import MAX_STRIDE_BYTES, SWIZZLE_ROWS
from ...kernels.params import ceil_div
from ..sizes import ELEMENT_BYTES

_SHORT_QUERIES, _SHORT_KEYS, _SHORT_HEAD_DIM = 64, 320, 64
_TILE_QUERIES, _DROPOUT_KEYS, _DROPOUT_HEAD_DIM = 128, 512, 128


def unable(call: Call, t: Tensors) -> str | None:
    if not call.device.arch == call.device.real_arch == 90:
        return "runs on sm_90 alone"
    if ELEMENT_BYTES * max(*t.q.stride(), *t.k.stride(), *t.v.stride()) > MAX_STRIDE_BYTES:
        return "takes strides under 2**40 bytes"
    return None


def copies_rows(t: Tensors) -> bool:
    """Tell whether threads must copy the keys. The TMA copies only whole boxes, as they are stored."""
    return t.k_scale is not None or (t.block_table is not None and t.k.shape[2] % SWIZZLE_ROWS != 0)


def too_short(call: Call) -> str | None:
    """For such calls, mma.sync's many small blocks are faster."""
    short = call.q_len <= _SHORT_QUERIES and call.kv_len <= _SHORT_KEYS
    narrow = max(call.head_dim, call.value_dim) <= _SHORT_HEAD_DIM
    return "would leave most of each tile empty" if short and narrow else None


def too_small_for_dropout(call: Call) -> str | None:
    """Where the forward pass is one short wave, mma.sync's smaller blocks finish first."""
    one_wave = call.batch * call.heads * ceil_div(call.q_len, _TILE_QUERIES) <= call.device.multiprocessors
    small = call.kv_len <= _DROPOUT_KEYS and max(call.head_dim, call.value_dim) <= _DROPOUT_HEAD_DIM
    return "is slower with dropout on so small a call" if call.dropout_p and one_wave and small else None
