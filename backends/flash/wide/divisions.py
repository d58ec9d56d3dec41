"""The three ways in which the wide kernels' blocks share a call, as in csrc/wide/work.cuh."""

import dataclasses
from collections.abc import Iterator

from ..._core import Call, Tensors
from ...kernels import abi
from ...kernels.occupancy import FLOAT_BYTES
from ...kernels.params import MAX_DECODED_QUERIES, address, ceil_div, list_packer, listed_keys
from ...kernels.schedule import MIB
from ...kernels.split_kv import Geometry, Partials, Split, combine_runs, keys_in_reach, splits
from .tiles import FIXED_SPLIT_KEYS, can_share_prefix, prefix_pays

# Under `batch_invariant`, this many waves of blocks even out rows of unequal length.
_WAVES = 4
# Every row has room for the most splits of any, and every packed sequence for the most queries of any.
_MOST_WORKSPACE_BYTES = 256 * MIB


class ByLengths:
    """With few queries, blocks split the keys by the lengths on the device, as in decoding."""

    @staticmethod
    def splits(call: Call, t: Tensors, kernel: Geometry) -> Iterator[Split]:
        return splits(call, kernel, may_fuse=False)

    def __init__(self, call: Call, t: Tensors, kernel: Geometry, split: Split) -> None:
        self.partials = Partials(call, split, kernel)
        self.blocks = self.partials.blocks

    def arguments(self, t: Tensors, common: bytes) -> tuple[bytes, bytes]:
        """Return those of the main kernel and of the combine kernel, given the `SplitArguments`."""
        return common, common


class ByPrefix(ByLengths):
    """One wave of blocks splits the rows' own keys, and another the prefix, in tiles of several sequences."""

    @staticmethod
    def splits(call: Call, t: Tensors, kernel: Geometry) -> Iterator[Split]:
        return ByLengths.splits(dataclasses.replace(call, kv_len=call.kv_len - call.shared_prefix), t, kernel)

    def __init__(self, call: Call, t: Tensors, kernel: Geometry, split: Split) -> None:
        tiles = call.kv_heads * ceil_div(call.out_shape[0] * call.out_shape[2] * call.group, kernel.rows)
        slots = call.device.multiprocessors * kernel.blocks_per_sm
        count = min(slots // tiles, call.shared_prefix // kernel.min_keys) or 1
        self.partials = Partials(call, split, kernel, prefix_splits=count)
        self.blocks = self.partials.blocks + tiles * count
        self._pack = abi.packer(
            "PrefixArguments",
            keys=call.shared_prefix,
            num_splits=count,
            first_split=self.partials.own_splits,
            first_block=self.partials.blocks,
        )

    def arguments(self, t: Tensors, common: bytes) -> tuple[bytes, bytes]:
        return (packed := self._pack(common)), packed


class ByTiles(ByLengths):
    """Each tile of rows has a block, or `num_splits` of them if the tiles are too few to fill the GPU."""

    @staticmethod
    def splits(call: Call, t: Tensors, kernel: Geometry) -> Iterator[Split]:
        slots = call.device.multiprocessors * kernel.blocks_per_sm
        tiles = call.out_shape[0] * call.kv_heads * _tiles(call, kernel.rows)
        most = _MOST_WORKSPACE_BYTES // (call.batch * call.heads * call.q_len * call.value_dim * FLOAT_BYTES)
        if "batch_invariant" not in call.features:
            count, runs = (
                min(slots // tiles, _keys(call, t) // kernel.min_keys, most) or 1,
                combine_runs(call),
            )
        elif _fixed_splits(call, t) > most or (call.q_len > MAX_DECODED_QUERIES and 2 * tiles > slots):
            count, runs = 1, (1,)
        else:
            count, runs = min(_fixed_splits(call, t), ceil_div(_WAVES * slots, tiles)), (1,)
        # With one split, the kernel itself writes the zeros of tokens that belong to no sequence.
        return (
            Split(n, fused_combine=n == 1, combine_runs=r) for n in dict.fromkeys([count, 1]) for r in runs
        )

    def __init__(self, call: Call, t: Tensors, kernel: Geometry, split: Split) -> None:
        tiles, self._invariant = _tiles(call, kernel.rows), "batch_invariant" in call.features
        self.blocks = call.out_shape[0] * call.kv_heads * tiles * split.num_splits
        self._pack = abi.packer("TiledArguments", tiles=tiles, blocks_per_tile=split.num_splits)
        if self._invariant and split.num_splits > 1:  # A block saves each of its splits separately.
            split = split._replace(num_splits=_fixed_splits(call, t))
        self.partials = Partials(call, split, in_order=self._invariant)
        self._pack_lists = list_packer(t.kv_indices)

    def arguments(self, t: Tensors, common: bytes) -> tuple[bytes, bytes]:
        packed = self._pack(common, self._pack_lists(address(t.kv_indices)))
        return packed, packed if self._invariant else common


# In the order of WorkDivision in csrc/wide/work_tile.cuh.
DIVISIONS = {"lengths": ByLengths, "tiles": ByTiles, "prefix": ByPrefix}


def divisions(call: Call) -> list[str]:
    """List the ways in which a call can be shared, the best first."""
    if not call.features.isdisjoint({"kv_indices", "batch_invariant"}) or call.q_len > MAX_DECODED_QUERIES:
        return ["tiles"]
    return ["prefix", "lengths"] if prefix_pays(call) else ["lengths"] + ["prefix"] * can_share_prefix(call)


def _keys(call: Call, t: Tensors) -> int:
    return keys_in_reach(call, call.q_len) if t.kv_indices is None else listed_keys(call, t)


def _fixed_splits(call: Call, t: Tensors) -> int:
    begins_inside_one = t.kv_indices is None and _keys(call, t) < call.kv_len
    return ceil_div(_keys(call, t), FIXED_SPLIT_KEYS) + begins_inside_one


def _tiles(call: Call, tile_rows: int) -> int:
    """Return the tiles of one key head, in one row of the batch or in all packed sequences."""
    tokens = call.out_shape[2]
    if "kv_indices" in call.features:
        return tokens * ceil_div(call.group, tile_rows)
    if "packed" in call.features:
        return tokens * call.group // tile_rows + call.batch + 2
    return ceil_div(tokens * call.group, tile_rows)
