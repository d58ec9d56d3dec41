"""A family of kernels: one design, which says what it supports, lists its configs, and builds one.

No family knows another. Which is fastest for a call is the business of its backend's ranking.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor

from .._core import FEATURES, PERMISSIONS, Call, Form, Gradients, KernelConfig, Tensors
from ..jit.compiler import Variant
from ..jit.driver import Kernel

# Groups of features, of which each family lists its own.
BOUNDS = frozenset({"kv_lens", "kv_starts", "q_offsets", "packed"})  # Tensors say which keys a row sees.
MASKS = frozenset({"mask", "mask_mod", "block_mask"})
FUNCTIONS = frozenset({"score_mod", "mask_mod", "block_mask", "captured_grad"})
CACHES = frozenset({"paged", "int8", "float8"})
# What the shared parts in csrc/attention/ give to any kernel that is built from them.
BASIC = frozenset(
    {
        *(
            "causal",
            "window",
            "offset",
            "empty_rows",
            "q_offsets",
            "kv_starts",
            "kv_lens",
            "gqa",
            "value_dim",
        ),
        *("softcap", "alibi", "nonpositive_scale", "lse", "lse_grad", "deterministic"),
    }
)
GENERAL = BASIC | FUNCTIONS | {"packed", "mask", "bias", "bias_grad", "sinks", "dropout"}

# A family names each kernel that it needs, and gets them loaded under the same names.
Kernels = Mapping[str, Kernel]


class Shapes(NamedTuple):
    """The exact shapes and strides of a call's tensors, by (batch, head, length, dim)."""

    q: Form
    k: Form
    v: Form

    @classmethod
    def of(cls, t: Tensors) -> "Shapes":
        return cls(*[(x.shape, x.stride()) for x in t[:3]])  # type: ignore[union-attr]


class Results(NamedTuple):
    """What a forward pass wrote, and the gradients that arrived for it."""

    out: Tensor
    lse: Tensor
    saved: bytes  # The packed `Saved`.
    d_out: Tensor
    d_lse: Tensor | None
    merges_kv: bool  # See Plan.merging_kv().


class Family(ABC):
    """An instance is one config, built for one pass of a call.

    That call's lengths may be upper bounds, so that the instance can serve shorter ones too (see plan.py).
    Whatever needs the exact lengths takes them from the `shapes` of a run.
    """

    name: ClassVar[str]  # Of its main kernel's file in csrc/.
    features: ClassVar[frozenset[str]]
    variants: dict[str, Variant]

    @classmethod
    def supports(cls, call: Call, t: Tensors) -> str | None:
        """Say why it can't serve a call, in words that follow its name. Speed plays no part."""
        if missing := call.features - cls.features - PERMISSIONS:
            return f"does not support {' or '.join(FEATURES[name] for name in sorted(missing))}"
        return cls.limits(call, t)

    @classmethod
    def limits(cls, call: Call, t: Tensors) -> str | None:
        """Likewise, for a call whose features it lists."""
        return None

    @classmethod
    @abstractmethod
    def candidates(cls, call: Call, t: Tensors) -> Iterator[KernelConfig]:
        """Yield the configs that can serve a supported call, the likeliest to be fastest first."""

    @abstractmethod
    def __init__(self, call: Call, t: Tensors, config: KernelConfig) -> None: ...


class Forward(Family):
    in_8_bits = False

    @abstractmethod
    def run(self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, outputs: bytes) -> None:
        """Launch, given the packed `Params` and `Outputs`. Of the tensors, only the addresses count."""


class Backward(Family):
    reads_output = True  # Whether it takes delta from `Results.out`, which ring attention replaces.

    @abstractmethod
    def run(
        self, loaded: Kernels, tensors: Tensors, shapes: Shapes, params: bytes, results: Results
    ) -> Gradients:
        """Launch, given the packed `Params`."""
