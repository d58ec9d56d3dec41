"""The backward pass for wide heads, which stores P and dS for a strip of keys at a time."""

import itertools

from torch import Tensor

from .._core import Blank, Call, Tensors
from ..jit.compiler import Defines, Variant
from ..kernels import abi
from ..kernels.params import ceil_div, round_up
from ..kernels.passes import Kernels
from ..kernels.schedule import MIB, count_tiles, key_schedule, split_groups
from .sizes import ELEMENT_BYTES, ROW_TERM_BYTES, WIDEST_HEAD
from .wide.scope import is_wide

_TILE, _SLAB_DEPTH, _THREADS, _MOST_STAGES = 128, 64, 256, 5
_TILE_BYTES = ELEMENT_BYTES * _TILE * _TILE
_WEIGHT_BYTES = 2 * _TILE_BYTES  # P and dS.
# A strip takes this much scratch space, unless that leaves it too few tiles of keys to fill the GPU. Each of
# those makes about four blocks.
_STRIP_BYTES, _LEAST_WAVES = 256 * MIB, 0.25
# A block of scores.cu takes up to so many tiles, while that leaves enough blocks to even out their lengths.
_MOST_STEPS, _SCORE_WAVES = 8, 4
SHORT = _TILE // 2
# Every sequence gets the scratch space of the longest, so strips of far shorter ones hold too little work.
_MOST_UNEVEN = 12


def objection(call: Call, t: Tensors) -> str | None:
    if not is_wide(call):
        return f"is for head dims over {WIDEST_HEAD}"
    if "bias_grad" in call.features:
        return "gives a bias no gradient"
    queries, keys = (x.shape[0] * x.shape[2] / call.batch for x in (t.q, t.k))
    if min(queries, keys) <= SHORT:
        return "would leave most of each tile empty"
    if _reach(call) * _TILE > _MOST_UNEVEN * queries:
        return "is slower where most sequences are far shorter than max_seqlen_q"
    return None


def _reach(call: Call) -> int:
    """Return the most tiles of queries that see one tile of keys."""
    tiles = ceil_div(call.q_len, _TILE)
    if call.left is None or call.right is None:
        return tiles
    return min(tiles, ceil_div(call.left + call.right + _TILE, _TILE) + 1)


def _even_runs(total: int, most: int) -> list[tuple[int, int]]:
    """Return the start and the length of each of the fewest runs that are no longer than `most`."""
    length = ceil_div(total, ceil_div(total, most))
    return [(first, min(length, total - first)) for first in range(0, total, length)]


class Strips:
    queries = keys = _TILE
    takes_turns = False

    def __init__(self, call: Call, t: Tensors) -> None:
        self._call = call
        # The columns of a gradient that one block makes.
        self.depth_multiple = round_up(ceil_div(max(call.head_dim, call.value_dim), 2), _SLAB_DEPTH)
        key_parts, value_parts = (
            ceil_div(dim, self.depth_multiple) for dim in (call.head_dim, call.value_dim)
        )
        rows, multiprocessors = t.q.shape[0], call.device.multiprocessors
        key_tiles, reach = count_tiles(call, t.k, _TILE), _reach(call)

        # Splitting a group shortens the walks, so that more tiles of keys fit in a strip.
        all_bytes = rows * call.heads * key_tiles * reach * _WEIGHT_BYTES
        heads = split_groups(call, t, _TILE, max(all_bytes / _STRIP_BYTES, 1) * _LEAST_WAVES)
        self.schedule = key_schedule(call, t, _TILE, heads)
        steps = call.heads // heads * reach
        fitting = max(_STRIP_BYTES // (steps * _WEIGHT_BYTES), int(_LEAST_WAVES * multiprocessors), 1)
        by_stream = _even_runs(rows * heads, max(fitting // key_tiles, 1))
        by_slot = _even_runs(key_tiles, fitting)
        self._strips = list(itertools.product(by_stream, by_slot))
        widest = by_stream[0][1] * by_slot[0][1]
        self._weights = Blank.contiguous((widest, steps, 2, _TILE, _TILE), call.dtype, call.torch_device)

        wanted = max(ceil_div(steps, _MOST_STEPS), ceil_div(_SCORE_WAVES * multiprocessors, widest))
        self._sharers = min(wanted, steps)
        self._key_blocks = key_parts + value_parts
        self._query_blocks = call.heads // heads * count_tiles(call, t.q, _TILE) * key_parts
        self._pack = abi.packer("StripArguments", reach=reach, blocks_per_tile=self._sharers)

    def variants(self, shared: Defines) -> dict[str, Variant]:
        # Beside its ring, scores.cu has a tile to write through, and the terms of its queries.
        return {
            "scores": self._variant("scores", _TILE, _TILE_BYTES + _TILE * ROW_TERM_BYTES, shared),
            "products": self._variant("products", self.depth_multiple, 0, shared),
        }

    def _variant(self, name: str, columns: int, other_bytes: int, shared: Defines) -> Variant:
        device, stage = self._call.device, ELEMENT_BYTES * (_TILE + columns) * _SLAB_DEPTH
        stages = min((device.shared_memory - other_bytes) // stage, _MOST_STAGES)
        wgmma = device.arch == device.real_arch == 90
        defines = (*shared, ("STAGES", stages), ("WGMMA", wgmma))
        shared_bytes = stages * stage + other_bytes
        return Variant(
            f"strips/{name}.cu", _THREADS, shared_bytes, defines, starts_early=True, arch_specific=wgmma
        )

    def launch(self, loaded: Kernels, t: Tensors, d_out: Tensor, arguments: bytes) -> None:
        weights = self._weights.new()
        for (first_batch_head, streams), (first_slot, slots) in self._strips:
            strip = self._pack(arguments, weights.data_ptr(), first_batch_head, streams, first_slot, slots)
            loaded["scores"].launch(streams * slots * self._sharers, strip)
            loaded["products"].launch(streams * (slots * self._key_blocks + self._query_blocks), strip)
