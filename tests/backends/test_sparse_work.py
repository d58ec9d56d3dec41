"""On the CPU, a sparse call's work grows with the scores that it can see. This counts, and times nothing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attn_dispatch._contract.arguments import DEFAULT_OPTIONS, Options, Tensors
from attn_dispatch._execution.route import select
from attn_dispatch._selection import registry
from attn_dispatch._selection.settings import get_config

from ..support.cases import F32, qkv


class Work(TorchDispatchMode):
    """Counts the operations that are not views, and the elements that they write."""

    operations = elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.operations += 1
            self.elements += sum(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def diagonal(length, first_column=False):
    blocks = torch.eye(length // 128, dtype=torch.bool)
    blocks[:, 0] |= first_column
    return {"block_mask": blocks[None, None]}, {"block_size": (128, 128)}


CALLS = {
    "diagonal blocks": diagonal,
    "diagonal blocks and the first column": lambda length: diagonal(length, True),
    "window": lambda length: ({}, {"window": (63, 0)}),
}


def work_of(case, length):
    tensors, options = CALLS[case](length)
    t = Tensors(**qkv(1, 1, length, dim=2, dtype=F32, grad=False), **tensors)
    options = Options(**DEFAULT_OPTIONS | options | {"needs_grad": True})
    call, t, _ = select(t, options, get_config())
    plan = registry.load("math").prepare(call, t)
    with Work() as work:
        out, lse, saved = plan.forward(t)
        plan.backward(t, out, lse, saved, out, None)
    return work


@pytest.mark.parametrize("case", CALLS)
def test_four_times_the_length_takes_four_times_the_work(case, monkeypatch):
    # At the longer length, this budget would hold few queries' scores with all the keys.
    monkeypatch.setattr("attn_dispatch.backends.math.dense._CPU_CHUNK", 2**15)
    short, long = work_of(case, 512), work_of(case, 2048)
    limit = 4.5  # The first rows see fewer keys than the rest.
    assert long.operations <= limit * short.operations
    assert long.elements <= limit * short.elements
