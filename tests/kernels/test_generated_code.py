"""The code that is written for a function, score by score, against the function itself under autograd."""

import itertools
import math
import operator
import random
import re
import struct
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch
from attn_dispatch._contract.expression import OPERATIONS, Node
from attn_dispatch._contract.on_scalars import on_each_score
from attn_dispatch._execution.gather import gather
from attn_dispatch._execution.route import select
from attn_dispatch.backends.jit import compiler
from attn_dispatch.backends.kernels import abi, functions, params
from attn_dispatch.backends.kernels.family import Shapes
from attn_dispatch.backends.kernels.functions.ranges import Range, ranges

from .. import emulator
from ..support.cases import BF16, F16, F32, F64, qkv
from ..support.drawn import Drawn
from ..support.targets import moved

PROBE = Path(__file__).with_name("functions_probe.cu")
SHAPE = (2, 4, 11, 11)


@pytest.fixture(
    params=[
        pytest.param(
            "cpu",
            marks=[pytest.mark.emulated, pytest.mark.skipif(not emulator.AVAILABLE, reason=emulator.NEEDS)],
        ),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    real = compiler.sources
    with_probe = {**real("attention/pull_back.cuh"), str(PROBE): PROBE.read_text()}
    monkeypatch.setattr(compiler, "sources", lambda path: with_probe if path == str(PROBE) else real(path))
    return request.param


class Probe(compiler.Variant):
    name = PROBE.stem


def described(dtype=F32, **options):
    q, k, v = qkv(*SHAPE, 8, dtype=dtype).values()
    return select(*gather(q, k, v, options), attn_dispatch.get_config())[:2]


def probe(device, scores, gradients, **options):
    """Return score_mod's results, mask_mod's, and the gradients of the scores and the trained tensors."""
    call, on_cpu = described(**options)
    assert not functions.refusals(call, on_cpu)
    t = on_cpu._replace(**moved(on_cpu._asdict(), device))
    variant = Probe(str(PROBE), 128, 0, params.variant_defines(call, t) + functions.backward_defines(call, t))
    if device == "cpu":
        kernel = emulator.EmulatedKernel(variant, emulator.absent_gpu(80))
    else:
        gpu = attn_dispatch._contract.device.describe_device(t.q.device, None)
        (kernel,) = compiler.load("flash", gpu, [variant], attn_dispatch.get_config().cache_dir)
    trained = [getattr(on_cpu, name) for name in call.trained]
    results = [x.float().to(device, copy=True).contiguous() for x in (scores, gradients)]
    results += [results[0].bool(), results[0].new_zeros(sum(x.numel() for x in trained))]
    packed = abi.Params(
        params.input_packer(t)(t), params.pack_problem(params.problem_packer(call, t), call, Shapes.of(t))
    )
    kernel.launch(SHAPE[0] * SHAPE[1], packed + struct.pack("4Q", *(x.data_ptr() for x in results)))
    modified, d_scores, visible, flat = (x.cpu() for x in results)
    parts = flat.split([x.numel() for x in trained]) if trained else ()
    return (
        modified,
        visible,
        d_scores,
        {x: part.view(x.shape) for x, part in zip(trained, parts, strict=True)},
    )


def check(device, score_mod, mask_mod=None, *, scores=None, q_offset=0, real=F64, tolerance=1e-4, **options):
    scores = (
        (torch.randn(SHAPE) if scores is None else scores).to(real).expand(SHAPE).clone().requires_grad_()
    )
    gradients = torch.randn(SHAPE)
    modified, visible, d_scores, d_trained = probe(
        device,
        scores.detach(),
        gradients,
        score_mod=score_mod,
        mask_mod=mask_mod,
        q_offset=q_offset,
        **options,
    )
    positions = torch.as_tensor(q_offset).view(-1, 1, 1, 1) + torch.arange(SHAPE[2])[:, None]
    place = torch.tensor(True), 0, positions
    expected = on_each_score(score_mod, scores, *place).to(real)
    # A function may capture a view, such as table[-1], which it makes anew each time.
    tables = list({x._base if x._is_view() else x for x in d_trained})
    d_tables = torch.autograd.grad([*d_trained], tables, [*d_trained.values()]) if tables else ()
    grads = torch.autograd.grad(expected + scores * 0, [scores, *tables], gradients, materialize_grads=True)
    for found, wanted in zip([modified, d_scores, *d_tables], [expected, *grads], strict=True):
        assert_close(found.float(), wanted.float(), rtol=tolerance, atol=tolerance, equal_nan=True)
    if mask_mod:
        assert torch.equal(visible, on_each_score(lambda _, *x: mask_mod(*x), scores.detach(), *place))


@pytest.mark.parametrize("seed", range(1, 41))
def test_random_expressions(device, seed, request):
    if device == "cpu" and seed % 2 and not request.config.getoption("--emulate-all"):
        pytest.skip("needs --emulate-all")
    drawn = Drawn(seed)
    check(device, drawn.score_mod, drawn.mask_mod, q_offset=[0, -4, torch.tensor([3, -9])][seed % 3])


def by_head(*operations):
    """One kernel tries an operation in each head of each row."""

    def chosen(b, h, *values):
        result = operations[0](*values)
        for number, operation in enumerate(operations[1:], start=1):
            result = torch.where(b * SHAPE[1] + h == number, operation(*values), result)
        return result

    return chosen


FLOATS = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.1, 2.0, -2.5, 3e38, math.inf, -math.inf, math.nan])
INTS = torch.tensor([0, 1, -1, 2, -3, 7, 2**31 - 1, -(2**31), 2**40 + 3, 2**63 - 1, -(2**63) + 1])


def test_floats_at_their_edges(device):
    operations = [torch.minimum, torch.maximum, torch.clamp_min, torch.clamp_max, operator.pow]
    chosen = by_head(*operations, operator.truediv, operator.lt, operator.ne)
    check(device, lambda s, b, h, p, j: chosen(b, h, FLOATS[p], FLOATS[j]), real=F32)


def test_python_signs_and_quotients_near_whole_numbers(device):
    values = torch.tensor([1.0, -1.0, 0.1, -0.1, 6.0, -7.5, 0.3, 1e-9, -1e-9, 100.0, math.inf])
    chosen = by_head(operator.floordiv, operator.mod)
    check(device, lambda s, b, h, p, j: chosen(b, h, values[p].clamp(max=1e3), values[j]), real=F32)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_ints_have_64_bits_whatever_they_are_stored_in(device, dtype):
    values = INTS.to(dtype)
    chosen = by_head(
        *(operator.add, operator.sub, operator.mul, operator.xor, lambda x, y: abs(x) - -y),
        *(lambda x, y: x // (y | 1), lambda x, y: x % (y | 1), lambda x, y: x ** (y % 5)),
    )
    # The remainder keeps every bit's say, where a float would round.
    check(device, lambda s, b, h, p, j: chosen(b, h, values[p], values[j]) % 8191, tolerance=0)


def test_derivatives_at_ties(device):
    table = (torch.arange(11.0) % 3).requires_grad_()
    chosen = by_head(
        *(torch.minimum, torch.maximum, torch.clamp_min, torch.clamp_max),
        *(lambda x, y: abs(x - y), lambda x, y: x ** (2 * y)),
    )
    check(device, lambda s, b, h, p, j: chosen(b, h, s, table[j]), scores=table.detach()[:, None])


def test_detach_and_short_vectors(device):
    points = torch.randn(11, 3, requires_grad=True)

    def score_mod(s, b, h, p, j):
        d = points[p] - points[j]
        return (
            s * s.detach() - d.norm() + torch.dot(points[p], points[j].detach()) * d[h - 1] + d.abs().amax()
        )

    check(device, score_mod)


def test_differences_of_float64_elements(device):
    times = (1.7e9 + torch.arange(11, dtype=F64) / 3).requires_grad_()

    def score_mod(s, b, h, p, j):
        return (s + times[p] - times[j]) * (times[j] - (1.7e9 + 0.1)).abs().tanh()

    check(device, score_mod, lambda b, h, p, j: times[j] >= times[p] - 1.1)


def test_casts(device):
    dtypes = [F16, BF16, torch.int8, torch.uint8, torch.int16, torch.int32, torch.bool]
    chosen = by_head(*(lambda x, y, to=to: (x if to.is_floating_point else y).to(to) for to in dtypes))
    check(
        device, lambda s, b, h, p, j: chosen(b, h, s.mul(0) + j / 7, (p - j) * 9001), real=F32, tolerance=1e-6
    )


def test_every_dtype_of_captured_tensor_with_any_strides(device):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.float8_e4m3fn, F16, BF16, F32, F64]
    tables = [(torch.rand(12, 30) * 3).to(dtype)[1:, ::2].T for dtype in dtypes]
    tables[-1] = tables[-1][:1].expand(15, 11)
    check(device, lambda s, b, h, p, j: sum(table[p, j] for table in tables))


def test_bad_indices_stay_inside(device):
    table = torch.randn(3, 5, requires_grad=True)
    check(device, lambda s, b, h, p, j: s * table[INTS[p], j + 0] + table[p - j, INTS[j].int()])


@pytest.mark.parametrize("q_offset", [2**29, -(2**40), torch.tensor([2**50, -(2**33)])], ids=str)
def test_far_positions(device, q_offset):
    check(
        device,
        lambda s, b, h, p, j: (p * 7 - j) % 101,
        lambda b, h, p, j: (p + p + p + p) // 3 % 2 > 0,
        q_offset=q_offset,
    )


def test_half_precision_approximates_only_what_makes_no_jump(device):
    def score_mod(score, b, h, p, j):
        smooth = 3 * (score / 3).tanh() + score.sigmoid() * (-score.abs()).exp() + (j + 1.5).log() / (h + 1)
        return smooth + (p * 3 / (j + 1)).long()

    check(device, score_mod, dtype=BF16, tolerance=2**-9)
    code = dict(functions.forward_defines(*described(BF16, score_mod=score_mod)))["SCORE_MOD"]
    assert re.findall(r"Exact::\w+", code) == ["Exact::div"]


def test_ranges_hold_every_result():
    rng = random.Random(0)
    on_ints = [
        op for op, row in OPERATIONS.items() if row.least != "float" and not row.result and op != "where"
    ]
    for op in on_ints * 100:
        given = {
            name: Range(*sorted(rng.randint(-9, 9) for _ in range(2)))
            for name in "pj"[: OPERATIONS[op].arity]
        }
        nodes = [Node("argument", "int", value=name) for name in given]
        bounds = ranges([*nodes, Node(op, "int", tuple(range(len(given))))], given, ())[-1]
        values = torch.tensor([*itertools.product(*(range(low, high + 1) for low, high in given.values()))])
        values = values[values[:, -1] != 0] if op in ("floor_divide", "remainder") else values
        results = getattr(torch, op)(*values.T).tolist()
        assert all(bounds.low <= x <= bounds.high for x in results), (op, given)


def test_usual_masks_need_no_64_bit_arithmetic():
    document = torch.zeros(11, dtype=torch.int32)

    def mask_mod(b, h, p, j):
        return (document[p] == document[j]) & ((p // 64 - j // 64).abs() <= 6) & (p - j < 4096)

    assert "64" not in re.sub(
        r"= 64;|v\d+", "", dict(functions.forward_defines(*described(mask_mod=mask_mod)))["MASK_MOD"]
    )


def chain(score, b, h, p, j):
    for _ in range(200):
        score = score.tanh()
    return score


WIDE = torch.zeros([1] * 17)
LONG = torch.zeros(1).expand(2**31)
ODD = torch.zeros(11, dtype=torch.float8_e5m2)


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (chain, "up to 200 values"),
        (lambda s, b, h, p, j: WIDE[(j,) * 17], "up to 16 axes"),
        (lambda s, b, h, p, j: LONG[j], "32 bits"),
        (lambda s, b, h, p, j: ODD[j], "float8_e5m2"),
    ],
)
def test_limits(score_mod, reason):
    (refusal,) = functions.refusals(*described(score_mod=score_mod))
    assert reason in refusal
