import pytest
import torch
from torch.testing import assert_close

from attn_dispatch import InputError, attention, merge_attention


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same(actual, expected, inputs):
    assert_close(actual, expected)
    seeds = [torch.randn_like(result) for result in expected]
    assert_close(torch.autograd.grad(actual, inputs, seeds), torch.autograd.grad(expected, inputs, seeds))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_parts_join_to_the_whole(layout, with_sinks):
    """With an offset of -2, two queries see no key at all, and more see none in the later parts."""
    q, k, v, sinks = leaves((2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 6), (4,))
    sinks = sinks if with_sinks else None

    def part(start, stop, sinks):
        tensors = q, k[:, :, start:stop], v[:, :, start:stop]
        tensors = [t.transpose(1, 2) if layout == "bshd" else t for t in tensors]
        return attention(
            *tensors, causal=True, q_offset=-2 - start, sinks=sinks, layout=layout, return_lse=True
        )

    outs, lses = zip(part(0, 3, None), part(3, 4, sinks), part(4, 9, None), strict=True)
    inputs = [q, k, v, sinks] if with_sinks else [q, k, v]
    assert_same(merge_attention(outs, lses, layout=layout), part(0, 9, sinks), inputs)


def test_packed_parts():
    q, k, v = leaves((5, 2, 8), (7, 2, 8), (7, 2, 8))

    def part(rows, boundaries):
        bounds = {"cu_seqlens_q": torch.tensor([0, 2, 5]), "cu_seqlens_k": torch.tensor(boundaries)}
        return attention(q, k[rows], v[rows], return_lse=True, **bounds)

    outs, lses = zip(part([0, 1, 2, 3], [0, 3, 4]), part([4, 5, 6], [0, 0, 3]), strict=True)
    assert_same(merge_attention(outs, lses), part(slice(None), [0, 3, 7]), [q, k, v])


def test_an_empty_part_is_not_read_and_large_lses_do_not_overflow():
    out = torch.randn(1, 2, 3, 4, dtype=torch.bfloat16, requires_grad=True)
    lse = torch.full((1, 2, 3), 1e30, requires_grad=True)
    outs = torch.stack([out, torch.full_like(out, torch.nan)])
    lses = torch.stack([lse, torch.full_like(lse, -torch.inf)])
    merged = merge_attention(outs, lses)
    assert_close(merged, (out, lse), rtol=0, atol=0)
    grads = torch.autograd.grad(merged[0].sum() + merged[1].sum(), [out, lse])
    assert_close(grads, (torch.ones_like(out), torch.ones_like(lse)))


OUT, LSE = torch.zeros(1, 2, 3, 4), torch.zeros(1, 2, 3)


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "message"),
    [
        ([], [], "bhsd", "at least one part"),
        ([OUT, OUT], [LSE], "bhsd", "one for each of the 2"),
        ([OUT, OUT[..., :1]], [LSE, LSE], "bhsd", r"outs\[1\]: expected outs\[0\]'s shape"),
        ([OUT, OUT.half()], [LSE, LSE], "bhsd", "dtype"),
        ([OUT], [LSE], "bshd", r"shape \(1, 3, 2\) \(layout is 'bshd'\)"),
        ([OUT], [None], "bhsd", "a tensor, got NoneType"),
        ([OUT], [LSE], "sbhd", "layout"),
    ],
)
def test_bad_input(outs, lses, layout, message):
    with pytest.raises(InputError, match=message):
        merge_attention(outs, lses, layout=layout)
