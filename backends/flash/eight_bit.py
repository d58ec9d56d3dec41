"""The forward pass with 8-bit products: two kernels quantise K and V, and a third computes with them."""

import itertools
from collections.abc import Callable
from typing import Protocol

import torch

from .._core import Blank, Call, KernelConfig, Tensors
from ..jit.compiler import Defines, Variant
from ..jit.tensor_map import PANEL_COLUMNS
from ..kernels import abi
from ..kernels.family import BASIC, Forward, Kernels, Shapes
from ..kernels.occupancy import ELEMENT_BYTES
from ..kernels.params import NO_SCORES, round_up, variant_defines
from ..kernels.schedule import key_schedule

KERNEL = "attention/quantize"
_FEATURES = BASIC - {"alibi", "nonpositive_scale"} | {"8bit", "packed", "block_mask", "mask_mod", "sinks"}

_THREADS = 256
_STATS_BYTES, _PEAK_BYTES = 32 * _THREADS, 4 * _THREADS
_CHANNEL_BYTES, _HEAD_BYTES = 16, 16  # ChannelTerms has this much for each channel, and this much more.
_SCALE_BYTES = 48  # TileScales.


def limits(call: Call) -> str | None:
    if call.device.arch < 80:
        return "needs sm_80 or later"
    if call.head_dim != call.value_dim or call.head_dim not in (64, 128, 256):
        return "takes head dims 64, 128 and 256"
    others = sorted(call.features - _FEATURES)
    return f"does not go with {' or '.join(others)}" if others else None


def image_bytes(dim: int, tile_keys: int, panels: bool) -> tuple[int, int]:
    """Return the sizes of a tile of keys and of one of values, which is transposed."""
    multiple = PANEL_COLUMNS * ELEMENT_BYTES if panels else 1
    return tile_keys * round_up(dim, multiple), dim * round_up(tile_keys, multiple)


class _Kernel(Protocol):
    variants: dict[str, Variant]

    def run(
        self,
        loaded: Kernels,
        tensors: Tensors,
        shapes: Shapes,
        params: bytes,
        outputs: bytes,
        eight_bit: bytes,
    ) -> None: ...


class EightBitForward(Forward):
    """Quantises K and V, and runs a family's 8-bit kernel and then its exact one.

    Quantising marks the heads that 8 bits can't hold, as when huge keys share a scale with ordinary ones.
    Only the device knows which, so the exact kernel is always launched, and usually finds nothing to do.
    """

    features, in_8_bits = _FEATURES, True
    kernel: Callable[[Call, Tensors, KernelConfig, Defines], _Kernel]  # Builds either, with further macros.
    panels = False  # Whether tiles are laid out for wgmma.

    def lay_out(
        self, call: Call, t: Tensors, config: KernelConfig, fallback: KernelConfig, float8_values: bool
    ) -> None:
        tile_keys = config.tile.keys
        defines: Defines = (("EIGHT_BIT", 1 + float8_values),)
        shared = (*variant_defines(call, t), *NO_SCORES, *defines)
        # Approximate exponentials would show in a returned LSE, and gain little on an A100, where the
        # products take most of the time.
        if "lse" not in call.features and call.device.arch >= 89:
            defines += (("ROUGH_WEIGHTS", 1),)
        self._quantized = self.kernel(call, t, config, defines)
        self._exact = self.kernel(call, t, fallback, (("EXACT_FALLBACK", 1),))
        tiles = (*shared, ("BLOCK_KEYS", tile_keys), ("PANELS", self.panels))
        self.variants = {
            **self._quantized.variants,
            "stats": Variant("attention/channel_stats.cu", _THREADS, _STATS_BYTES, shared, starts_early=True),
            "quantize": Variant(f"{KERNEL}.cu", _THREADS, _PEAK_BYTES, tiles, starts_early=True),
            **{f"exact {name}": variant for name, variant in self._exact.variants.items()},
        }
        self._schedule, self._heads = key_schedule(call, tile_keys), call.batch * call.kv_heads
        keys, values = image_bytes(call.head_dim, tile_keys, self.panels)
        sizes = [self._schedule.blocks * size for size in (keys, values * float8_values, _SCALE_BYTES)]
        self._starts = [0, *itertools.accumulate(sizes)]
        total = sum(sizes) + self._heads * (call.head_dim * _CHANNEL_BYTES + _HEAD_BYTES)
        self.workspace = Blank((total,), (1,), torch.uint8, call.torch_device)

    def run(self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, outputs: bytes) -> None:
        workspace, schedule = self.workspace.new(), self._schedule
        eight_bit = abi.EightBit(*[workspace.data_ptr() + start for start in self._starts], schedule.tiles)
        arguments = abi.QuantizeKeysArguments(params, eight_bit, schedule.packed)
        loaded["stats"].launch(self._heads, arguments)
        loaded["quantize"].launch(schedule.blocks, arguments)
        self._quantized.run(loaded, tensors, shapes, params, outputs, eight_bit)
        exact = {name: loaded[f"exact {name}"] for name in self._exact.variants}
        self._exact.run(exact, tensors, shapes, params, outputs, eight_bit)
