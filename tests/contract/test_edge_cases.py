"""Inputs that have broken other attention libraries. A forced backend matches or declines."""

import itertools

import pytest
import torch

import attn_dispatch

from ..support.cases import BF16, F16, F32, F64, boundaries, packed, paged, qkv, randn
from ..support.targets import moved, takes_gigabytes
from ..support.unchecked import unchecked_indices

GRADIENTS = ("d_q", "d_k", "d_v", "d_bias")


def test_row_hidden_by_the_mask_gives_zeros(target):
    mask = torch.rand(2, 1, 128, 128) < 0.5
    mask[:, :, 5] = False
    results = target.check(qkv() | {"mask": mask})
    assert not results["out"][:, :, 5].any()
    assert "d_q" not in results or not results["d_q"][:, :, 5].any()


@pytest.mark.parametrize("sinks", [False, True])
def test_queries_before_the_first_key(target, sinks):
    extra = {"sinks": randn(4, dtype=F32)} if sinks else {}
    results = target.check(qkv(q_len=9, kv_len=3) | {"causal": True, "return_lse": True} | extra)
    assert not results["out"][:, :, :6].any()
    expected = extra["sinks"].detach()[None, :, None] if sinks else torch.tensor(-torch.inf)
    torch.testing.assert_close(results["lse"][:, :, :6], expected.expand(2, 4, 6))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_bias_of_finfo_min(target, dtype):
    bias = torch.zeros(1, 1, 441, 441, dtype=dtype)
    bias[..., :128] = bias[:, :, 300] = torch.finfo(F32).min
    arguments = qkv(1, 2, 441) | {"bias": bias}
    results = target.check(arguments, finite_only=() if target.exact_statistics else GRADIENTS)
    torch.testing.assert_close(
        results["out"][:, :, 300].float(), arguments["v"].float().mean(2), atol=2e-3, rtol=0
    )


def test_bias_of_minus_infinity_hides_keys(target):
    bias = torch.randn(2, 1, 128, 128).masked_fill(torch.rand(2, 1, 128, 128) < 0.5, -torch.inf)
    bias[:, :, 7] = bias[..., :64] = -torch.inf
    results = target.check(qkv() | {"bias": bias.bfloat16()})
    assert not results["out"][:, :, 7].any()


def test_only_the_bias_requires_a_gradient(target):
    target.check(qkv(grad=False) | {"bias": randn(1, 4, 128, 128)})


@pytest.mark.parametrize("shape", [(2, 1, 1, 43), (1, 4, 43, 1), (1, 1, 1, 1), (2, 4, 43, 43)], ids=str)
def test_broadcast_bias(target, shape):
    target.check(qkv(q_len=43) | {"bias": randn(*shape)})


@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
def test_empty_axis(target, empty):
    results = target.check(qkv(**{"kv_len": 128, empty: 0}))
    assert not any(tensor.any() for tensor in results.values())


def test_no_keys_but_sinks(target):
    target.check(qkv(kv_len=0) | {"sinks": randn(4, dtype=F32), "return_lse": True})


@pytest.mark.parametrize("causal", [False, True])
def test_empty_sequences_and_tokens_past_the_last_boundary(target, causal):
    results = target.check(packed([5, 0, 70, 9], [8, 4, 70, 0], tail=11) | {"causal": causal})
    assert not results["out"][75:].any()


@pytest.mark.parametrize("starts", [None, [3, 70]])
@pytest.mark.parametrize("q_len", [128, 1])
def test_nan_outside_the_valid_keys(target, starts, q_len):
    arguments = qkv(q_len=q_len, kv_len=128) | {"kv_lens": torch.tensor([13, 77])}
    if starts:
        arguments["kv_starts"] = torch.tensor(starts)
    for name, (row, end) in itertools.product("kv", enumerate([13, 77])):
        arguments[name].detach()[row, :, end:] = torch.nan
        arguments[name].detach()[row, :, : starts[row] if starts else 0] = torch.nan
    target.check(arguments)


def test_nan_in_another_packed_sequence(target):
    arguments = target.require(packed([40, 50], [40, 50], grad=False))
    clean = target.attention(**arguments)
    arguments["k"][40:] = arguments["v"][40:] = arguments["q"][40:] = torch.nan
    assert torch.equal(target.attention(**arguments)[:40], clean[:40])


@pytest.mark.parametrize("scale", [-0.125, 0.0, 1e-46, 1e-39])
def test_scale_of_zero_or_less(target, scale):
    target.check(qkv(q_len=77) | {"causal": True, "scale": scale})


@pytest.mark.parametrize("softcap", [1e-46, 1e-39, 3e38])
def test_softcap_at_the_ends_of_float32(target, softcap):
    target.check(qkv(q_len=77) | {"causal": True, "softcap": softcap})


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "d_out"])
@pytest.mark.parametrize("lazy", ["negated", "zero"])
def test_values_that_are_not_in_memory(target, name, lazy):
    """torch keeps a sign, or that all is zero, beside the data. A plain call of the same form comes first."""
    given = target.require(
        qkv(q_len=16, grad=False) | ({"bias": randn(1, 4, 16, 16)} if name == "bias" else {})
    )
    given["d_out"] = torch.randn_like(given["q"])

    def results(x):
        arguments = given | {name: x}
        d_out = arguments.pop("d_out")
        with torch.no_grad():
            out = target.attention(**arguments)
        v = arguments["v"].detach().requires_grad_()
        if target.refusal(arguments | {"v": v}):
            return out
        return out, torch.autograd.grad(target.attention(**arguments | {"v": v}), v, d_out)[0]

    x = given[name].detach()
    if lazy == "negated":
        expected, lazy = results(-x), torch._neg_view(x)
    else:
        expected, lazy = results(x * 0), torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)
    torch.testing.assert_close(results(lazy), expected, rtol=0, atol=0)


def test_keys_and_values_with_a_batch_of_one(target):
    arguments = target.require(qkv(q_len=16))
    k, v = (arguments[name][:1].detach().requires_grad_() for name in "kv")
    outs = [
        target.attention(arguments["q"], *(x.expand(rows, -1, -1, -1) for x in (k, v))) for rows in (1, 1, 2)
    ]
    for out in outs[:2]:
        torch.testing.assert_close(out, outs[2])
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (k, v)) for out in outs[1:]))


@pytest.mark.parametrize("name", "qkv")
def test_tensor_that_starts_one_element_into_its_buffer(target, name):
    shifted = torch.randn(2 * 4 * 128 * 64 + 1).bfloat16()[1:].view(2, 4, 128, 64)
    target.check(qkv())
    target.check(qkv() | {name: shifted.requires_grad_()})


@pytest.mark.parametrize("lengths", [(1, 9), (3, 9), (1, 1), (128, 1)], ids=str)
@pytest.mark.parametrize("options", [{"causal": True}, {"causal": "top_left"}, {"window": (3, 0)}], ids=str)
def test_alignment_of_positions(target, lengths, options):
    target.check(qkv(2, 4, *lengths) | options)


def test_positions_far_outside_the_keys(target):
    far = 2**40
    target.check(qkv() | {"q_offset": torch.tensor([far, -far]), "window": (far + 20, far - 20)})


RESTRIDED = {
    "bshd in memory": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "dim outermost": lambda x: x.mT.contiguous().mT,
    "every other element": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "odd row pitch": lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3],
    "slice of a fused projection": lambda x: torch.cat([x, x, x], -1)[..., 64:128],
    "one batch row expanded": lambda x: x[:1].expand_as(x),
    "one token expanded": lambda x: x[:, :, :1].expand_as(x),
}


@pytest.mark.parametrize("restride", RESTRIDED.values(), ids=RESTRIDED)
def test_same_shapes_with_other_strides(target, restride):
    target.check(qkv())
    arguments = {name: restride(x).requires_grad_() for name, x in qkv(grad=False).items()}
    target.check(arguments, d_out=restride(randn(2, 4, 128, 64, grad=False)))


def test_same_shapes_with_another_dtype(target):
    target.check(qkv(dtype=BF16) | {"causal": True})
    target.check(qkv(dtype=F16) | {"causal": True})


def test_strided_masks_and_index_tensors(target):
    target.check(
        qkv()
        | {
            "mask": (torch.rand(1, 1, 128, 128) < 0.8).mT.expand(2, 4, -1, -1),
            "bias": randn(2, 1, 256, 128, grad=False)[:, :, ::2].mT.requires_grad_(),
            "kv_lens": torch.tensor([[100, 0], [60, 0]])[:, 0],
            "alibi_slopes": (torch.rand(4, 2) / 8).T,
            "sinks": randn(8, grad=False)[::2].requires_grad_(),
        }
    )


def test_gradient_of_a_sum(target):
    target.check(qkv(), d_out=torch.ones((), dtype=BF16).expand(2, 4, 128, 64))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 1, 0, 2)], ids=str)
def test_output_is_dense_in_the_memory_order_of_q(target, order):
    inverse = [order.index(axis) for axis in range(4)]
    arguments = qkv(q_len=24, grad=False)
    arguments["q"] = arguments["q"].permute(order).contiguous().permute(inverse)
    out = target.attention(**target.require(arguments))
    assert out.permute(*[axis for axis in order if axis != 3], 3).is_contiguous()


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_scores(target, sign):
    arguments = qkv(dtype=F16)
    arguments["q"].detach().fill_(200)
    arguments["k"].detach().fill_(200 * sign)
    target.check(arguments, finite_only=() if target.exact_statistics else GRADIENTS)


@pytest.mark.parametrize(("dtype", "size"), [(F16, 2.0**13), (BF16, 2.0**40)], ids=str)
def test_scores_too_large_for_a_fused_multiply_add(target, dtype, size):
    """Small integers times a power of two keep every product exact, so the same keys always win."""
    if not target.exact_statistics:
        pytest.skip("only our own kernels promise this")
    arguments = qkv(dtype=dtype, grad=False)
    for name in "qk":
        arguments[name] = (torch.randint(-3, 4, (2, 4, 128, 64)) * size).to(dtype)
    scores = arguments["q"].double() @ arguments["k"].double().mT
    expected = (scores * 0.125).softmax(-1) @ arguments["v"].double()
    out = target.attention(**target.require(arguments)).cpu()
    torch.testing.assert_close(
        out.double(), expected, rtol=torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("climb", [6.0, 40.0, 400.0])
def test_scores_that_climb_from_tile_to_tile(target, dtype, climb):
    """A running softmax must move its reference, also when a weight against the old one overflows."""
    arguments = qkv(1, 2, 70, 520, dtype=dtype, grad=False)
    arguments["q"][..., 0] = 8
    arguments["k"][..., 0] = torch.arange(520) // 130 * climb
    target.check(arguments)


@takes_gigabytes
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_for_each_block(target, dim, causal):
    """Persistent kernels take one item after another, and long calls get tile shapes of their own."""
    heads = 40 if target.device == "cuda" else 1
    target.check(
        moved(qkv(1, heads, 2100, 450, dim, kv_heads=1), target.device) | {"causal": causal and "top_left"}
    )


def test_short_chunk_of_a_long_sequence(target):
    target.check(qkv(1, 2, 37, 2500, kv_heads=1) | {"causal": True})


def test_ragged_decoding_over_many_rows(target):
    """One long row among more short ones than a warp has lanes."""
    lengths = torch.cat([torch.arange(40), torch.tensor([2500])])
    target.check(qkv(41, 2, 1, 2500, kv_heads=1, grad=False) | {"kv_lens": lengths, "return_lse": True})


def test_autocast(target):
    arguments = qkv(dtype=F32) | {"v": randn(2, 4, 128, 64, dtype=F16)}
    with torch.autocast(target.device, dtype=BF16):
        arguments = target.require(arguments)
        out = target.attention(**arguments)
    cast = {name: x.to(BF16) for name, x in arguments.items()}
    assert torch.equal(out, target.attention(**cast))
    out.sum().backward()
    assert [x.grad.dtype for x in arguments.values()] == [F32, F32, F16]


def out_of_range_indices():
    wild = torch.tensor([2**31 - 1, -(2**31)], dtype=torch.int32)
    dense = qkv(q_len=40)
    cache = {"q": dense["q"].detach()} | paged(dense["k"], dense["v"], torch.tensor([32, 40]), 8)
    wild_table = cache | {"block_table": wild.repeat(5).view(2, 5)}
    step = cache | {"q": cache["q"][:, :, :1]}
    sequences = packed([20, 20], [20, 20])
    chunk = packed([100], [2000], kv_heads=1)
    return {
        "kv_lens": dense | {"kv_lens": wild},
        "kv_starts": dense | {"kv_starts": wild},
        "block_table": wild_table,
        "block_table in decoding": wild_table | {"q": cache["q"][:, :, :1]},
        "kv_lens of pages": cache | {"kv_lens": wild},
        "kv_indices": dense | {"kv_indices": wild.repeat(2, 1, 40, 1)},
        "kv_indices of pages": step | {"kv_indices": wild.repeat(2, 1, 1, 1)},
        "block_table with lists": wild_table
        | {"q": step["q"], "kv_indices": torch.arange(8).repeat(2, 1, 1, 1)},
        "shared_prefix": step | {"shared_prefix": 32},
        "shared_prefix past the table": step | {"shared_prefix": 2**40},
        "cu_seqlens_q": sequences | {"cu_seqlens_q": boundaries([10**9, -(10**9) - 7])},
        "cu_seqlens_k": sequences | {"cu_seqlens_k": boundaries([30, 10**9])},
        "max_seqlen_q": sequences | {"max_seqlen_q": 3, "max_seqlen_k": 3},
        "max_seqlen_q with split keys": chunk | {"max_seqlen_q": 20},
        "cu_seqlens_q with split keys": chunk | {"cu_seqlens_q": torch.tensor([70, 99]), "max_seqlen_q": 30},
    }


@pytest.mark.parametrize("case", out_of_range_indices())
def test_indices_out_of_range(target, case):
    """The values are unspecified. An access out of bounds would fault, or show under compute-sanitizer."""
    arguments = target.require(out_of_range_indices()[case])
    with unchecked_indices():
        out = target.attention(**arguments)
        if out.requires_grad:
            out.sum().backward()
    assert out.cpu().shape == arguments["q"].shape
    with (
        attn_dispatch.configure(check_inputs=True),
        pytest.raises(attn_dispatch.InputError, match=case.split()[0]),
    ):
        target.attention(**arguments)


def test_gradient_through_a_paged_call_is_an_error(target):
    dense = qkv(q_len=16)
    out = target.attention(**target.require(dense | paged(dense["k"], dense["v"], torch.tensor([16, 9]), 8)))
    with pytest.raises(attn_dispatch.UnsupportedError, match="inference only"):
        out.sum().backward()
