"""Says whether the program would carry on if the import in progress failed.

Like finder.py, this file imports only the standard library.
"""

import ast
import builtins
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

# These run a program's threads, cells, jobs or tests. They catch every exception, but only to report it.
_RUNNERS = sys.stdlib_module_names | {"IPython", "_pytest", "pluggy", "hydra"}
# Before they load a model's own code, these try each import that it does not guard, and raise afterwards.
_CHECKERS = ("transformers.dynamic_module_utils", "diffusers.utils.dynamic_modules_utils")


def callers() -> Iterator[FrameType]:
    """Yield this thread's frames from the innermost, less the import system's and our finder's."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        of_python = frame.f_code.co_filename.startswith("<frozen ")
        if not of_python and not module_of(frame).startswith(("importlib", f"{__package__}.")):
            yield frame


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_guarded(frames: Iterable[FrameType]) -> bool:
    """Follow a ModuleNotFoundError outwards. A handler that ends by raising or exiting is no guard."""
    error: type = ModuleNotFoundError
    for frame in frames:
        if module_of(frame) in _CHECKERS:
            continue
        blocks = _blocks("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        if blocks is None and _may_be_handled(frame):
            return True
        for block in blocks or ():
            inside = block.body[0].lineno <= frame.f_lineno <= block.body[-1].end_lineno
            # A block that starts before the function only surrounds its definition.
            if not inside or block.lineno < frame.f_code.co_firstlineno:
                continue
            for caught, body in _handlers(block, frame):
                if not issubclass(error, caught):
                    continue
                raised = _raised_by(body, error, frame)
                if raised is None:
                    catches_all = issubclass(Exception, caught)
                    return not (catches_all and module_of(frame).partition(".")[0] in _RUNNERS)
                error = raised
                break
    return False


@functools.lru_cache(maxsize=64)
def _blocks(source: str) -> list[Any] | None:
    """Return the `try` and `with` statements, inner ones first, or None if there is no usable source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler has already given them.
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return None
    blocks = [node for node in reversed(nodes) if isinstance(node, ast.With) or hasattr(node, "handlers")]
    return blocks if source else None


def _may_be_handled(frame: FrameType) -> bool:
    """Without the source, as under `python -c`, any `try` around the instruction counts as a guard."""
    code = dis.Bytecode(frame.f_code)
    spans = [(entry.start, entry.end) for entry in getattr(code, "exception_entries", ())]
    spans += [(op.offset, op.argval) for op in code if op.opname in ("SETUP_FINALLY", "SETUP_WITH")]  # 3.10
    return any(start <= frame.f_lasti < end for start, end in spans)


def _handlers(block: Any, frame: FrameType) -> Iterator[tuple[tuple[type, ...], list[ast.stmt]]]:
    """Yield what each of the block's handlers catches, and its statements."""
    for handler in getattr(block, "handlers", ()):
        yield (handler.type and _exceptions(handler.type, frame)) or (BaseException,), handler.body
    # A context manager that is given exception classes is taken for contextlib.suppress.
    for item in getattr(block, "items", ()):
        for argument in getattr(item.context_expr, "args", ()):
            yield _exceptions(argument, frame), []


def _raised_by(body: list[ast.stmt], error: type, frame: FrameType) -> type | None:
    """Return the exception that a handler always ends with, or None if the program may carry on."""
    nodes = (node for statement in body for node in ast.walk(statement))
    if not body or any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes):
        return None
    match body[-1]:
        case ast.Raise(exc=ast.Call(func=raised)) | ast.Raise(exc=raised):
            return next(iter(_exceptions(raised, frame)), error)
        case ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))):
            return SystemExit if name in ("exit", "_exit", "quit") else None
    return None


def _exceptions(node: ast.AST | None, frame: FrameType) -> tuple[type, ...]:
    """Return the exception classes that an expression names. It runs none of the program's code."""
    if isinstance(node, ast.Tuple):
        return tuple(each for element in node.elts for each in _exceptions(element, frame))
    value = _value(node, frame)
    values = value if type(value) is tuple else (value,)
    return tuple(each for each in values if issubclass(type(each), type) and issubclass(each, BaseException))


def _value(node: ast.AST | None, frame: FrameType) -> Any:
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, frame), node.attr, None)
    if isinstance(node, ast.Name):
        return frame.f_globals.get(node.id, vars(builtins).get(node.id))
    return None
