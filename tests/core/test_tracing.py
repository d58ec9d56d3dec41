"""A traced function does what it does when called on tensors, or is refused. Nothing in it is ignored."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from attn_dispatch import InputError, attention
from attn_dispatch._contract.reference import reference

from ..support.cases import F64

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V, X, W, WEIGHTS = (
    torch.randn(shape, dtype=F64, generator=GENERATOR).requires_grad_()
    for shape in (*[(1, 2, 4, 4)] * 3, (4, 3), 3, (1, 2, 4, 4))
)
CELLS = torch.tensor([[0, 0], [0, 1], [2, 1], [3, 3]])
LEAVES = [Q, K, V, X, W]


def with_gradients(out):
    return out, torch.autograd.grad(out, LEAVES, WEIGHTS, materialize_grads=True)


def called_on_each_score(score_mod):
    """Loop over the scores, so that torch alone says what the function means."""
    scores, results = Q @ K.mT / 2, []
    torch.set_default_dtype(F64)
    try:
        for index in itertools.product(*map(range, scores.shape)):
            results.append(score_mod(scores[index].clone(), *map(torch.tensor, index)).to(F64))
    finally:
        torch.set_default_dtype(torch.float32)
    return torch.stack(results).view(scores.shape).softmax(-1) @ V


def casts(s, b, h, p, j):
    d = (p - j) / 2
    by_python = d.to(int) + j.to(float) / 3 + d.to(bool) + (3 * d).to(dtype=int)
    return (
        s
        + by_python
        + d.to("cpu", torch.int32)
        + d.to(j)
        + d.type(torch.int8)
        + d.to(s.device) * j.type_as(s)
    )


def aliases(s, b, h, p, j):
    d = p - j
    alias, same, copy, other, early = d, d.long(), d.clone(), d.to(torch.int64, copy=True), abs(d)
    alias %= 3
    same += 1
    early *= 2
    j //= 2
    return s * d + copy * j + other * s + early


def methods_in_place(s, b, h, p, j):
    t, flag = s * 2, p > j
    t.add_(j, alpha=2).clamp_(max=3.5).masked_fill_(p == j, 0.25)
    flag |= j == 3
    s.mul_(3)
    F.relu(s, inplace=True)
    return t * flag + s


def out_keyword(s, b, h, p, j):
    d = p - j
    torch.mul(d, j, out=d)
    return s * d


def no_grad(s, b, h, p, j):
    with torch.no_grad():
        frozen, size, point = s * W[0], abs(s), X[p].clone()
        frozen += 1
        with torch.enable_grad():
            live = s * W[1]
    with torch.set_grad_enabled(False):
        also = s.tanh()
    return s * frozen + live + also + size + point[0] * abs(s)


def detached(s, b, h, p, j):
    return s * s.detach() + s.data * X[p].detach()[1] + torch.detach(X[j, 0]) * s + j.detach()


def keywords(s, b, h, p, j):
    d = p - j
    rounded = (
        torch.div(d, 2, rounding_mode="trunc")
        + d.div(other=2, rounding_mode="floor")
        + (d / 3).round(decimals=1)
    )
    chosen = (
        s.where(condition=d > 0, other=0.5) + torch.where(d > 1, input=s, other=-s) + s.clamp_min(min=0.1)
    )
    filled = torch.full_like(s, 2.7, dtype=torch.int64) + j.new_full((), 2.7) + s.new_ones(2).sum()
    return torch.sub(input=s, other=d, alpha=3) * rounded + chosen * filled + 2**j - 7 // (j + 1)


def distances(s, b, h, p, j):
    d = X[p] - X[j]
    norms = d.norm() + torch.linalg.norm(d, 1) + torch.linalg.vector_norm(d, ord=3, dim=-1) + d.norm(math.inf)
    return s - d.square().sum() + norms + torch.dist(X[p], X[j]) + (W * d).mean(-1, keepdim=True)[0]


def products(s, b, h, p, j):
    area = torch.linalg.cross(X[p], X[j]) @ W
    return (
        s * torch.dot(X[p], X[j]) / X[p].shape[-1] + area + X[j].prod() + (X[p] * s).sin().amax() + W @ X[j]
    )


def components(s, b, h, p, j):
    d = abs(X[p] - 2 * X[j])
    x, y, z = d
    first, *_ = X[j].unbind(-1)
    picked = d[h] + d[-1 - h] + d[..., 0] + d[1:].sum() + X[p, :2].min() + X[:, h][j] + X[..., 1][p] * first
    return s * x + y / len(d) - z * d.size(0) + picked + torch.stack([s, j / 2]).norm()


def grids(s, b, h, p, j):
    d = CELLS[p] - CELLS[j]
    d *= 2
    near = (d.abs() <= 2).all() | (~(d == 0)).any(dim=0) & (h == 0)
    return (
        torch.where(near, s * (d > 0).sum(), d.abs().max())
        + d.float().mean()
        + (d / 4).sum(dtype=torch.int64)
    )


def untraced_writes(s, b, h, p, j):
    first, table = X[p, 0], F.dropout(W * 2, 0.5, False)
    table[0] = 1
    table += 1
    return s * first + table[h]


HONOURED = [
    *(casts, aliases, methods_in_place, out_keyword, no_grad, detached, keywords),
    *(distances, products, components, grids, untraced_writes),
]


def attend(score_mod, compiled, fullgraph=True):
    def call(q):
        return attention(q, K, V, score_mod=score_mod)

    if not compiled:
        return call(Q)
    torch.compiler.reset()
    return torch.compile(call, backend="eager", fullgraph=fullgraph)(Q)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("score_mod", HONOURED)
def test_it_means_what_calling_it_does(score_mod, compiled):
    assert_close(with_gradients(attend(score_mod, compiled)), with_gradients(called_on_each_score(score_mod)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("score_mod", [casts, aliases, no_grad, distances, components])
def test_so_does_the_reference(score_mod):
    out, _ = reference(F64, Q, K, V, score_mod=score_mod)
    assert_close(with_gradients(out), with_gradients(called_on_each_score(score_mod)))


def test_inference_mode_stops_gradients():
    def score_mod(s, b, h, p, j):
        with torch.inference_mode():
            frozen = s * 2
        return s + frozen

    expected = with_gradients(called_on_each_score(lambda s, *_: s + s.detach() * 2))
    for compiled in (False, True):
        assert_close(with_gradients(attend(score_mod, compiled, fullgraph=False)), expected)


def test_one_graph_holds_a_checkpoint_with_numpy_numbers_and_dynamic_sizes():
    gain = np.float32(0.3)

    def layer(q, table):
        return attention(q, q, q, score_mod=lambda s, b, h, p, j: s * gain + table[h][j] / len(table[h]))

    def model(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for length in (5, 6, 7):
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((1, 2, length, 4), (2, length))]
        assert_close(
            *[torch.autograd.grad(each(*inputs).square().sum(), inputs) for each in (compiled, layer)]
        )
    assert counter.frame_count == 2


def test_a_graph_break_in_a_function_changes_nothing():
    def score_mod(s, b, h, p, j):
        d = ~(p == j) * X[p, h]
        torch._dynamo.graph_break()
        return s * d

    assert_close(attend(score_mod, True, fullgraph=False), called_on_each_score(score_mod))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def through_a_view(s, b, h, p, j):
    s.data.clamp_(max=0)
    return s


def in_place_without_grad(s, b, h, p, j):
    with torch.no_grad():
        s += 1
    return s


def written_after_reading(s, b, h, p, j):
    table = W.detach().clone()
    before = table[h]
    table.view(-1)[0] = 5
    return s * before


def assigned(s, b, h, p, j):
    d = X[p] * 2
    d[0] = 0
    return d.sum()


@torch.library.custom_op("tracing_tests::exp", mutates_args=())
def not_exp(x: torch.Tensor) -> torch.Tensor:
    return x + 1


not_exp.register_fake(torch.empty_like)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (through_a_view, "through a view"),
        (in_place_without_grad, "no_grad"),
        (written_after_reading, "after reading it"),
        (assigned, "can't assign"),
        (lambda s, b, h, p, j: torch.zeros(()).add_(s), "into a captured tensor"),
        (lambda s, b, h, p, j: j.div_(2), "can't write torch.float64"),
        (lambda s, b, h, p, j: s + torch.rand(()), "random"),
        (lambda s, b, h, p, j: F.dropout(s), "dropout"),
        (lambda s, b, h, p, j: Reversed.apply(s), "autograd.Function"),
        (lambda s, b, h, p, j: s.type("torch.LongTensor"), "expected a dtype"),
        (lambda s, b, h, p, j: s.sum(axis=0), "unexpected keyword argument 'axis'"),
        (lambda s, b, h, p, j: torch.max(s, 0), "no axis"),
        (lambda s, b, h, p, j: s.requires_grad_(False), "requires_grad"),
        (lambda s, b, h, p, j: torch.ops.tracing_tests.exp(s), "tracing_tests.exp"),
    ],
)
def test_what_cannot_be_followed_is_refused(score_mod, message, compiled):
    with pytest.raises(InputError, match=message):
        attend(score_mod, compiled, fullgraph=False)


@pytest.mark.parametrize(
    ("operation", "slopes"),
    [
        (torch.minimum, (0.5, 0.5)),
        (torch.maximum, (0.5, 0.5)),
        (torch.clamp_min, (1, 0)),
        (lambda x, y: x.clamp(max=y), (1, 0)),
        (lambda x, y: x.clamp(0, 0), (1, 0)),
        (lambda x, y: abs(x - y), (0, 0)),
    ],
)
def test_derivatives_at_ties_are_the_documented_ones(operation, slopes):
    x, y = (torch.zeros(1, requires_grad=True) for _ in range(2))
    zeros = torch.zeros(1, 1, 1, 4)
    options = {"score_mod": lambda s, b, h, p, j: operation(x[j], y[j]), "return_lse": True}
    for _, lse in (attention(zeros, zeros, zeros, **options), reference(F64, zeros, zeros, zeros, **options)):
        assert tuple(map(float, torch.autograd.grad(lse.sum(), [x, y], materialize_grads=True))) == slopes


def test_differences_of_float64_elements_survive_a_float32_call():
    times = (1.7e9 + torch.arange(4, dtype=F64) / 3).requires_grad_()
    functions = {
        "score_mod": lambda s, b, h, p, j: (s + times[p] - times[j]) * (times[j] - 1.7e9),
        "mask_mod": lambda b, h, p, j: times[j] >= times[p] - 0.5,
    }
    found, wanted = (attention(Q.to(x), K.to(x), V.to(x), **functions).double() for x in (torch.float32, F64))
    results = [(out, torch.autograd.grad(out, [Q, times], WEIGHTS)) for out in (found, wanted)]
    assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("mask_mod", "message"),
    [
        (lambda b, h, p, j: W[j] > 0, "axis of size 3, got `j`, which reaches 3"),
        (lambda b, h, p, j: X[h][p] > 0, "axis of size 3, got `p`"),
        (lambda b, h, p, j: (X[h] * 2)[p] > 0, "axis of size 3, got `p`"),
        (lambda b, h, p, j: X[j, 3] > 0, "axis of size 3, got 3"),
        (lambda b, h, p, j: X[j, -4] > 0, "axis of size 3, got -4"),
        (lambda b, h, p, j: p // 0 > j % 0, "by zero"),
    ],
)
def test_an_index_that_is_sure_to_be_bad_is_refused(mask_mod, message):
    with pytest.raises(InputError, match=message):
        attention(Q, K, V, mask_mod=mask_mod)


def test_a_table_need_not_cover_keys_that_are_hidden():
    expected = attention(Q[:, :, :3], K[:, :, :3], V[:, :, :3], causal=True, bias=W[None, None, None])
    for options in ({"causal": "top_left"}, {"causal": True, "kv_lens": torch.tensor([3])}):
        assert_close(
            attention(Q[:, :, :3], K, V, score_mod=lambda s, b, h, p, j: s + W[j], **options), expected
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("owner", [torch.Tensor, torch.special, F], ids=lambda owner: owner.__name__)
def test_every_operation_that_is_accepted_is_right(owner):
    """Operands are read again afterwards, in case the operation wrote to one."""
    accepted = 0
    for name, operands in itertools.product(dir(owner), ("s", "sj", "j2", "xx")):
        if name.startswith(("_", "has_torch_function")) or not inspect.isroutine(getattr(owner, name)):
            continue

        def score_mod(s, b, h, p, j, name=name, operands=operands):
            values = {"s": s.sigmoid(), "j": j + 1, "x": X[p] * X[j], "2": 2}
            first, *others = (values[letter] for letter in operands)
            result = (
                getattr(first, name)(*others)
                if owner is torch.Tensor
                else getattr(owner, name)(first, *others)
            )
            return (result + first).sum().double().tanh()

        with torch.no_grad():
            try:
                found = attention(Q, K, V, score_mod=score_mod)
                wanted = called_on_each_score(score_mod)
            except (ValueError, TypeError, RuntimeError, AttributeError, IndexError):  # By us or by torch.
                continue
        accepted += 1
        assert_close(found, wanted, equal_nan=True, msg=f"{name}({', '.join(operands)})")
    assert accepted > 20
