"""Which calls get 8-bit products, and the launches that make up their forward pass."""

import itertools
from collections.abc import Callable
from typing import Literal, Protocol

import torch

from .._core import Blank, Call, Tensors
from ..jit.compiler import Defines, Variant
from ..jit.tensor_map import PANEL_COLUMNS
from ..kernels import abi
from ..kernels.params import NO_SCORES, ceil_div, round_up, variant_defines
from ..kernels.passes import ForwardPass, Kernels
from ..kernels.schedule import key_schedule
from .sizes import ELEMENT_BYTES

KERNEL = "attention/quantize"
_HEAD_DIMS = (64, 128, 256)
_SERVED = frozenset(
    {
        *("8bit", "causal", "window", "offset", "empty_rows", "q_offsets", "kv_starts", "kv_lens", "packed"),
        *("gqa", "block_mask", "mask_mod", "softcap", "sinks", "lse", "deterministic"),
    }
)
# Estimated, not measured, supposing that 8 bits save a quarter of the time. Quantising a key pays once this
# many query rows read it, quantising a query once it sees this many keys, and the extra launches once each
# SM has this many FLOPs to do.
_LEAST_ROWS, _LEAST_KEYS, _LEAST_FLOPS = 2048, 1024, 3e8
# Measured on an H100, which needs larger calls. 8 bits save 22% of the main loop. Quantising a key takes as
# long as exact attention of 700 query rows to it, and a query's setup as long as its attention to 600 keys.
_SAVED_SHARE, _KEY_ROWS, _QUERY_KEYS = 0.22, 700, 600
_LEAST_QUERIES = 256  # Of a sequence, on average. This also keeps the scratch space under the inputs' size.
_TILE_QUERIES = 128

_THREADS = 256
_SURVEY_BYTES, _PEAK_BYTES = 32 * _THREADS, 4 * _THREADS
_CHANNEL_BYTES, _HEAD_BYTES = 16, 16  # ChannelTerms has this much for each channel, and this much more.
_SCALE_BYTES = 48  # TileScales.

# What a forward kernel computes: a whole call exactly, the heads of a call that 8 bits can hold, or the rest.
Role = Literal["exact", "8bit", "fallback"]


def objection(call: Call) -> str | None:
    """Say why a call that permits 8-bit products is computed exactly."""
    if call.device.arch < 80:
        return "needs sm_80 or later"
    if call.head_dim != call.value_dim or call.head_dim not in _HEAD_DIMS:
        return "takes head dims 64, 128 and 256"
    if others := sorted(call.features - _SERVED):
        return f"does not go with {' or '.join(others)}"
    return None if gains(call) else "would save too little on a call of this size"


def gains(call: Call) -> bool:
    tokens = call.out_shape[0] * call.out_shape[2]
    queries = tokens / max(call.batch, 1)
    keys = min(call.kv_len, queries * call.kv_len / max(call.q_len, 1))  # A packed call knows only bounds.
    seen = keys - min(queries, keys) / 2 if call.right == 0 else keys
    if call.left is not None and call.right is not None:
        seen = min(seen, call.left + call.right + 1)
    multiprocessors = call.device.multiprocessors
    if queries < _LEAST_QUERIES or seen < _LEAST_KEYS:
        return False
    rows = queries * seen / keys * call.heads / call.kv_heads
    return (
        rows >= _LEAST_ROWS
        and (call.device.arch != 90 or _KEY_ROWS / rows + _QUERY_KEYS / seen < _SAVED_SHARE)
        and 4 * tokens * call.heads * seen * call.head_dim >= _LEAST_FLOPS * multiprocessors
        # With fewer tiles, the exact kernels would split the keys.
        and 2 * call.heads * ceil_div(tokens, _TILE_QUERIES) > multiprocessors
    )


class Rounding:
    """The two kernels that quantise K and V, for a forward kernel that is compiled with `defines`."""

    def __init__(self, call: Call, t: Tensors, tile_keys: int, float8_values: bool, panels: bool) -> None:
        self.defines: Defines = (("EIGHT_BIT", 1 + float8_values),)
        shared = (*variant_defines(call, t), *NO_SCORES, *self.defines)
        # Approximate exponentials would show in a returned LSE, and gain little on an A100, where the
        # products take most of the time.
        if "lse" not in call.features and call.device.arch >= 89:
            self.defines += (("ROUGH_WEIGHTS", 1),)
        tiles = (*shared, ("BLOCK_KEYS", tile_keys), ("PANELS", panels))
        self.variants = {
            "survey": Variant("attention/survey.cu", _THREADS, _SURVEY_BYTES, shared, starts_early=True),
            "quantize": Variant(f"{KERNEL}.cu", _THREADS, _PEAK_BYTES, tiles, starts_early=True),
        }
        self._schedule = schedule = key_schedule(call, t, tile_keys, call.kv_heads)
        self._heads = call.batch * call.kv_heads
        keys, values = image_bytes(call.head_dim, tile_keys, panels)
        sizes = [schedule.blocks * size for size in (keys, values * float8_values, _SCALE_BYTES)]
        self._starts = [0, *itertools.accumulate(sizes)]
        total = sum(sizes) + self._heads * (call.head_dim * _CHANNEL_BYTES + _HEAD_BYTES)
        self.scratch = Blank.contiguous((total,), torch.uint8, call.torch_device)

    def run(self, loaded: Kernels, params: bytes) -> tuple[object, bytes]:
        """Return the scratch space, to keep until the launch that reads it, and its `EightBit`."""
        scratch = self.scratch.new()
        packed = abi.EightBit(*[scratch.data_ptr() + start for start in self._starts], self._schedule.tiles)
        arguments = abi.QuantizeKeysArguments(params, packed, self._schedule.packed)
        loaded["survey"].launch(self._heads, arguments)
        loaded["quantize"].launch(self._schedule.blocks, arguments)
        return scratch, packed


class _Pass(Protocol):
    variants: dict[str, Variant]
    rounding: Rounding | None

    def run(
        self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes, eight_bit: bytes
    ) -> None: ...


class EightBitForward(ForwardPass):
    """Quantises K and V, and runs a family's 8-bit kernel and then its exact one.

    Quantising marks the heads that 8 bits can't hold, as when huge keys share a scale with ordinary ones.
    Only the device knows which, so the exact kernel is always launched, and usually finds nothing to do.
    """

    def __init__(self, family: Callable[[Call, Tensors, Role], _Pass], call: Call, t: Tensors) -> None:
        self._rounded, self._exact = family(call, t, "8bit"), family(call, t, "fallback")
        assert self._rounded.rounding
        self._rounding = self._rounded.rounding
        exact = {f"exact {name}": variant for name, variant in self._exact.variants.items()}
        self.variants = self._rounded.variants | self._rounding.variants | exact

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        _scratch, eight_bit = self._rounding.run(loaded, params)
        self._rounded.run(loaded, tensors, params, outputs, eight_bit)
        exact = {name: loaded[f"exact {name}"] for name in self._exact.variants}
        self._exact.run(exact, tensors, params, outputs, eight_bit)


def role_defines(role: Role, rounding: Rounding | None) -> Defines:
    return rounding.defines if rounding else (("EXACT_FALLBACK", 1),) if role == "fallback" else ()


def image_bytes(dim: int, tile_keys: int, panels: bool) -> tuple[int, int]:
    """Return the sizes of a tile of keys and of one of values, which is transposed."""
    multiple = PANEL_COLUMNS * ELEMENT_BYTES if panels else 1
    return tile_keys * round_up(dim, multiple), dim * round_up(tile_keys, multiple)
