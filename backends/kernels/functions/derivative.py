"""The derivative of a score_mod, in reverse mode."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..._core import TIES, Expression, Node

_COMPARISONS = ("lt", "gt", "ge", "eq", "ne")
Operand = int | float  # A node's place, or a number.


class PullBack(NamedTuple):
    """The expression's nodes, and after them those that take the argument "gradient" back through it."""

    nodes: list[Node]
    d_score: int
    terms: dict[int, int]  # For each load from a trained tensor, the gradient of its element.


def pull_back(expression: Expression, trained: Collection[int]) -> PullBack:
    """`trained` holds the slots of the captured tensors that need gradients."""
    graph, nodes = _Graph(expression), expression.nodes
    leaves = [
        place
        for place, node in enumerate(nodes)
        if (node.op, node.value) == ("argument", "score") or (node.op == "load" and node.value in trained)
    ]
    needed = set(leaves)
    for place, node in enumerate(nodes):
        if (
            node.type == "float"
            and node.op not in ("load", "detach")
            and not needed.isdisjoint(node.operands)
        ):
            needed.add(place)

    gradients = {len(nodes) - 1: graph.gradient}
    for place in sorted(needed.difference(leaves), reverse=True):
        node = nodes[place]
        if place not in gradients:
            continue
        shares = _shares(graph, node, place, gradients[place])
        for operand, share in zip(node.operands, shares, strict=True):
            if operand in needed and share is not None:
                gradients[operand] = (
                    graph("add", gradients[operand], share) if operand in gradients else share
                )

    found = {leaf: graph.guarded(gradients[leaf]) for leaf in leaves if leaf in gradients}
    terms = {leaf: term for leaf, term in found.items() if nodes[leaf].op == "load"}
    d_score = next((term for leaf, term in found.items() if leaf not in terms), None)
    return PullBack(graph.nodes, graph.place(0.0) if d_score is None else d_score, terms)


class _Graph:
    def __init__(self, expression: Expression) -> None:
        self.nodes = list(expression.nodes)
        self.gradient = self._add(Node("argument", "float", value="gradient"))

    def __call__(self, op: str, *operands: Operand) -> int:
        is_bool = op in _COMPARISONS or op.startswith("bitwise")
        return self._add(Node(op, "bool" if is_bool else "float", tuple(map(self.place, operands))))

    def place(self, operand: Operand) -> int:
        return operand if isinstance(operand, int) else self._add(Node("number", "float", value=operand))

    def guarded(self, place: int) -> int:
        """Keep a masked score's gradient at zero even where the function's derivative is NaN."""
        return (
            place
            if self._only_passes_on(place)
            else self("where", self("ne", self.gradient, 0.0), place, 0.0)
        )

    def _only_passes_on(self, place: int) -> bool:
        node = self.nodes[place]
        return place == self.gradient or (node.op == "neg" and self._only_passes_on(node.operands[0]))

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1


def _shares(f: Callable[..., int], node: Node, y: int, g: int) -> list[int | None]:
    """Return each operand's gradient, given the gradient `g` of the node `y`."""
    a, b, *_ = *node.operands, node.operands[0]
    match node.op:
        case "to":
            return [g]
        case "neg":
            return [f("neg", g)]
        case "abs":
            return [f("where", f("gt", a, 0.0), g, f("where", f("lt", a, 0.0), f("neg", g), 0.0))]
        case "exp":
            return [f("mul", g, y)]
        case "exp2":
            return [f("mul", g, f("mul", y, math.log(2)))]
        case "log":
            return [f("div", g, a)]
        case "tanh":
            return [f("mul", g, f("sub", 1.0, f("mul", y, y)))]
        case "sigmoid":
            return [f("mul", g, f("mul", y, f("sub", 1.0, y)))]
        case "sqrt":
            return [f("div", g, f("add", y, y))]
        case "add":
            return [g, g]
        case "sub":
            return [g, f("neg", g)]
        case "mul":
            return [f("mul", g, b), f("mul", g, a)]
        case "div":
            return [f("div", g, b), f("neg", f("mul", g, f("div", y, b)))]
        case "floor_divide":
            return [None, None]
        case "remainder":
            return [g, f("neg", f("mul", g, f("floor_divide", a, b)))]
        case "pow":
            by_base = f("mul", g, f("mul", b, f("pow", a, f("sub", b, 1.0))))
            is_flat = f("bitwise_and", f("eq", a, 0.0), f("ge", b, 0.0))
            by_exponent = f("mul", g, f("mul", y, f("log", a)))
            return [f("where", f("eq", b, 0.0), 0.0, by_base), f("where", is_flat, 0.0, by_exponent)]
        case "minimum" | "maximum" | "clamp_min" | "clamp_max":
            wins = "lt" if node.op in ("minimum", "clamp_max") else "gt"

            def share(x: int, other: int, at_tie: float) -> int:
                if at_tie == 1:
                    return f("where", f(wins, other, x), 0.0, g)
                tied = f("where", f("eq", x, other), f("mul", g, at_tie), 0.0) if at_tie else 0.0
                return f("where", f(wins, x, other), g, tied)

            return [share(a, b, TIES[node.op]), share(b, a, 1 - TIES[node.op])]
        case _:
            assert node.op == "where", node
            return [None, f("where", a, g, 0.0), f("where", a, 0.0, g)]
