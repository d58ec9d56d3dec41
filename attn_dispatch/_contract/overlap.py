"""Where tensors lie in memory, and whether they share any."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def have_addresses(tensors: Iterable[Tensor | None]) -> bool:
    """Tell whether these are plain tensors, and not the stand-ins of a tracer or a transform."""
    return not (
        is_compiling()
        or not all(x is None or type(x) in _PLAIN_TENSORS for x in tensors)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def share_memory(a: Tensor, b: Tensor) -> bool:
    """Tell whether any byte belongs to both. Views that only interleave share none."""
    first, second = a.untyped_storage(), b.untyped_storage()
    near = -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()
    return near and np.shares_memory(_addresses(a, a.data_ptr()), _addresses(b, b.data_ptr()))


def overlaps_itself(tensor: Tensor) -> bool:
    """Tell whether two elements have one place, as after expand() or unfold()."""
    sizes, strides, axes = tensor.shape, tensor.stride(), range(tensor.dim())
    # Usually each axis steps past all that the axes inside it span.
    for axis in axes:
        inner = [(sizes[i] - 1) * strides[i] for i in axes if i != axis and strides[i] <= strides[axis]]
        if strides[axis] <= sum(inner) and sizes[axis] > 1 and tensor.numel() > 0:
            return is_compiling() or _has_repeats(_addresses(tensor, 1))
    return False


def _has_repeats(array: Any) -> bool:
    """Shifting two elements keeps their distance, so one may have index 0 on the axis where they part."""
    return array.ndim > 0 and (np.shares_memory(array[:1], array[1:]) or _has_repeats(array[0, ...]))


def _addresses(tensor: Tensor, start: int) -> Any:
    """Return an array with the tensor's layout at this address, which may be a GPU's. It is never read."""
    strides = tuple(int(stride) * tensor.itemsize for stride in tensor.stride())
    place = {"data": (start, True), "shape": tuple(map(int, tensor.shape)), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={"typestr": f"|V{tensor.itemsize}", **place}))
