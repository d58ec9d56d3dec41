"""The forward pass for few queries."""

from typing import NamedTuple

from attn_dispatch._arguments import Tensors
from attn_dispatch._call import Call

from ..runtime.kernels import Variant
from ..runtime.params import round_up, variant_defines
from ..runtime.split import MAX_QUERIES, SplitForward
from .tiles import WIDEST_HEAD, blocks_that_fit


class DecodeTile(NamedTuple):
    rows: int
    keys: int  # That a warp takes at a time.
    warps: int
    stages: int
    resident: int  # The most blocks on a multiprocessor.

    def shared_bytes(self, call: Call, element_bytes: int) -> int:
        depth, value_depth = (round_up(dim * element_bytes, 32) for dim in (call.head_dim, call.value_dim))
        scales = 8 if element_bytes == 1 else 0
        ring = self.stages * self.keys * (depth + value_depth + scales)
        result = self.rows * 4 * (value_depth // element_bytes + 10)
        return self.warps * max(ring, result)


def serves(call: Call) -> bool:
    return call.q_len <= MAX_QUERIES and not call.dropout_p and max(call.head_dim, call.value_dim) <= WIDEST_HEAD


def decode_tile(call: Call, element_bytes: int) -> DecodeTile:
    """Give each warp stages of about 8 KB: with 8 warps on a multiprocessor, enough to cover memory's latency."""
    row_bytes = (call.head_dim + call.value_dim) * element_bytes
    many_rows = call.q_len * call.heads // call.kv_heads > 16 and max(call.head_dim, call.value_dim) <= 128
    tile = DecodeTile(32 if many_rows else 16, 32 if row_bytes <= 256 else 16, warps=4, stages=3, resident=2)
    for smaller in (tile, tile._replace(stages=2), tile._replace(stages=2, warps=2)):
        if blocks_that_fit(smaller.shared_bytes(call, element_bytes), call) >= (2 if smaller is tile else 1):
            break
    return smaller


def decode_pass(call: Call, t: Tensors) -> SplitForward:
    tile = decode_tile(call, t.k.element_size())
    shared_bytes = tile.shared_bytes(call, t.k.element_size())
    resident = min(tile.resident, blocks_that_fit(shared_bytes, call))
    defines = variant_defines(call, t)
    own = (("BLOCK_ROWS", tile.rows), ("TILE_KEYS", tile.keys), ("STAGES", tile.stages), ("RESIDENT_BLOCKS", resident))
    kernel = Variant("flash/decode.cu", 32 * tile.warps, shared_bytes, defines + own, starts_early=True)
    least_keys = 2 * tile.warps * tile.keys
    return SplitForward(call, t, kernel, defines, tile_rows=tile.rows, resident=resident, least_keys=least_keys)
