"""What holds in one thread only: inside a module under patch_model(), or while a checkpoint is recomputed."""

import threading
from typing import Any


class _Scope(threading.local):
    def __init__(self) -> None:
        # The running module's settings as JSON, a form that torch.compile can guard on and put in a graph.
        self.model: str | None = None
        # During a recomputation, the values that the process had in the forward pass, if they have changed.
        self.settings: int | None = None
        self.reach: int | None = None
        self.leaves_operator = False  # Whether torch's SDPA operator is to run torch's kernels regardless.


scope = _Scope()


class Scoped:
    """Sets a field of `scope` at once. Used in `with`, it undoes that at the end of the block."""

    def __init__(self, field: str, value: object, result: Any = None) -> None:
        self._field, self._previous, self._result = field, getattr(scope, field), result
        setattr(scope, field, value)

    def __enter__(self) -> Any:
        return self._result

    def __exit__(self, *exception: object) -> None:
        setattr(scope, self._field, self._previous)
