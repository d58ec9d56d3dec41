"""What Hopper's persistent kernels share: their warpgroups' sizes, and how their blocks get work."""

import torch
from torch import Tensor

from ..._core import Blank, Call
from ...jit.tensor_map import PANEL_COLUMNS
from ...kernels.mask_map import MASKS
from ...kernels.params import round_up
from ..sizes import ELEMENT_BYTES

GROUP_THREADS, GROUP_ROWS = 128, 64
# Barriers, tile notes and items, after the tiles in shared memory.
CONTROL_BYTES = 1024

# With any of these, some tiles take much longer than others.
_UNEVEN = MASKS | {"causal", "window", "kv_starts", "kv_lens", "packed"}
# Over many items that only wait for memory, blocks that take them in turn drift apart, and miss the L2 cache.
_DRIFT_WAVES, _DRIFT_KEYS = 16, 256


def row_bytes(columns: int) -> int:
    return ELEMENT_BYTES * round_up(columns, PANEL_COLUMNS)


class PersistentGrid:
    """A block on each multiprocessor, to share so many items. Those that `walk_keys` read the same ones."""

    def __init__(self, call: Call, items: int, *, walk_keys: bool = False) -> None:
        self.blocks = min(items, call.device.multiprocessors)
        drifts = walk_keys and call.kv_len <= _DRIFT_KEYS and items >= _DRIFT_WAVES * self.blocks
        counted = drifts or (items > self.blocks and not _UNEVEN.isdisjoint(call.features))
        self._counter = Blank((1,), (1,), torch.int32, call.torch_device) if counted else None

    def new_counter(self) -> Tensor | None:
        """Return the counter that hands out the items, if any, to keep until the launch."""
        return self._counter.new().zero_() if self._counter else None
