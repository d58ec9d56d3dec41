"""scaled_dot_product_attention and patch_sdpa, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import attn_dispatch
from attn_dispatch import InputError, patch_model, patch_sdpa, scaled_dot_product_attention

from .checks import relative_error, served

TORCHS = F.scaled_dot_product_attention


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def compare(tensors, *arguments, function=scaled_dot_product_attention, **options):
    with served():
        actual = function(*tensors, *arguments, **options)
    with sdpa_kernel(SDPBackend.MATH):
        expected = TORCHS(*tensors, *arguments, **options)
    assert_close(actual, expected)
    inputs, seed = [t for t in tensors if t.requires_grad], torch.randn_like(expected)
    assert_close(
        *(torch.autograd.grad(out, inputs, seed, materialize_grads=True) for out in (actual, expected))
    )


# The sizes before (length, dim) of q, k and v, and enable_gqa.
LEADING = [
    ((), (), (), False),
    ((3,), (3,), (3,), False),
    ((2, 3), (2, 3), (2, 3), False),
    ((2, 2, 3), (2, 2, 3), (2, 2, 3), False),
    ((2, 3), (1, 1), (1, 1), False),
    ((1, 1), (2, 3), (2, 3), False),
    ((2, 3), (3,), (), False),
    ((2, 1, 3), (1, 4, 3), (2, 4, 1), False),
    ((0, 3), (0, 3), (0, 3), False),
    ((2, 6), (2, 2), (2, 2), True),
    ((2, 6), (1, 2), (2, 3), True),
    ((6,), (2,), (2,), True),
    ((2, 2, 4), (2, 2, 2), (2, 2, 2), True),
]


@pytest.mark.parametrize(("q", "k", "v", "gqa"), LEADING)
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "float", "float by row"])
def test_ranks_and_broadcasting(q, k, v, gqa, kind):
    tensors = leaves((*q, 5, 8), (*k, 7, 8), (*v, 7, 4))
    if kind == "bool":
        tensors.append((torch.rand(5, 7) < 0.6).index_fill(0, torch.tensor([1]), False))
    elif kind != "plain" and kind != "causal":
        tensors += leaves((*q, 5, 7) if kind == "float" else (*q[:1], *[1] * len(q[1:]), 1, 7))
    compare(tensors, is_causal=kind == "causal", scale=0.3, enable_gqa=gqa)


def test_a_mask_and_is_causal_intersect():
    q, k, v = leaves(*[(2, 3, 6, 8)] * 3)
    mask = torch.rand(6, 6) < 0.7
    assert_close(scaled_dot_product_attention(q, k, v, mask, is_causal=True), TORCHS(q, k, v, mask.tril()))


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("q_len", [3, 7])
def test_causal_bias_under_the_patch(make, q_len):
    q, k, v = leaves((2, 3, q_len, 8), (2, 3, 7, 8), (2, 3, 7, 8))
    bias = make(q_len, 7)
    expected = TORCHS(q, k, v, bias._materialize())
    with patch_sdpa(), served(at_least=2):
        assert_close(F.scaled_dot_product_attention(q, k, v, bias), expected)
        assert_close(TORCHS(q, k, v, attn_mask=bias), expected)  # Imported before the patch.
        assert_close(F.scaled_dot_product_attention(q.as_subclass(Tagged), k, v, bias), expected)
        with pytest.raises(InputError, match="is_causal"):
            F.scaled_dot_product_attention(q, k, v, bias, is_causal=True)
    assert_close(TORCHS(q, k, v, bias), expected)


class Tagged(torch.Tensor):
    pass


def test_what_we_do_not_handle_goes_to_torch():
    x = torch.randn(2, 3, 5, 8)
    nested = torch.nested.nested_tensor([torch.randn(3, n, 8) for n in (2, 4)])
    before = attn_dispatch.stats()
    with patch_sdpa():
        assert type(F.scaled_dot_product_attention(x.as_subclass(Tagged), x, x)) is Tagged
        assert F.scaled_dot_product_attention(*[nested] * 3).is_nested
        with sdpa_kernel(SDPBackend.MATH):
            assert_close(F.scaled_dot_product_attention(x, x, x), TORCHS(x, x, x))
        functionalized = torch.func.functionalize(F.scaled_dot_product_attention)(x, x, x)
    assert_close(functionalized, TORCHS(x, x, x))
    assert attn_dispatch.stats() == before


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.zeros(2, 2, 5, 8), "value": torch.zeros(2, 2, 5, 8)},
        {"key": torch.zeros(2, 4, 5, 8, dtype=torch.float16)},
        {"attn_mask": torch.zeros(5, 4)},
        {"attn_mask": torch.zeros(5, 5, dtype=torch.long)},
        {"query": torch.zeros(8)},
    ],
)
def test_malformed_calls_raise_torchs_errors(change):
    with pytest.raises(RuntimeError):
        scaled_dot_product_attention(
            **dict.fromkeys(["query", "key", "value"], torch.zeros(2, 4, 5, 8)) | change
        )


def test_autocast_and_dropout():
    q, k, v = torch.randn(3, 2, 3, 64, 8)
    with torch.autocast("cpu"), served():
        assert scaled_dot_product_attention(q, k, v.half()).dtype == torch.bfloat16
    kept = scaled_dot_product_attention(0 * q, k, torch.eye(64), None, 0.25) != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)


def test_the_patch_nests_and_is_undone_after_an_error():
    with patch_sdpa():
        with patch_sdpa():
            pass
        assert F.scaled_dot_product_attention is scaled_dot_product_attention
    with pytest.raises(ZeroDivisionError), patch_sdpa():
        _ = 1 / 0
    assert F.scaled_dot_product_attention is TORCHS


@pytest.mark.parametrize("leading", [(2, 3), (2, 2, 3)])
def test_compiled_under_the_patch(leading):
    torch.compiler.reset()
    function = torch.compile(
        lambda *tensors: F.scaled_dot_product_attention(*tensors),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    with patch_sdpa(), torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 9):
            compare(leaves(*[(*leading, length, 8)] * 3, (length, length)), function=function)


def unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=4,
    )
    text = {
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "encoder_attention_mask": torch.ones(2, 7).tril(4),
    }
    return model, {"sample": torch.randn(2, 4, 8, 8), "timestep": 10, **text}


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([0.5, 0.1]),
        "img_ids": torch.randn(16, 3),
        "txt_ids": torch.zeros(7, 3),
    }


@pytest.mark.parametrize("build", [unet, flux])
@pytest.mark.parametrize("whole_process", [True, False])
def test_diffusers(build, whole_process):
    model, inputs = build(pytest.importorskip("diffusers"))

    def run():
        out = model(**inputs).sample
        grads = torch.autograd.grad(out.square().sum(), list(model.parameters()))
        return out.detach(), torch.cat([grad.flatten() for grad in grads])

    expected = run()
    with patch_sdpa() if whole_process else patch_model(model), served(at_least=2):
        actual = run()
    assert max(map(relative_error, actual, expected)) < 1e-5
