"""The union of the runs that each tile of neighbouring queries lists (csrc/attention/run_union.cuh)."""

import torch
from torch import Tensor

from ..._core import Blank, Call, Tensors
from ...jit.compiler import Defines, Variant
from ...kernels import abi
from ...kernels.family import BASIC, Kernels
from ...kernels.params import (
    MAX_LENGTH,
    NO_SCORES,
    address,
    ceil_div,
    list_packer,
    listed_keys,
    variant_defines,
)
from ...kernels.schedule import query_schedule
from ..head_dims import WIDEST_HEAD, up_to

# No score of these kernels depends on its head or its position.
FEATURES = BASIC - {"alibi"} | {"packed", "sinks", "kv_indices", "index_block"}
_MOST_QUERIES, _MOST_GROUP = 32, 64
_THREADS, _WINDOW = 256, 4096


def limits(call: Call, t: Tensors) -> str | None:
    """Give the reasons that all kernels for runs share."""
    if "index_block" not in call.features:
        return "is for kv_indices with an index_block"
    if call.device.arch < 80:
        return "needs sm_80"
    if call.group > _MOST_GROUP:
        return f"takes up to {_MOST_GROUP} heads to a group"
    if _MOST_QUERIES * listed_keys(call, t) > MAX_LENGTH:
        return f"takes lists of up to {MAX_LENGTH // _MOST_QUERIES} keys"
    return up_to(call, WIDEST_HEAD)


def tile_queries(call: Call, rows: int) -> int:
    """Return how many queries fit in so many rows, each with all the heads of its group."""
    return min(rows // call.group, _MOST_QUERIES)


def list_defines(call: Call, t: Tensors) -> Defines:
    """Return the macros of a kernel that reads only the lists, so that calls with any q, k and v share it."""
    unused = ((name, 0) for name in ("DTYPE", "KV_DTYPE", "HEAD_DIM", "VALUE_DIM", "PAGED"))
    return (*variant_defines(call, t), *NO_SCORES, *unused)


class Unions:
    def __init__(self, call: Call, t: Tensors, rows: int) -> None:
        assert t.kv_indices is not None
        queries, device = tile_queries(call, rows), call.torch_device
        schedule = query_schedule(call, t, queries, call.group)
        self.tiles = schedule.blocks
        runs = ceil_div(max(call.k_rows, call.kv_len), call.options.index_block)
        capacity = min(queries * t.kv_indices.shape[3], runs)
        # The runs come first, then a count for each tile.
        self._workspace = Blank((self.tiles * (2 * capacity + 1),), (1,), torch.int32, device)
        self._counts_at = 8 * self.tiles * capacity
        self._pack = abi.packer("Unions", capacity=capacity, schedule=schedule.packed)
        self._pack_lists = list_packer(t.kv_indices)
        self.defines: Defines = (("TILE_QUERIES", queries), ("GROUP", call.group))
        defines = (*list_defines(call, t), ("TILE_QUERIES", queries), ("WINDOW", _WINDOW))
        self.variant = Variant("runs/unite.cu", _THREADS, 4 * (_WINDOW + _THREADS // 32), defines)

    def run(self, loaded: Kernels, name: str, t: Tensors, params: bytes) -> tuple[Tensor, bytes]:
        """Return the workspace, to keep until its reader is launched, and the packed `Unions`."""
        workspace = self._workspace.new()
        unions = self._pack(workspace.data_ptr(), workspace.data_ptr() + self._counts_at)
        lists = self._pack_lists(address(t.kv_indices))
        loaded[name].launch(self.tiles, abi.UniteArguments(params, lists, unions))
        return workspace, unions
