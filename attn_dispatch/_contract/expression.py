"""A score_mod or mask_mod as a list of operations on scalars.

It travels as text, which is part of a call's cache key and is stored in exported graphs, so no step may ever
change its meaning. `sub 3 4; abs 5; load 0 2; mul 6 7; sub 0 8; return 9` is
`score - abs(p - j) * captured_0[h]`. The five arguments are values 0 to 4, and each step makes the next.
A value's number is called its place, and a captured tensor's number its slot.

| step | value |
|---|---|
| `number 0.5` | An int, a float, `True` or `False` |
| `load 0 2 3` | An element of a captured tensor, by its slot and a value for each axis |
| `to float16 5` | A value rounded to a dtype |
| `detach 5` | The same value, through which no gradient flows |
| `add 0 5` | One of OPERATIONS |
| `aten.gelu 5 approximate='tanh'` | Any other of torch's pointwise operators |

parse() gives each value a type and spells out every conversion, so that a backend needs no typing rules.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import torch

from .errors import InputError, clipped, quoted

# An int has 64 bits, and a float the accumulator's dtype. Each converts to those after it.
Type: TypeAlias = Literal["bool", "int", "float"]
_TYPES: tuple[Type, ...] = ("bool", "int", "float")
Captured: TypeAlias = tuple[tuple[torch.dtype, int], ...]  # Each slot's dtype and rank.

ARGUMENT_TYPES: dict[str, Type] = {"score": "float", "b": "int", "h": "int", "p": "int", "j": "int"}
_DTYPES: dict[Type, torch.dtype] = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
_CASTS = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class Operation(NamedTuple):
    """It computes what torch's function of its name does, on operands of one type from `least` to `most`."""

    arity: int
    least: Type = "bool"
    most: Type = "float"
    result: Type | None = None  # None for the operands' type.


# What kernels are expected to compute. On bools, `add` is `or` and `mul` is `and`, as in torch.
OPERATIONS = {
    **dict.fromkeys(("add", "mul", "minimum", "maximum"), Operation(2)),
    **dict.fromkeys(
        ("sub", "pow", "floor_divide", "remainder", "clamp_min", "clamp_max"), Operation(2, "int")
    ),
    **dict.fromkeys(("neg", "abs"), Operation(1, "int")),
    "div": Operation(2, "float"),
    **dict.fromkeys(("exp", "exp2", "log", "tanh", "sigmoid", "sqrt"), Operation(1, "float")),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), Operation(2, result="bool")),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), Operation(2, most="int")),
    "bitwise_not": Operation(1, most="int"),
    "where": Operation(3),  # Its first operand is a bool.
}
# The share of the gradient that the first operand gets where both are equal. The second gets the rest.
# torch's releases differ in this, so every backend takes it from here. abs() has a slope of zero at zero.
TIES = {"minimum": 0.5, "maximum": 0.5, "clamp_min": 1.0, "clamp_max": 1.0}
_SUMS = ("add", "sub", "neg", "abs", "detach", "lt", "le", "gt", "ge", "eq", "ne")
# Pointwise, though torch does not tag them so in every release.
_UNTAGGED = ("log_sigmoid", "softplus", "leaky_relu", "elu", "hardtanh", "square", "__lshift__", "__rshift__")


class Node(NamedTuple):
    """`op` is "argument", "number", "load", "to", "detach", "aten" or one of OPERATIONS.

    `value` is then the argument's name, the number, the slot, the dtype's name or the operator's name.
    A load counts a negative index from the end, and then clamps it to the axis. An int divided by zero
    gives zero.
    """

    op: str
    type: Type
    operands: tuple[int, ...] = ()  # Earlier nodes.
    value: Any = None
    # For "aten": the keywords under which its last operands are passed, and its string arguments.
    keywords: tuple[str, ...] = ()
    words: tuple[tuple[str, str], ...] = ()
    # Its float operands and result are float64 in any call. Other nodes round such operands first.
    in_float64: bool = False


class Expression(NamedTuple):
    """Its value is the last node's. No node is unused or repeated."""

    nodes: tuple[Node, ...]

    @property
    def other_operations(self) -> list[str]:
        return [node.value for node in self.nodes if node.op == "aten"]


def type_of(dtype: torch.dtype) -> Type:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


@functools.lru_cache(maxsize=4096)
def parse(name: str, text: str, captured: Captured, result: Type | None) -> Expression:
    """Raise InputError unless the text is well typed. Any result converts to a float, but none to a bool."""
    builder = _Builder(name, captured)
    try:
        *steps, (last, returned) = (step.split() for step in text.split("; "))
        for op, *words in steps:
            builder.step(op, words)
        place = builder.places[int(returned)]
    except InputError:
        raise
    except (ValueError, IndexError, KeyError):
        last = ""
    if last != "return":
        builder.fail(f"expected a traced function, got {quoted(text)}")
    if result == "bool" and (found := builder.nodes[place].type) != "bool":
        builder.fail(f"expected it to return a bool, got {'an' if found == 'int' else 'a'} {found}")
    nodes = _pruned(builder.nodes, builder.converted(place, result) if result else place)
    return Expression(tuple(_with_float64_sums(nodes, captured)))


def call_operator(node: Node, operands: Sequence[Any]) -> Any:
    """Apply an "aten" node. Numbers after its first operand must be Python's."""
    count = len(operands) - len(node.keywords)
    named = dict(zip(node.keywords, operands[count:], strict=True)) | dict(node.words)
    return getattr(torch.ops.aten, node.value)(*operands[:count], **named)


class _Builder:
    def __init__(self, name: str, captured: Captured) -> None:
        self._name, self._captured = name, captured
        self._known: dict[str, int] = {}  # By repr, which tells 0.0 from -0.0.
        self.nodes: list[Node] = []
        # The node of each value in the text.
        self.places = [self._add(Node("argument", of, value=each)) for each, of in ARGUMENT_TYPES.items()]

    def fail(self, complaint: str) -> NoReturn:
        raise InputError(f"{self._name}: {complaint}")

    def step(self, op: str, words: list[str]) -> None:
        if op == "number":
            node = self._number(*words[:1])
        elif op == "load":
            node = self._load(int(words[0]), self._operands(words[1:]))
        elif op == "to":
            if words[0] not in _CASTS:
                self.fail(f"expected a cast to one of {', '.join(_CASTS)}, got one to {quoted(words[0])}")
            node = Node("to", type_of(getattr(torch, words[0])), self._operands([words[1]]), words[0])
        elif op == "detach":
            (place,) = self._operands(words)
            node = Node(op, "float", (place,)) if self.nodes[place].type == "float" else self.nodes[place]
        elif op.startswith("aten."):
            node = self._other(op.removeprefix("aten."), words)
        else:
            node = self._listed(op, self._operands(words))
        self.places.append(self._add(node))

    def converted(self, place: int, to: Type) -> int:
        node = self.nodes[place]
        if node.type == to:
            return place
        if node.op == "number":
            return self._add(Node("number", to, value={"int": int, "float": float}[to](node.value)))
        return self._add(Node("to", to, (place,), "int64" if to == "int" else "float64"))

    def _add(self, node: Node) -> int:
        place = self._known.setdefault(repr(node), len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
        return place

    def _operands(self, words: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.places[int(word)] for word in words)

    def _number(self, word: str = "") -> Node:
        if word in ("True", "False"):
            return Node("number", "bool", value=word == "True")
        if not word.removeprefix("-").isdigit():
            return Node("number", "float", value=float(word))
        if not -(2**63) <= int(word) < 2**63:
            self.fail(f"expected ints that fit in 64 bits, got {clipped(word)}")
        return Node("number", "int", value=int(word))

    def _load(self, slot: int, indices: tuple[int, ...]) -> Node:
        dtype, rank = self._captured[slot]
        if rank != len(indices) or slot < 0:
            self.fail(f"expected {rank} indices into a captured tensor of that rank, got {len(indices)}")
        for other in {self.nodes[index].type for index in indices} - {"int"}:
            self.fail(f"expected ints as indices into a captured tensor, got a {other}")
        return Node("load", type_of(dtype), indices, slot)

    def _listed(self, op: str, operands: tuple[int, ...]) -> Node:
        operation = OPERATIONS[op]
        if len(operands) != operation.arity:
            raise ValueError
        condition, values = (operands[:1], operands[1:]) if op == "where" else ((), operands)
        if condition and self.nodes[condition[0]].type != "bool":
            self.fail("expected a bool as the condition of where()")
        common = max([operation.least, *(self.nodes[value].type for value in values)], key=_TYPES.index)
        if _TYPES.index(common) > _TYPES.index(operation.most):
            self.fail(f"expected bools or ints for {op}(), got a float")
        converted = (self.converted(value, common) for value in values)
        return Node(op, operation.result or common, (*condition, *converted))

    def _other(self, op: str, words: list[str]) -> Node:
        if not _is_pointwise(op):
            self.fail(f"expected pointwise operations on scalars, got {quoted(op)}")
        named = dict(word.split("=") for word in words if "=" in word)
        texts = {key: word.strip("'") for key, word in named.items() if word.startswith("'")}
        keywords = tuple(key for key in named if key not in texts)
        operands = self._operands([*(word for word in words if "=" not in word), *map(named.get, keywords)])  # type: ignore[list-item]
        node = Node("aten", "float", operands, op, keywords, tuple(texts.items()))
        samples = [
            x.value if x.op == "number" and place else torch.ones(1, dtype=_DTYPES[x.type], device="cpu")
            for place, x in enumerate(self.nodes[operand] for operand in operands)
        ]
        try:
            dtype = call_operator(node, samples).dtype
        except (RuntimeError, TypeError, AttributeError) as error:
            self.fail(f"{op}() does not take these operands: {clipped(error)}")
        if dtype.is_complex:
            self.fail(f"expected bools, ints and floats, got a complex number from {op}()")
        if dtype.is_floating_point:  # Given ints, it would compute in torch's default dtype.
            node = node._replace(operands=(self.converted(operands[0], "float"), *operands[1:]))
        return node._replace(type=type_of(dtype))


def _tags(op: str) -> set[torch.Tag]:
    packet: Any = getattr(torch.ops.aten, op, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return set()
    return {tag for name in packet.overloads() for tag in getattr(packet, name).tags}


@functools.lru_cache(maxsize=1024)
def is_random(op: str) -> bool:
    return torch.Tag.nondeterministic_seeded in _tags(op)


def _is_pointwise(op: str) -> bool:
    """A stored graph names these, so none may write, draw random numbers or do more than compute."""
    return op in _UNTAGGED or (
        torch.Tag.pointwise in _tags(op) and not is_random(op) and not op.endswith("_")
    )


def sources(nodes: Sequence[Node], results: Iterable[int]) -> set[int]:
    """Return these nodes, and all that they are computed from."""
    used = set(results)
    for place in reversed(range(len(nodes))):
        used.update(nodes[place].operands if place in used else ())
    return used


def _pruned(nodes: list[Node], result: int) -> list[Node]:
    new = {old: place for place, old in enumerate(sorted(sources(nodes, [result])))}
    return [nodes[old]._replace(operands=tuple(new[x] for x in nodes[old].operands)) for old in new]


def _with_float64_sums(nodes: list[Node], captured: Captured) -> list[Node]:
    """Mark the sums and comparisons in which a float64 tensor's element meets another, or a constant.

    Large terms may cancel there, as two timestamps do, and float32 would leave nothing of the difference.
    """
    is_constant = [
        node.type == "float" and node.op in ("number", "load") and not node.operands for node in nodes
    ]
    terms: list[int] = []
    for node in nodes:
        if node.op == "load":
            terms.append(int(captured[node.value][0] == torch.float64 and bool(node.operands)))
        else:
            count = sum(terms[x] for x in node.operands if nodes[x].type == "float") * (node.op in _SUMS)
            terms.append(count and count + sum(is_constant[x] for x in node.operands))
    marked = {place for place, count in enumerate(terms) if count > 1}
    for place in reversed(range(len(nodes))):
        if place in marked and nodes[place].op != "load":
            marked.update(x for x in nodes[place].operands if terms[x] or is_constant[x])
    return [node._replace(in_float64=True) if place in marked else node for place, node in enumerate(nodes)]
