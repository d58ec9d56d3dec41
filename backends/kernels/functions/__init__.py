"""A call's score_mod and mask_mod in the form that kernels take: csrc/attention/functions.cuh's macros."""

import struct

from torch import Tensor

from ..._core import CAPTURED, Call, Expression, Tensors
from ...jit.compiler import Defines
from .. import abi
from .derivative import pull_back
from .ranges import INT64, Range
from .statements import STORED_TYPES, Scope, Writer, arguments_of

# A kernel that never calls the functions gets these, so that one binary serves calls with any functions.
NO_FUNCTIONS: Defines = tuple(
    (name, "")
    for name in ("SCORE_MOD", "MASK_MOD", "PULL_BACK", "TRAINED_LOADS", "LOADS_VARY", "WIDE_POSITIONS")
)

# A function is inlined once for each score that a thread holds, so a long one takes long to compile.
_MOST_NODES = 200
_MOST_TRAINED_LOADS = 32
_MOST_AXES = abi.LAYOUTS["CapturedAxes"].format.size // struct.calcsize("2I")
_MOST_ELEMENTS = 2**31 - 1
_FAR = 2**29  # sequence.cuh's kFar.
# A tile reaches past the last query and key, but by less than this.
_OVERHANG = 2**12
_BY_QUERY, _BY_KEY = 1, 2


def refusals(call: Call, t: Tensors) -> list[str]:
    """Give the reasons why kernels can't hold a call's functions."""
    if call.score_mod is None and call.mask_mod is None:
        return []
    captured = _captured(t)
    if max(len(each.nodes) for each in (call.score_mod, call.mask_mod) if each) > _MOST_NODES:
        return [f"takes functions of up to {_MOST_NODES} values"]
    if others := sorted(
        {str(x.dtype).removeprefix("torch.") for x in captured if x.dtype not in STORED_TYPES}
    ):
        return [f"takes no captured tensor of {' or '.join(others)}"]
    if sum(x.dim() for x in captured) > _MOST_AXES:
        return [f"takes captured tensors with up to {_MOST_AXES} axes in all"]
    trained = sum(getattr(t, name).numel() for name in call.trained)
    if max(trained, *map(_reach, captured), 0) > _MOST_ELEMENTS or max(call.batch, call.heads) > _FAR:
        return ["indexes captured tensors with 32 bits"]
    if call.score_mod and call.trained:
        if "deterministic" in call.features:
            return ["sums a captured tensor's gradient by atomic adds, in no fixed order"]
        if len(pull_back(call.score_mod, _trained_slots(call)).terms) > _MOST_TRAINED_LOADS:
            return [f"trains up to {_MOST_TRAINED_LOADS} elements for each score"]
    return []


def forward_defines(call: Call, t: Tensors) -> Defines:
    if call.score_mod is None and call.mask_mod is None:
        return ()
    scope = _scope(call, t)
    return (
        ("SCORE_MOD", _body(call.score_mod, scope, hoists=True) if call.score_mod else ""),
        ("MASK_MOD", _body(call.mask_mod, scope) if call.mask_mod else ""),
        ("WIDE_POSITIONS", 1 if _has_wide_positions(call) else ""),
    )


def backward_defines(call: Call, t: Tensors) -> Defines:
    """Return the macros that a backward kernel needs in addition to forward_defines()."""
    return _pulled_back(call.score_mod, _scope(call, t), _trained_slots(call)) if call.score_mod else ()


def captured_axes(t: Tensors) -> bytes:
    if t.captured_0 is None:
        return b""
    axes = [axis for x in _captured(t) for axis in zip(x.shape, x.stride(), strict=True)]
    sizes, strides = [size for size, _ in axes], [stride if size > 1 else 0 for size, stride in axes]
    return abi.CapturedAxes(*(struct.pack(f"{len(axes)}I", *values) for values in (sizes, strides)))


def arguments_read(expression: Expression | None) -> set[str]:
    return arguments_of(expression.nodes, [len(expression.nodes) - 1]) if expression else set()


def _captured(t: Tensors) -> list[Tensor]:
    return [x for name in CAPTURED if (x := getattr(t, name)) is not None]


def _reach(x: Tensor) -> int:
    """Return the greater of a tensor's longest axis and the elements that it spans."""
    return max((*x.shape, 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))))


def _trained_slots(call: Call) -> tuple[int, ...]:
    return tuple(map(CAPTURED.index, call.trained))


def _has_wide_positions(call: Call) -> bool:
    return "q_offsets" in call.features or abs(call.q_offset or 0) > _FAR


def _scope(call: Call, t: Tensors) -> Scope:
    """Bound the arguments by the kernels' limits, not the call's sizes, so a new length compiles nothing."""
    index = Range(0, _FAR + _OVERHANG)
    position = INT64 if _has_wide_positions(call) else Range(-_FAR, _FAR + index.high)
    captured = _captured(t)
    arguments = {"b": index, "h": index, "p": position, "j": index}
    return Scope(tuple(x.dtype for x in captured), tuple(x.dim() for x in captured), arguments)


def _body(expression: Expression, scope: Scope, hoists: bool = False) -> str:
    last = len(expression.nodes) - 1
    return Writer(expression.nodes, scope).body([last], f"v{last}", hoists)


def _pulled_back(expression: Expression, scope: Scope, trained: tuple[int, ...]) -> Defines:
    """Write the derivative. The trained tensors' gradients lie one after another in one flat buffer."""
    nodes, d_score, terms = pull_back(expression, trained)
    writer, results, fields, varies = Writer(nodes, scope), [d_score], [], 0
    for number, (load, term) in enumerate(terms.items()):
        node = nodes[load]
        place = "0"
        for axis, index in writer.indices(load).items():
            place = f"({place}) * size({axis}) + {index}"
        earlier = [scope.axes(slot) for slot in trained if slot < node.value]
        starts = [" * ".join(["1", *(f"size({axis})" for axis in axes)]) for axes in earlier]
        fields.append(f"{{{' + '.join([*starts, place])}, v{term}}}")
        results += [term, *node.operands]
        read = arguments_of(nodes, node.operands)
        bits = _BY_QUERY * (not read.isdisjoint(("p", "score"))) | _BY_KEY * (
            not read.isdisjoint(("j", "score"))
        )
        varies |= bits << 2 * number
    return (
        ("PULL_BACK", writer.body(results, f"{{v{d_score}, {{{', '.join(fields)}}}}}")),
        ("TRAINED_LOADS", len(terms)),
        ("LOADS_VARY", f"{varies:#x}ull"),
    )
