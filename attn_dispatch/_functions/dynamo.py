"""Records a function while Dynamo traces it.

Dynamo can't follow every operator on a stand-in, so here the function gets blanks: uninitialised tensors of
the right shape and dtype, which the graph never reads. A mode catches each torch call and hands it to a
`comptime` callback. Those run as plain Python during compilation, so they can record the call with the same
code as eager mode, on Dynamo's fake tensors. Their answer comes back as a constant.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.overrides import TorchFunctionMode

from .._contract.errors import InputError
from .._contract.symbolic import runs_while_tracing
from .interception import intercept
from .tape import FIRST_STEP, Ends, Tape
from .values import Value, scalar

# Calls that a blank answers correctly by itself.
_METADATA = ("__get__", "getattr", "size", "dim", "numel", "__len__", "sym_size")


class Recorder(TorchFunctionMode):
    """The half that Dynamo traces. Each callback reads the locals of the method that names it."""

    def __init__(self, q: Tensor, ends: Ends) -> None:
        from torch._dynamo.comptime import comptime

        super().__init__()
        self._seen: list[Any] = []  # Every operand so far. Those that the tapes capture are picked from it.
        self._root = root = torch.empty((), dtype=torch.float32, device=q.device)  # noqa: F841
        comptime(_start)

    def run(self, name: str, function: Callable[..., Any], first: int) -> int:
        """Record a function, and return how many tensors the call has captured so far."""
        from torch._dynamo.comptime import comptime

        comptime(_begin)
        blanks = self._blanks(_answer(), ())
        comptime(_push_mode)
        try:
            result = function(*blanks)
        finally:
            comptime(_pop_mode)
        self._keep([result])
        seen = self._seen  # noqa: F841
        comptime(_end)
        return int(_answer())

    def finish(self) -> tuple[list[str], list[Any]]:
        """Return the functions' texts, and the tensors and numbers that they load."""
        from torch._dynamo.comptime import comptime

        comptime(_finish)
        texts, chosen = _answer()
        return list(texts), [self._seen[index] for index in chosen]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch._dynamo.comptime import comptime

        kwargs = kwargs or {}
        self._keep([args, list(kwargs.values())])
        comptime(_intercept)
        outcome, descriptions = _answer()
        if outcome == "run":
            return function(*args, **kwargs)
        blanks = self._blanks(descriptions, args)
        return tuple(blanks) if outcome == "tuple" else blanks[0]

    def _keep(self, items: Any) -> None:
        for x in items:
            if isinstance(x, (tuple, list)):
                self._keep(x)
            elif isinstance(x, (Tensor, int, float, np.ndarray)):
                self._seen.append(x)

    def _blanks(self, descriptions: Any, args: Any) -> list[Tensor]:
        blanks = []
        for dtype, sizes in descriptions:
            shape = [size if size >= 0 else args[0].shape[size] for size in sizes]
            blanks.append(self._root.to(getattr(torch, dtype), copy=True).expand(shape))
        return blanks


def _answer() -> Any:
    complaint, answer = _last_answer()
    if complaint:
        raise InputError(complaint)
    return answer


@runs_while_tracing
def _last_answer() -> tuple[str, Any]:
    return _state.answer


class _State:
    """The half that runs during compilation. Dynamo compiles one frame at a time, so one will do."""

    answer: tuple[str, Any]

    def start(self, q: Tensor, ends: Ends, root: Node) -> None:
        self.q, self.ends, self.root, self.last_node = q, ends, root, root
        self.tapes: list[Tape] = []
        self.captured: list[Any] = []
        self.values: dict[Node, Value] = {}  # By blank.
        self.unplaced: list[Value] = []  # Those whose blanks are about to be made.
        self.seen: dict[int, int] = {}  # Indices into Recorder._seen, by the fake value's id.
        self.grad_enabled = torch.is_grad_enabled()

    def convert(self, x: Any) -> Any:
        """Replace the graph's nodes by traced values, fake tensors and symbolic numbers."""

        def one(x: Any) -> Any:
            node = x.node if isinstance(x, Proxy) else x
            return self.values.get(node, node.meta.get("example_value")) if isinstance(node, Node) else x

        return torch.fx.node.map_aggregate(x, one)

    def catch_up(self) -> None:
        """Read the graph's new nodes. Dynamo hides some operations from modes, such as abs()."""
        tape = self.tapes[-1]
        while (node := self.last_node.next).op != "root":
            self.last_node, name = node, getattr(node.target, "__name__", node.target)
            if name == "_set_grad_enabled":
                self.grad_enabled = bool(node.args[0])
            elif name == "_enter_inference_mode":
                tape.fail("torch.compile can't follow torch.inference_mode() here. Use torch.no_grad()")
            elif name == "expand" and node.all_input_nodes[0].args[:1] == (self.root,):
                self.values[node] = self.unplaced.pop(0)
            elif name not in _METADATA and node.op.startswith("call_"):
                with torch.set_grad_enabled(self.grad_enabled):
                    result = intercept(tape, node.target, *self.convert((node.args, node.kwargs)))
                if result is not None:
                    self.values[node] = result


_state = _State()


def _callback(body: Callable[[Callable[[str], Any]], Any]) -> Callable[[Any], None]:
    """An error becomes an answer too, which the traced half raises. Dynamo then falls back to eager mode."""

    @functools.wraps(body)
    def callback(context: Any) -> None:
        try:
            _state.answer = "", body(context.get_local)
        except InputError as error:
            _state.answer = str(error), None

    return callback


def _proxy(variable: Any) -> Any:
    try:
        return variable.as_proxy()
    except NotImplementedError:
        return _state.tapes[-1].fail(f"expected scalars, got {variable.python_type().__name__}")


def _descriptions(operand: Any = None) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Give each new blank's dtype and shape. A symbolic size is given as a negative axis of the operand."""

    def size_of(size: Any) -> int:
        sizes = [] if isinstance(size, int) else [str(each) for each in operand.shape]
        return sizes.index(str(size)) - len(sizes) if str(size) in sizes else int(size)

    return tuple((str(x.dtype).removeprefix("torch."), tuple(map(size_of, x.shape))) for x in _state.unplaced)


def _modes(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_torch_function_state


def _push_mode(context: Any) -> None:
    """Dynamo takes `with mode:` for a side effect, and allows none inside an activation checkpoint."""
    mode = context.get_local("self")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _modes(context).push_torch_function_mode(mode)


def _pop_mode(context: Any) -> None:
    _modes(context).pop_torch_function_mode()


@_callback
def _start(local: Any) -> None:
    root = local("root").as_proxy().node
    # Dynamo would inline the forward() of an autograd.Function whose inputs need no gradient.
    root.meta["example_value"].requires_grad_()
    _state.start(local("q").as_proxy().node.meta["example_value"], local("ends").as_proxy(), root)


@_callback
def _begin(local: Any) -> Any:
    tape = Tape(local("name").as_python_constant(), _state.q, _state.captured, True, _state.ends)
    _state.tapes.append(tape)
    _state.unplaced = [Value(tape, place) for place in range(local("first").as_python_constant(), FIRST_STEP)]
    return _descriptions()


@_callback
def _intercept(local: Any) -> tuple[str, Any]:
    _state.catch_up()
    function = local("function").as_python_constant()
    if function.__name__ in _METADATA:
        return "run", ()
    args, kwargs = _state.convert((_proxy(local("args")), _proxy(local("kwargs"))))
    if (result := intercept(_state.tapes[-1], function, args, kwargs)) is None:
        return "run", ()
    _state.unplaced = list(result) if isinstance(result, tuple) else [result]
    return "tuple" if isinstance(result, tuple) else "one", _descriptions(args[0] if args else None)


@_callback
def _end(local: Any) -> int:
    _state.catch_up()
    tape = _state.tapes[-1]
    tape.add(f"return {scalar(tape, _state.convert(_proxy(local('result'))))}")
    _state.seen = {id(x): index for index, x in enumerate(_state.convert(local("seen").as_proxy()))}
    if any(id(x) not in _state.seen for x in tape.operands()):
        tape.fail("torch.compile can't follow one of its operations on a captured tensor")
    return len(_state.captured)


@_callback
def _finish(local: Any) -> Any:
    texts = tuple(tape.text() for tape in _state.tapes)
    chosen = tuple(_state.seen[id(x)] for x in _state.captured)
    vars(_state).clear()  # Let go of the graph.
    return texts, chosen
