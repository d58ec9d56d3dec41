"""score_mod and mask_mod. tests/contract/test_options.py mixes them with the other options."""

import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from attn_dispatch import InputError, attention, attention_weights, configure, explain
from attn_dispatch._contract.arguments import CAPTURED
from attn_dispatch._contract.call import describe
from attn_dispatch._contract.device import describe_device
from attn_dispatch._contract.expression import OPERATIONS, Node, parse
from attn_dispatch._contract.reference import reference
from attn_dispatch._execution.gather import gather
from attn_dispatch._execution.route_cache import find_route
from attn_dispatch._selection.settings import active_number
from attn_dispatch.backends.math import dense

from ..support.cases import BF16, F32, F64, key_lists, packed, paged, qkv
from ..support.drawn import Drawn


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def small(**options):
    return qkv(2, 4, 5, 7, 4, kv_heads=2, dtype=F64, **options)


def trained(*shape, dtype=F64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_same(function, expected_function, leaves):
    """Compare two ways to the output and the LSE, and their gradients."""
    found = []
    for each in (function, expected_function):
        out, lse = each()
        loss = (out * torch.arange(out.numel()).view(out.shape).cos()).sum() + lse.nan_to_num(neginf=0).sum()
        is_trained = leaves and loss.requires_grad
        found.append(
            [out, lse, *(torch.autograd.grad(loss, leaves, materialize_grads=True) if is_trained else ())]
        )
    assert_close(*found, rtol=1e-9, atol=1e-9)


def check(arguments, captured=(), attend=attention):
    leaves = [x for x in (*arguments.values(), *captured) if getattr(x, "requires_grad", False)]
    assert_same(lambda: attend(**arguments, return_lse=True), lambda: reference(F64, **arguments), leaves)


def route(arguments):
    q, k, v, *_ = arguments.values()
    return find_route(
        *gather(q, k, v, {n: x for n, x in arguments.items() if n not in "qkv"}), active_number()
    )


def call_of_form(form):
    if form == "packed":
        return packed([3, 0, 6], [5, 2, 6], dim=4, kv_heads=2, dtype=F64, tail=2) | {"causal": True}
    arguments = small(grad=form != "paged")
    if form == "paged":
        return arguments | paged(arguments["k"], arguments["v"], torch.tensor([7, 4]), 3)
    if form == "listed":
        return qkv(2, 4, 2, 200, 4, kv_heads=2, dtype=F64) | {"kv_indices": key_lists((2, 2, 2, 5), 200)}
    return arguments | {"bias": trained(1, 4, 5, 7), "softcap": 3.0, "q_offset": torch.tensor([-1, 3])}


@pytest.mark.parametrize("seed", range(1, 41))
def test_random_expressions(seed):
    drawn, arguments = Drawn(seed), call_of_form(["dense", "packed", "paged", "listed"][seed % 4])
    with torch.set_grad_enabled("block_table" not in arguments):
        check(arguments | {"score_mod": drawn.score_mod, "mask_mod": drawn.mask_mod}, drawn.floats)


def test_random_expressions_reach_every_operation():
    reached, (q, k, v) = set(), small().values()
    for drawn in map(Drawn, range(1, 41)):
        given = gather(q, k, v, {"score_mod": drawn.score_mod, "mask_mod": drawn.mask_mod})
        call = describe(*given, describe_device(q.device, None), False, True)
        reached |= {node.op for node in call.score_mod.nodes + call.mask_mod.nodes}
    assert reached == {*OPERATIONS, "argument", "number", "load", "to"}


def test_it_means_a_bias_and_a_mask_built_by_hand():
    arguments, table = small(), trained(2, 4, 5, 7)
    mask = (torch.arange(5)[:, None] + 2 + torch.arange(7)) % 3 > 0
    functions = {
        "score_mod": lambda score, b, h, p, j: score + table[b, h, p - 2, j],
        "mask_mod": lambda b, h, p, j: (p + j) % 3 > 0,
    }
    assert_same(
        lambda: attention(**arguments, **functions, return_lse=True),
        lambda: attention(**arguments, bias=table, mask=mask[None, None], return_lse=True),
        [*arguments.values(), table],
    )
    q, k, v = arguments.values()
    assert_close(
        attention_weights(q, k, **functions) @ v.repeat_interleave(2, 1), attention(q, k, v, **functions)
    )


def test_an_expression_is_typed_and_has_no_waste():
    text = "sub 3 4; sub 3 4; aten.sin 0; number 2; mul 5 8; mul 6 8; add 9 10; div 0 11; return 12"
    nodes = parse("score_mod", text, (), "float").nodes
    assert [node.op for node in nodes] == [*["argument"] * 3, "sub", "number", "mul", "add", "to", "div"]
    assert nodes[-3:] == (
        Node("add", "int", (5, 5)),
        Node("to", "float", (6,), "float64"),
        Node("div", "float", (0, 7)),
    )


@pytest.mark.parametrize(
    "text",
    ["", "return 9", "load 0; return 5", "exec 0; return 5", "number x; return 5", "aten.save 0; return 5"],
)
def test_a_graph_with_a_bad_text_is_refused(text):
    with pytest.raises(InputError, match="score_mod: expected"):
        parse("score_mod", text, (), "float")


def test_a_text_that_an_earlier_release_stored_means_the_same():
    text = (
        "aten.gelu 0 approximate='tanh'; number 0.5; clamp_max 5 6; number 1; sub 4 8; load 0 9; number "
        "2; div 3 11; to int32 12; number 2; aten.add 10 13 alpha=14; gt 3 4; number -1.5; where 16 15 "
        "17; add 7 18; return 19"
    )
    arguments, table = small(), trained(3)

    def score_mod(s, b, h, p, j):
        added = torch.add(table[j - 1], (p / 2).int(), alpha=2).where(p > j, -1.5)
        return F.gelu(s, approximate="tanh").clamp(max=0.5) + added

    tensors, options = gather(*arguments.values(), {"score_mod": score_mod})
    tensors = tensors._replace(**dict.fromkeys(CAPTURED[1:]))
    with torch.no_grad():
        out, *_ = find_route(tensors, options._replace(score_mod=text), active_number()).run(tensors)
    assert_close(out, reference(F64, **arguments, score_mod=score_mod)[0])


def test_what_is_hidden_may_be_nan():
    slope = trained(4)

    def score_mod(score, b, h, p, j):
        return (score + slope[h]) * torch.log(p - j + 1)

    arguments = small() | {"score_mod": score_mod}
    check(arguments | {"causal": True}, [slope])
    check(arguments | {"mask_mod": lambda b, h, p, j: j <= p}, [slope])


def test_bad_indices_are_clamped_and_dividing_by_zero_is_no_error():
    arguments, table = small(), trained(3)
    for wild, tame in ((2**62, 2), (3, 2), (-1, 2), (-3, 0), (-(2**63), 0)):
        out = attention(**arguments, score_mod=lambda s, b, h, p, j, wild=wild: s * table[j * 0 + wild])
        assert_close(out, attention(**arguments | {"q": arguments["q"] * table[tame]}))
    out = attention(**arguments, mask_mod=lambda b, h, p, j: (-(2**63) // (j - 2) + p % (j - 2)) * 0 == 0)
    assert_close(out, attention(**arguments))


def test_routes_go_by_the_expression_and_changed_values_are_seen():
    arguments, state = small(grad=False), {"table": torch.randn(7, dtype=F64)}
    routes = []
    for step in range(6):
        state.update(width=2 + step, gain=np.float32(0.5 + step))
        state["table"] = state["table"].add_(1) if step % 2 else state["table"] * 2
        call = arguments | {
            "score_mod": lambda s, b, h, p, j: state["gain"] * s + state["table"][j] / 9 / 11,
            "mask_mod": lambda b, h, p, j: p - j + 0 + 1 < state["width"],
        }
        check(call)
        routes.append(route(call))
    assert len(set(routes)) == 2
    assert {node.value for node in routes[-1].call.score_mod.nodes if node.op == "number"} == {9, 11}


def test_checkpoints_of_layers_whose_numbers_differ():
    (q, k, v), table = small().values(), trained(7)

    def model(wrap):
        x = q
        for gain, shift in ((0.5, 1), (0.7, 1), (0.5, 2)):

            def score_mod(s, b, h, p, j, gain=gain, shift=shift):
                return s * gain - table[j - shift]

            x, lse = wrap(attention, x, k, v, score_mod=score_mod, return_lse=True)
        return x, lse

    assert_same(
        lambda: model(lambda *args, **named: checkpoint(*args, use_reentrant=False, **named)),
        lambda: model(lambda function, *args, **named: function(*args, **named)),
        [q, k, v, table],
    )


@pytest.mark.parametrize(
    ("score_mod", "named"),
    [
        (lambda s, b, h, p, j: torch.sin(s) + (p - j).cos(), "cos, sin"),
        (lambda s, b, h, p, j: F.gelu(s, approximate="tanh") + F.leaky_relu(s, 0.3), "gelu, leaky_relu"),
        (lambda s, b, h, p, j: F.logsigmoid(s) + F.relu(s) + ((1 << j) >> 2), "log_sigmoid, relu"),
        (lambda s, b, h, p, j: torch.add(s, torch.div(p - j, 2, rounding_mode="trunc"), alpha=2), "add, div"),
    ],
)
def test_other_operations_are_served_by_math_and_named_by_the_rest(score_mod, named):
    check(small() | {"score_mod": score_mod})
    q = torch.empty(1, 2, 256, 64, dtype=BF16, device="meta")
    with configure(arch="sm_90"):
        explanation = explain(q, q, q, score_mod=score_mod)
    assert explanation.backend == "math"
    (flash,) = (candidate for candidate in explanation.candidates if candidate.name == "flash")
    assert any(reason.endswith(f"{named} in a function") for reason in flash.reasons)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, p, j: s,
        lambda s, b, h, p, j: 0.1,
        lambda s, b, h, p, j: j,
        lambda s, b, h, p, j: s.half() + s.to(BF16) + (j * 100).to(torch.int8) / 64,
        lambda s, b, h, p, j: torch.where(j < p - 3, s, torch.full_like(s, -math.inf)),
        lambda s, b, h, p, j: (
            torch.tensor(0.5) * s + s.new_ones(()) + torch.tensor([[1, 2], [4, 3]])[b][j % 2]
        ),
    ],
)
def test_unusual_functions(score_mod):
    check(small() | {"score_mod": score_mod, "sinks": trained(4)})


TABLE = torch.ones(4, 7)
MANY = [torch.ones(()) for _ in range(9)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("add 0 0", r"a function of \(b, h, p, j\), got str"),
        (lambda b, h, p, j: True if p > j else j == 0, "torch.where"),
        (lambda b, h, p, j: 0 <= p - j < 3, "torch.where"),
        (lambda b, h, p, j: [True, False][b], "torch.where"),
        (lambda b, h, p, j: math.exp(p) > 1, "torch.where"),
        (lambda b, h, p, j: p.item() > 1, "torch.where"),
        (lambda b, h, p, j: p - j, "return a bool, got an int"),
        (lambda b, h, p, j: None, "scalars, got NoneType"),
        (lambda b, h, p, j: TABLE.repeat(1, 9)[h].sum() > 0, "vectors of 1 to 32 elements"),
        (lambda b, h, p, j: j < TABLE, "an index for each"),
        (lambda b, h, p, j: TABLE[:, j] > 0, "a scalar, got a vector of 4"),
        (lambda b, h, p, j: TABLE[:, j] > TABLE[h], "vectors of one length"),
        (lambda b, h, p, j: TABLE[b, h, j] > 0, "2 indices"),
        (lambda b, h, p, j: TABLE[h, j / 2] > 0, "ints as indices"),
        (lambda b, h, p, j: TABLE[:0][h, j] > 0, "at least one element"),
        (lambda b, h, p, j: TABLE.to("meta")[h, j] > 0, "captures: expected a tensor on q's device"),
        (lambda b, h, p, j: j.cumsum(0) > 0, "pointwise operations on scalars, got 'cumsum'"),
        (lambda b, h, p, j: torch.tensor([p, j]), "scalars, got list"),
        (lambda b, h, p, j: (j / 2) & 1, "bools or ints"),
        (lambda b, h, p, j: j + j < 2**70, "64 bits"),
        (lambda b, h, p, j: sum(MANY, j) > 0, "at most 8 tensors"),
    ],
)
def test_errors(function, message):
    with pytest.raises(InputError, match=message):
        attention(**small(), mask_mod=function)


def test_memory_is_linear_in_both_passes(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(dense, "_CPU_CHUNK", 2**10)
    arguments, gate = qkv(1, 1, 200, dim=4, dtype=F64), trained(200)
    arguments |= {
        "score_mod": lambda s, b, h, p, j: s + gate[p] * gate[j],
        "mask_mod": lambda b, h, p, j: p != j,
    }
    check(arguments, [gate])
    q, k, v, *_ = arguments.values()
    tensors, options = gather(q, k, v, {name: arguments[name] for name in ("score_mod", "mask_mod")})
    served = route(arguments)
    with torch.no_grad(), Largest() as largest:
        out, lse, saved, _ = served.run(tensors)
        assert served.backward(tensors, out, lse, saved, out, None).captured["captured_0"].any()
    assert options.trained == 1
    assert largest.size == 32 * 200


def test_no_chunk_makes_a_gradient_of_a_whole_table(monkeypatch):
    class Counting(TorchDispatchMode):
        tables = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_new = not any(x.alias_info for x in function._schema.returns)
            self.tables += is_new and isinstance(result, torch.Tensor) and result.numel() >= table.numel()
            return result

    monkeypatch.setattr(dense, "_CPU_CHUNK", 2**10)
    table = trained(1, 200, 200)
    arguments = qkv(1, 1, 200, dim=4, dtype=F64) | {"score_mod": lambda s, b, h, p, j: s + table[h, p, j]}
    q, k, v, score_mod = arguments.values()
    (tensors, _), served = gather(q, k, v, {"score_mod": score_mod}), route(arguments)
    with torch.no_grad(), Counting() as counting:
        out, lse, saved, _ = served.run(tensors)
        served.backward(tensors, out, lse, saved, out, None)
    assert counting.tables == 1


def test_gradients_have_the_captured_dtype_and_masks_give_none():
    table, merit = trained(7, dtype=BF16), trained(7)
    for q_len in (5, 0):
        out = attention(
            **qkv(2, 4, q_len, 7, 4, dtype=F32, grad=False),
            score_mod=lambda s, b, h, p, j: s + table[j],
            mask_mod=lambda b, h, p, j: merit[j] > -1,
        )
        d_table, d_merit = torch.autograd.grad(out.sum(), [table, merit], allow_unused=True)
        assert (d_table.dtype, bool(d_table.any()), d_merit) == (BF16, q_len > 0, None)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = (
            torch.nn.Parameter(trained(4, 9).detach()),
            torch.nn.Parameter(trained().detach()),
        )
        self.register_buffer("documents", torch.tensor([0, 0, 0, 1, 1, 1, 1]))
        self.attend = attention

    def forward(self, q, k, v, width=3, cap=2.5):
        def score_mod(score, b, h, p, j):
            near = self.table[h][(p - j).clamp(-4, 4) + 4] + (b * j).to(score.dtype).sin()
            return torch.where(p == j, 0.5, cap * torch.tanh(self.gain * score) + near / k.shape[2])

        def mask_mod(b, h, p, j):
            return (self.documents[p] == self.documents[j]) & ~(p - j >= width)

        return self.attend(q, k, v, score_mod=score_mod, mask_mod=mask_mod, return_lse=True)

    def expected(self, *inputs):
        self.attend = lambda *args, **options: reference(F64, *args, **options)
        try:
            return self(*inputs)
        finally:
            self.attend = attention


def test_compiled_graphs_see_changed_values_and_stop_compiling():
    from torch._dynamo.testing import CompileCounterWithBackend

    model, counter, inputs = Model(), CompileCounterWithBackend("aot_eager"), list(small().values())
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for step in range(4):
        model.table.data += 1
        given = (*inputs, 2 + step, 1.5 + step)
        assert_same(
            lambda x=given: compiled(*x), lambda x=given: model.expected(*x), [*inputs, *model.parameters()]
        )
    assert counter.frame_count == 2


def test_an_exported_graph_can_be_stored_and_trained():
    model, inputs, file = Model(), tuple(small().values()), io.BytesIO()
    with torch.no_grad():
        torch.export.save(torch.export.export(model, inputs), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    found = [
        (out, *torch.autograd.grad(out.square().sum(), [*inputs, each.table, each.gain]))
        for each, (out, _) in ((loaded, loaded(*inputs)), (model, model.expected(*inputs)))
    ]
    assert_close(*found)


def test_torch_func_and_higher_derivatives():
    (q, k, v), table, flags = small(grad=False).values(), trained(2, 7).detach(), torch.arange(7) != 2

    def loss(attend):
        def function(q, table):
            options = {"score_mod": lambda s, b, h, p, j: s * table[b, j] * flags[j] + (p - j + 1).log()}
            return attend(q, k, v, causal=True, return_lse=True, **options)[0].square().sum()

        return function

    def as_bias(q, k, v, score_mod, **options):
        table = score_mod.__closure__[score_mod.__code__.co_freevars.index("table")].cell_contents
        distance = (torch.arange(2, 7, dtype=F64)[:, None] - torch.arange(7) + 1).clamp(min=1)
        return attention(
            q, k * (table * flags)[:, None, :, None], v, bias=distance.log()[None, None], **options
        )

    func = torch.func
    for tool in (
        lambda f: func.grad(f, (0, 1))(q, table),
        lambda f: func.jvp(f, (q, table), (q, table)),
        lambda f: func.grad(lambda table: func.grad(f, 1)(q, table).square().sum())(table),
        lambda f: func.vmap(func.grad(f, 1), (0, None))(torch.stack([q, 2 * q]), table),
    ):
        assert_close(tool(loss(attention)), tool(loss(as_bias)))
