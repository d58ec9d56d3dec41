"""The backward pass for lists of keys (csrc/lists/)."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Call, Gradients, KernelConfig, Tensors
from ..jit.compiler import Variant
from ..jit.tensor_map import PANEL_COLUMNS
from ..kernels import abi
from ..kernels.family import GENERAL, Backward, Kernels, Results, Shapes
from ..kernels.gradients import BackwardLayout
from ..kernels.occupancy import ELEMENT_BYTES, FLOAT_BYTES
from ..kernels.params import DTYPE_CODES, MAX_LENGTH, NO_SCORES, address, ceil_div, round_up, score_strides, variant_defines
from ..kernels.schedule import MIB, key_schedule, query_tiles
from .wide.forward import is_latent, may_be_latent

_WARPS, _WARP_ROWS, _WGMMA_ROWS = 8, 16, 64
_ITEM_HEADS = (16, 32, 64, 128)
# The most heads times queries in an item, without and with wgmma.
_ITEM_ROWS = {False: 128, True: 256}
_MOST_SHARED_ENTRIES = 2**16 - 64  # Where an item has several queries, a position in a list has 16 bits.
_SLICE_COLUMNS = 144, 128  # The most of Q and of dO that a warp holds in registers.
_RINGS = [(32, 3), (32, 2), (16, 3), (16, 2)]  # A tile's keys, and the stages. The first that fits is used.
_LINE_SUMS = 32  # As in key_sums.cuh.
_PREPARED_QUERIES, _HELPER_WARPS = 64, 4
# Fewer blocks run, rather than let their workspace exceed this.
_WORKSPACE_BYTES = 1024 * MIB
EXPERIMENT = {"STAGGER": 0, "CLOCKS": 0}
LAST = []


class ListTile(NamedTuple):
    queries: int  # Of a work item.
    heads: int
    # The rest is about the step that computes dQ.
    wgmma: bool
    rows: int
    slices: int
    keys: int
    stages: int


def _has_wgmma(call: Call) -> bool:
    return call.device.arch == call.device.real_arch == 90


def _tiles(call: Call, queries: int, heads: int, latent: bool) -> Iterator[ListTile]:
    """Yield the ways to compute an item's dQ that fit in shared memory, the likeliest to be fastest first."""
    dims = call.head_dim, call.value_dim
    teams = [(True, _WGMMA_ROWS, 2)] * (_has_wgmma(call) and heads >= _WGMMA_ROWS and dims[0] > PANEL_COLUMNS)
    for slices in (1, 2, 4, 8):
        fits = all(dim <= slices * most for dim, most in zip(dims, _SLICE_COLUMNS, strict=True))
        if fits and queries * heads // _WARP_ROWS * slices >= _WARPS:
            teams.append((False, min(heads, _WARPS // slices * _WARP_ROWS), slices))
    for (wgmma, rows, slices), (keys, stages) in itertools.product(teams, _RINGS):
        widths = [ELEMENT_BYTES * round_up(dim, max(PANEL_COLUMNS, slices * _WARP_ROWS)) for dim in dims]
        ring = stages * keys * (FLOAT_BYTES + (widths[0] if latent else sum(widths)))
        # Beside each squad's ring lie the scores that teams exchange and, for wgmma, Q and dO.
        scores = _WARPS * _WARP_ROWS * keys * FLOAT_BYTES
        others = scores // 2 + rows * sum(widths) if wgmma else 2 * scores * (slices > 1)
        if _WARPS * _WARP_ROWS // (rows * slices) * ring + others <= call.device.shared_memory:
            yield ListTile(queries, heads, wgmma, rows, slices, keys, stages)


class ListBackward(Backward):
    """As in the forward pass, the config of a call that may be latent is that of its latent kernel."""

    name = "lists/backward"
    features = GENERAL - {"score_mod", "captured_grad", "bias_grad"} | {"kv_indices", "batch_invariant"}

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        if call.out_shape[0] * call.kv_heads * call.k_rows > MAX_LENGTH:
            return f"takes up to {MAX_LENGTH} keys, over all rows and heads"
        return None

    @classmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        assert t.kv_indices is not None
        is_shared = "deterministic" not in call.features and t.kv_indices.shape[3] <= _MOST_SHARED_ENTRIES
        for heads in sorted(_ITEM_HEADS, key=lambda heads: (ceil_div(call.group, heads), heads)):
            most = _ITEM_ROWS[_has_wgmma(call)] // heads if is_shared else 1
            for queries in (most >> shift for shift in range(most.bit_length())):
                if any(_tiles(call, queries, heads, False)):
                    for tile in _tiles(call, queries, heads, may_be_latent(call)):
                        yield KernelConfig(cls.name, tile)

    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None:
        lists, tile = t.kv_indices, config.tile
        assert lists is not None
        self._call, self._ordered, self._length = call, "deterministic" in call.features, lists.shape[3]
        self._tiles = {"split_gradients": tile}
        if may_be_latent(call):
            apart = next(_tiles(call, tile.queries, tile.heads, False))
            self._tiles = {"latent_gradients": tile, "split_gradients": apart}
        self._pack_lists = abi.packer("KeyLists", strides=score_strides(lists), length=lists.shape[3], dtype=DTYPE_CODES[lists.dtype])
        self._layout = BackwardLayout(call, t, _PREPARED_QUERIES, key_schedule(call, tile.keys), call.head_dim)

        shared = (*variant_defines(call, t), ("BLOCK_QUERIES", _PREPARED_QUERIES), ("DEPTH_MULTIPLE", 16))
        self.variants = {"prepare": self._layout.variants(shared)["prepare"]}
        for name in ("finish", "add_rows")[: 1 + self._ordered]:
            self.variants[name] = Variant(f"lists/{name}.cu", 32 * _HELPER_WARPS, 0, (*shared, *NO_SCORES))
        for name, tile in self._tiles.items():
            own = {
                "ITEM_QUERIES": tile.queries,
                "ITEM_HEADS": tile.heads,
                "WGMMA": _has_wgmma(call),
                "WGMMA_FOR_DQ": tile.wgmma,
                "BLOCK_ROWS": tile.rows,
                "SLICES": tile.slices,
                "TILE_KEYS": tile.keys,
                "STAGES": tile.stages,
                "ORDERED": self._ordered,
                "LATENT": name == "latent_gradients",
                "LISTED": True,
                "WORK_DIVISION": 1,
                "FIXED_SPLIT_KEYS": 0,
                **EXPERIMENT,
            }
            self.variants[name] = Variant(f"{self.name}.cu", 32 * _WARPS, call.device.shared_memory, (*shared, *own.items()), arch_specific=_has_wgmma(call))

    def run(self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, results: Results) -> Gradients:
        call, by_query = self._call, self._layout.by_query
        buffers = self._layout.allocate(tensors, shapes, results)
        loaded["prepare"].launch(by_query.blocks, abi.BackwardArguments(params, buffers.packed, b"", by_query.packed))

        (batch, heads, keys, _), merged = shapes.k[0], results.merges_kv
        rows = batch * heads * keys
        width = round_up(call.head_dim, _LINE_SUMS) + (0 if merged else round_up(call.value_dim, _LINE_SUMS))
        sums = buffers.row_terms.new_zeros(rows * width + 16)  # The counter of items comes last.
        LAST[:] = [sums[-16:]]
        self._add_to(sums, width, loaded, tensors, shapes, params, buffers.packed, merged)
        arguments = abi.FinishListsArguments(buffers.packed, abi.KeySums(sums.data_ptr(), width, merged), rows, heads, keys)
        loaded["finish"].launch(ceil_div(rows, _HELPER_WARPS), arguments)
        return self._layout.gradients(loaded, shapes, buffers, None)

    def _add_to(self, sums: Tensor, width: int, loaded: Kernels, t: Tensors, shapes: Shapes, params: bytes, gradients: bytes, merged: bool) -> None:
        """Run the main kernel: once or, if deterministic, for as many items at a time as it has blocks."""
        call = self._call
        name = "latent_gradients" if len(self._tiles) > 1 and is_latent(t, shapes) else "split_gradients"
        tile = self._tiles[name]
        tiles, entries = query_tiles(call, tile.queries), round_up(self._length, tile.keys)
        items = call.out_shape[0] * call.kv_heads * ceil_div(call.group, tile.heads) * tiles
        # Each entry has its P and dS, room for its key's positions, and two rows of the sums.
        sizes = 2 * tile.heads * ELEMENT_BYTES, max(2 * tile.queries, 4), 4, 4
        block_bytes = tile.queries * entries * (sum(sizes) + self._ordered * width * FLOAT_BYTES)
        blocks = min(items, items if self._ordered else call.device.multiprocessors, _WORKSPACE_BYTES // block_bytes or 1)
        room = blocks * tile.queries * entries
        weights, positions, entry_rows, union_rows = (sums.new_empty(room * size // 4, dtype=torch.int32) for size in sizes)
        target = sums.new_empty(room, width) if self._ordered else sums
        common = abi.SplitArguments(params, b"", b"")
        tiled = abi.TiledArguments(common, self._pack_lists(address(t.kv_indices)), tiles, 0)

        def launch(first: int, count: int) -> None:
            arguments = abi.ListArguments(
                tiled=tiled,
                gradients=gradients,
                sums=abi.KeySums(target.data_ptr(), width, merged),
                weights=weights.data_ptr(),
                positions=positions.data_ptr(),
                entry_rows=entry_rows.data_ptr(),
                union_rows=union_rows.data_ptr(),
                counter=sums.data_ptr() + sums.nbytes - 16 * FLOAT_BYTES,
                first_item=first,
                items=count,
                entries=entries,
            )
            loaded[name].launch(min(blocks, count), arguments)

        if not self._ordered:
            return launch(0, items)
        for first in range(0, items, blocks):
            union_rows.fill_(-1)
            launch(first, min(blocks, items - first))
            by_key, order = union_rows.sort(stable=True)
            total = abi.KeySums(sums.data_ptr(), width, merged)
            loaded["add_rows"].launch(len(order), abi.AddRowsArguments(total, target.data_ptr(), by_key.data_ptr(), order.data_ptr()))
        return None
