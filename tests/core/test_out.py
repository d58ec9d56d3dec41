import pytest
import torch

from attn_dispatch import InputError, attention, explain


@pytest.fixture
def x():
    return torch.randn(5, 1, 2, 16, 32)


@pytest.mark.parametrize(
    ("out", "complaint"),
    [
        (torch.empty(1, 2, 16, 31), "the output's shape"),
        (torch.empty(1, 2, 16, 32).half(), "the output's dtype"),
        (torch.empty(1, 2, 16, 32, device="meta"), "q's device"),
        (torch.empty(1, 1, 16, 32).expand(1, 2, 16, 32), "an expanded tensor"),
        (torch.empty(1, 2, 16, 32, requires_grad=True), "requires a gradient"),
        ([], "a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("function", [attention, explain])
def test_a_wrong_tensor(x, function, out, complaint):
    with pytest.raises(InputError, match=f"^out: .*{complaint}"):
        function(*x[:3], out=out)


def test_gradients_are_refused_only_where_they_are_needed(x):
    q = x[0].clone().requires_grad_()
    with torch.no_grad():
        assert torch.equal(attention(q, *x[1:3], out=x[3]), attention(*x[:3]))
    with pytest.raises(InputError, match="needs gradients"):
        attention(q, *x[1:3], out=x[3])


def test_an_overlap_is_found_on_a_known_route_and_nothing_is_written(x):
    bias = x[4, ..., :16]
    attention(*x[:3], bias=bias, out=x[3])
    before = x.clone()
    for name, start in (("q", 0), ("k", 1.5), ("v", 2.5), ("bias", 3.5)):
        out = x[3].as_strided(x[3].shape, x[3].stride(), int(start * x[3].numel()))
        with pytest.raises(InputError, match=f"overlaps {name}"):
            attention(*x[:3], bias=bias, out=out)
    assert torch.equal(x, before)


def test_an_inference_tensor(x):
    with torch.inference_mode():
        out = attention(*x[:3], out=torch.empty_like(x[0]))
    with pytest.raises(InputError, match="inference_mode"):
        attention(*x[:3], out=out)


def test_compiled(x):
    out = torch.zeros(1, 16, 2, 32).transpose(1, 2)
    compiled = torch.compile(
        lambda q, k, v, out: attention(q, k, v, out=out), backend="aot_eager", fullgraph=True
    )
    assert compiled(*x[:3], out).is_set_to(out)
    assert torch.equal(out, attention(*x[:3]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_that_overlaps_itself(x, compiled):
    out = torch.zeros(1, 2, 16 * 8 + 24).unfold(2, 32, 8)
    function = (
        torch.compile(lambda *x, out: attention(*x, out=out), backend="eager") if compiled else attention
    )
    with pytest.raises(InputError, match=r"^out: .*overlaps itself"):
        function(*x[:3], out=out)


def test_axes_may_interleave_if_each_element_has_its_place(x):
    out = torch.zeros(2000).as_strided((1, 2, 16, 32), (0, 96, 64, 1))
    assert torch.equal(attention(*x[:3], out=out), attention(*x[:3]))
