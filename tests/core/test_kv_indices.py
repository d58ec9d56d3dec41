"""kv_indices in the core and in `math`: checks, torch's tools, and the two ways of computing them."""

import random
import re

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from attn_dispatch import InputError, attention, configure, explain
from attn_dispatch._execution.gather import gather
from attn_dispatch._execution.route_cache import find_route
from attn_dispatch._selection.settings import active_number
from attn_dispatch.backends import _spans
from attn_dispatch.backends.math import dense, listed, problem

from ..support.cases import F32, F64, key_lists, packed, paged, qkv
from ..support.mixes import APART, OPTIONS, draw_options, mix
from ..support.targets import Target
from ..support.unchecked import unchecked_indices


def as_mask(indices, kv_len, heads):
    mask = (indices[..., None] == torch.arange(kv_len)).any(-2)
    return mask.repeat_interleave(heads // mask.shape[1], 1)


@pytest.mark.parametrize("gathers", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_gathering_and_masking_both_serve_every_option(gathers, seed, monkeypatch):
    monkeypatch.setattr(problem, "gathers", lambda span, _: gathers and span.keys.stop > span.keys.start)
    if seed % 2:  # As on a GPU, where the host does not know the lengths.
        monkeypatch.setattr(_spans, "_may_read", lambda tensors: False)
    rng = random.Random(seed)
    options = draw_options(rng, [name for name in OPTIONS if name not in APART], 7)
    assert not Target("math", "math", "cpu").compare_options(mix(rng, [*options, "indices"]), examples=1)


@pytest.mark.parametrize("shape", [(2, 4, 9, 200), (1, 4, 1, 200), (2, 1, 9, 1)], ids=str)
def test_a_gathered_bias_gets_its_gradient(shape, monkeypatch):
    monkeypatch.setattr(dense, "_CPU_CHUNK", 2**11)
    arguments = qkv(2, 4, 9, 200, 8, kv_heads=2, dtype=F64) | {"kv_indices": key_lists((2, 2, 9, 6), 200)}
    bias = torch.randn(shape, dtype=F64, requires_grad=True)
    Target("math", "math", "cpu").compare(arguments | {"bias": bias, "kv_starts": torch.tensor([30, 3])})


@pytest.mark.parametrize("sort", [True, False])
def test_adding_rows_at_places_that_repeat(sort):
    whole, rows = torch.zeros(3, 2, 9, 4), torch.randn(2, 2, 20, 4)
    places = torch.arange(2).view(2, 1, 1), torch.arange(2).view(2, 1), torch.randint(5, (2, 1, 20))
    expected = whole.clone()
    expected[1:, :, 2:7].scatter_add_(2, places[2][..., None].expand_as(rows), rows)
    listed.add_at(whole[1:, :, 2:7], places, rows, sort)
    assert_close(whole, expected)


def test_the_forward_pass_makes_nothing_as_long_as_the_cache():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not operator.is_view:
                self.size = max(self.size, result.numel())
            return result

    keys = torch.randn(1, 1, 1, 8).expand(1, 1, 2**24, 8)
    given = {"kv_indices": torch.arange(64).expand(1, 1, 5, 64) * 1000, "causal": True}
    tensors, options = gather(torch.randn(1, 4, 5, 8), keys, keys, given)
    route = find_route(tensors, options, active_number())
    with Largest() as largest:
        route.run(tensors)
    assert largest.size == 5 * 64 * 8


@pytest.mark.parametrize("q_len", [1, 64])
@pytest.mark.parametrize("invariant", [False, True])
def test_math_reads_no_value_on_the_host(q_len, invariant):
    """Meta tensors have none to read."""
    arguments = qkv(2, 4, q_len, 256, 8, kv_heads=2, dtype=F32) | {"kv_lens": torch.tensor([256, 9])}
    arguments["kv_indices"] = key_lists((2, 2, q_len, 16), 256)
    for given in (arguments, arguments | paged(arguments["k"], arguments["v"], arguments["kv_lens"], 16)):
        given = {name: x.to("meta") for name, x in given.items()}
        tensors, options = gather(given.pop("q"), given.pop("k"), given.pop("v"), given | {"causal": True})
        with configure(batch_invariant=invariant), torch.no_grad():
            out, lse, saved, route = find_route(tensors, options, active_number()).run(tensors)
            assert (route.backend, out.shape) == ("math", tensors.q.shape)
            if route.call.training:
                assert route.backward(tensors, out, lse, saved, out, None).k.shape == tensors.k.shape


def test_check_inputs_names_the_wrong_index():
    plain = qkv(1, 2, 2, 6, 8, dtype=F32, grad=False)
    ragged = packed([1, 1], [6, 3], 2, 8, dtype=F32, tail=1)
    pages = plain | paged(plain["k"], plain["v"], torch.tensor([5]), 4)
    for arguments, lists, complaint in [
        (plain, [[[0, -1, -1], [5, 1, 0]]], None),
        (plain, [[[0, 1, 2], [1, 6, 0]]], "values from -1 to 5, got 6 at index [0, 0, 1, 1]"),
        (plain, [[[0, -2, 2], [1, 2, 0]]], "got -2 at index [0, 0, 0, 1]"),
        (plain, [[[0, 1, 2], [4, 1, 4]]], "no key twice in a query's list, got 4 at index [0, 0, 1, 2]"),
        (plain, [[[], []]], None),
        (pages, [[[7], [0]]], None),
        (pages, [[[8], [0]]], "values from -1 to 7, got 8"),
        (ragged, [[5], [2], [99]], None),
        (ragged, [[5], [3], [0]], "its sequence's last key, got 3 at index [0, 1, 0]"),
    ]:
        arguments = arguments | {"kv_indices": torch.tensor([lists], dtype=torch.int32)}
        with unchecked_indices():
            assert attention(**arguments).isfinite().all()
        with unchecked_indices(), configure(check_inputs=True):
            if complaint is None:
                attention(**arguments)
                continue
            with pytest.raises(InputError, match=f"^kv_indices: .*{re.escape(complaint)}"):
                attention(**arguments)


def test_explain_names_the_feature():
    explanation = explain(**qkv(1, 2, 2, 6, 8, dtype=F32), kv_indices=key_lists((1, 1, 2, 3), 6))
    assert (explanation.backend, "kv_indices" in explanation.call) == ("math", True)
    assert (
        "does not support kv_indices" in next(c for c in explanation.candidates if c.name == "sdpa").reasons
    )


def sparse(q, k, v, indices):
    return attention(q, k, v, kv_indices=indices, causal=True)


def masked(q, k, v, indices):
    return attention(q, k, v, mask=as_mask(indices, k.shape[2], q.shape[1]), causal=True)


def inputs(q_len=3, kv_len=40, count=4):
    tensors = qkv(2, 4, q_len, kv_len, 3, kv_heads=2, dtype=F64).values()
    return *tensors, key_lists((2, 2, q_len, count), kv_len)


def loss(f):
    return lambda *x: f(*x).sin().sum()


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(lambda *qkv: f(*qkv, x[3]), x[:3], x[:3]),
    "second order": lambda f, x: func.grad(lambda *x: func.grad(loss(f), 1)(*x).square().sum(), (0, 1, 2))(
        *x
    ),
    "vmap over q": lambda f, x: func.vmap(f, (0, None, None, None))(torch.stack([x[0], -x[0]]), *x[1:]),
    "gradients by list": lambda f, x: func.vmap(func.grad(loss(f), (0, 1, 2)), (None, None, None, 1))(
        *x[:3], torch.stack([x[3], x[3].flip(2)], 1)
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(transform):
    x = inputs()
    assert_close(TRANSFORMS[transform](sparse, x), TRANSFORMS[transform](masked, x))


def test_an_exported_graph_serves_other_sizes():
    class Model(torch.nn.Module):
        def forward(self, *x):
            return sparse(*x)

    free = torch.export.Dim.DYNAMIC
    shapes = ({2: free}, {2: free}, {2: free}, {2: free, 3: free})
    exported = torch.export.export(Model(), inputs(5, 40, 6), dynamic_shapes=(shapes,)).module()
    x = inputs(7, 11, 9)
    assert_close(*[(f(*x), torch.autograd.grad(loss(f)(*x), x[:3])) for f in (exported, masked)])
