"""Writes an expression as the body of a function in csrc/attention/functions.cuh.

The code holds only this file's strings, generated names and numbers. No text of the user's reaches it.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._core import Node, sources
from .ranges import INT32, Range, ranges

STORED_TYPES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float8_e4m3fn: "Float8",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_INFIX = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_ON_BOOLS = {"add": "|", "maximum": "|", "mul": "&", "minimum": "&"}
_ALIASES = {"clamp_min": "maximum", "clamp_max": "minimum"}
_ELEMENTARY = ("div", "exp", "exp2", "log", "sigmoid", "sqrt", "tanh")
_DIVISIONS = ("floor_divide", "remainder")
_AXES, _MOST_HOISTED = {"p": "kByQuery", "j": "kByKey"}, 2  # As functions.cuh's Hoisted has them.


class Scope(NamedTuple):
    """What the code depends on, beside the expression."""

    dtypes: tuple[torch.dtype, ...]  # Of the captured tensors.
    ranks: tuple[int, ...]
    arguments: Mapping[str, Range]

    def axes(self, slot: int) -> range:
        """Return a captured tensor's entries in CapturedAxes."""
        first = sum(self.ranks[:slot])
        return range(first, first + self.ranks[slot])


def arguments_of(nodes: Sequence[Node], results: Iterable[int]) -> set[str]:
    return {nodes[place].value for place in sources(nodes, results) if nodes[place].op == "argument"}


class Writer:
    """Node `n` becomes the constant `v{n}`."""

    def __init__(self, nodes: Sequence[Node], scope: Scope) -> None:
        self._nodes, self._scope = nodes, scope
        self._ranges = ranges(nodes, scope.arguments, scope.dtypes)
        # A comparison or a rounding can turn a tiny error into a large one, so their inputs are exact.
        jumps = [node for node in nodes if node.type != "float" or node.op in _DIVISIONS]
        self._exact = sources(nodes, itertools.chain.from_iterable(node.operands for node in jumps))

    def body(self, results: Iterable[int], returned: str, hoists: bool = False) -> str:
        values = {place: self._value(place) for place in sorted(sources(self._nodes, results))}
        for index, axis in _AXES.items() if hoists else ():
            for slot, place in enumerate(self._worth_hoisting(index)[:_MOST_HOISTED]):
                values[place] = f"hoisted({axis}, {slot}, {values[place]})"
        lines = [f"const {self._type([place])} v{place} = {value};" for place, value in values.items()]
        return " ".join([*lines, f"return {returned};"])

    def _worth_hoisting(self, index: str) -> list[int]:
        """Return the largest float subexpressions that load from memory and vary with this index alone."""
        varying = [arguments_of(self._nodes, [place]) - {"b", "h"} for place in range(len(self._nodes))]
        readers = [node for node, by in zip(self._nodes, varying, strict=True) if by != {index}]
        return [
            place
            for place in sorted({place for node in readers for place in node.operands})
            if varying[place] == {index}
            and self._type([place]) == "float"
            and any(self._nodes[source].op == "load" for source in sources(self._nodes, [place]))
        ]

    def indices(self, load: int) -> Mapping[int, str]:
        """Return the code of a load's clamped indices, by their axes' numbers in CapturedAxes."""
        node = self._nodes[load]
        return {
            axis: f"inside<{self._type([index], self._ranges[index].low >= 0)}>({axis}, v{index})"
            for axis, index in zip(self._scope.axes(node.value), node.operands, strict=True)
        }

    def _type(self, places: Sequence[int], unsigned: bool = False) -> str:
        """Return the narrowest C++ type that holds these values, which are all bools, ints or floats."""
        if (kind := self._nodes[places[0]].type) != "int":
            return "double" if kind == "float" and self._nodes[places[0]].in_float64 else kind
        if all(INT32.holds(self._ranges[place]) for place in places):
            return "u32" if unsigned else "int"
        return "u64" if unsigned else "i64"

    def _value(self, place: int) -> str:
        node = self._nodes[place]
        names = [
            f"float(v{x})" if self._type([x]) == "double" and not node.in_float64 else f"v{x}"
            for x in node.operands
        ]
        match node.op:
            case "argument":
                return str(node.value)
            case "number":
                return _literal(node)
            case "load":
                steps = [f"{index} * stride({axis})" for axis, index in self.indices(place).items()]
                stored = STORED_TYPES[self._scope.dtypes[node.value]]
                return f"load<{stored}>(in.captured_{node.value:d}, {' + '.join(steps) or 0})"
            case "to":
                kept = {"bool": "bool", "float64": "float"}.get(node.value)
                return f"ops::to<{kept or STORED_TYPES[getattr(torch, node.value)]}>({names[0]})"
            case "detach":
                return names[0]
            case "where":
                return "{} ? {} : {}".format(*names)
            case "bitwise_not":
                return f"{'!' if node.type == 'bool' else '~'}{names[0]}"
            case op if op in _INFIX or node.type == "bool":
                return f" {(_INFIX | _ON_BOOLS)[op]} ".join(names)
            case op if op in _ELEMENTARY:
                return (
                    f"{'Smooth' if self._may_approximate(place) else 'ops::Exact'}::{op}({', '.join(names)})"
                )
            case "pow" if (exponent := self._nodes[node.operands[1]]).op == "number" and exponent.value == 2:
                return f"ops::mul<{self._type([place, *node.operands])}>({names[0]}, {names[0]})"
            case op:
                bounds = [self._ranges[operand] for operand in node.operands]
                unsigned = op in _DIVISIONS and bounds[0].low >= 0 and bounds[1].low > 0
                common = self._type([place, *node.operands], unsigned)
                return f"ops::{_ALIASES.get(op, op)}<{common}>({', '.join(names)})"

    def _may_approximate(self, place: int) -> bool:
        """The hardware's tanh is no more accurate than a half-precision score, so only scores may use it."""
        is_coarse = self._nodes[place].op == "tanh" and "score" not in arguments_of(self._nodes, [place])
        return not is_coarse and place not in self._exact


def _literal(node: Node) -> str:
    if node.in_float64 and math.isfinite(node.value):
        return float(node.value).hex()
    if node.type == "float":  # By its bits, which also serves infinities and NaN.
        bits = torch.tensor(node.value, dtype=torch.float64, device="cpu").float().view(torch.int32).item()
        return f"__uint_as_float({int(bits) % 2**32:#x}u)"
    if INT32.holds(Range(node.value, node.value)):
        return f"{node.value:d}"
    return f"i64({node.value % 2**64:#x}ull)"
