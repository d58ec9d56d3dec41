"""A derivative of attention() of any order, as a function of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from .._contract.arguments import CAPTURED, Options, Tensors
from .._contract.reference import DIFFERENTIABLE

# What the forward operator returns. The derivatives' kernels read these, and they count as constants.
RESULTS = ("out", "lse", "saved", "token")
RESIDUALS = tuple(f"forward_{name}" for name in RESULTS)
# A tangent or a gradient goes by the name of the tensor that it belongs to.
VARIABLES = frozenset({*DIFFERENTIABLE, *CAPTURED, "out", "lse"})


class Step(NamedTuple):
    """One differentiation. It appends the tangents of `wrt`, or the gradients of `of`, to the inputs."""

    forward_mode: bool
    of: tuple[int, ...]  # Places among the outputs.
    wrt: tuple[int, ...]  # Places among the inputs.


@dataclass(frozen=True)
class Derivative:
    """With no steps, it is the call itself. Its inputs begin with the call's own tensors."""

    options: Options
    arguments: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...] = ()

    @staticmethod
    def of_call(tensors: Tensors, options: Options) -> "tuple[Derivative, list[Tensor]]":
        """Return the call, and its inputs."""
        present = {name: x for name, x in tensors._asdict().items() if x is not None and name != "out"}
        outputs = RESULTS if options.needs_grad else RESULTS[: 1 + options.return_lse]
        return Derivative(options, (*present,), (*present,), outputs), [*present.values()]

    def then(self, step: Step) -> "Derivative":
        of, wrt = tuple(self.outputs[i] for i in step.of), tuple(self.inputs[i] for i in step.wrt)
        residuals = () if self.steps else RESIDUALS[: len(self.outputs)]
        given, outputs = (wrt, of) if step.forward_mode else (of, wrt)
        return replace(
            self, inputs=self.inputs + residuals + given, outputs=outputs, steps=(*self.steps, step)
        )

    def tensors(self, inputs: Sequence[Any]) -> Tensors:
        return Tensors(**dict(zip(self.arguments, inputs, strict=False)))

    def residuals(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [x for name, x in zip(self.inputs, inputs, strict=True) if name in RESIDUALS]

    def last_given(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the tangents or gradients that a first derivative starts from."""
        first = len(self.arguments) + len(self.residuals(inputs))
        return dict(zip(self.inputs[first:], inputs[first:], strict=True))
