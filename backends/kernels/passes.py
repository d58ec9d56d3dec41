"""What a family of kernels gives a plan: a forward pass or a backward one, laid out for one call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from .._core import Call, Gradients, Tensors
from ..jit.compiler import Variant
from ..jit.driver import Kernel

# A pass names each kernel that it needs, and gets them loaded under the same names.
Kernels = Mapping[str, Kernel]
# The name of a kernel that runs only where the values are a view of the keys' first columns.
LATENT = "latent"


class ForwardPass(ABC):
    variants: dict[str, Variant]

    def resized(self, call: Call, tensors: Tensors) -> "ForwardPass | None":
        """Return the pass for another number of keys, if that is sure to use the same kernels."""
        return None

    @abstractmethod
    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, outputs: bytes) -> None:
        """Launch, given the packed `Params` and `Outputs`. Of the tensors, only the addresses count."""


class Results(NamedTuple):
    """What a forward pass wrote, and the gradients that arrived for it."""

    out: Tensor
    lse: Tensor
    saved: bytes  # The packed `Saved`.
    d_out: Tensor
    d_lse: Tensor | None


class BackwardPass(Protocol):
    variants: dict[str, Variant]
    reads_output: bool  # Whether it takes delta from `Results.out`, which ring attention replaces.

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, results: Results) -> Gradients:
        """Launch, given the packed `Params`."""
