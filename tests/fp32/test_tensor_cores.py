"""float32 as three TF32 products: what a split could lose, and which calls get it."""

import pytest
import torch

import attn_dispatch
from attn_dispatch._contract.device import ARCHITECTURES, absent_gpu

from ..support.cases import BF16, F32, packed, qkv, randn
from ..support.targets import Target, emulated, moved, on_targets
from .compiling import meta_call, variants_for

TARGETS = [
    emulated("fp32", 90),
    Target("fp32-cuda", "fp32", "cuda"),
    Target("fp32-sm80-cuda", "fp32", "cuda", {"arch": "sm_80"}),
]
each_target = on_targets(TARGETS)
DIM = 24  # The tests share it, and so their kernels.


def plain(q_len=70, kv_len=100, batch=1, heads=2, **sizes):
    return qkv(batch, heads, q_len, kv_len, DIM, dtype=F32, **sizes)


@each_target
class TestResults:
    def test_many_tiles_of_grouped_heads(self, target):
        target.check(plain(150, 210, batch=2, heads=4, kv_heads=2) | {"causal": True, "window": (90, None)})

    def test_packed_sequences(self, target):
        target.check(packed([5, 0, 70, 9], [8, 4, 70, 0], 2, DIM, dtype=F32, tail=11) | {"causal": True})

    def test_few_queries_share_out_their_keys(self, target):
        arguments = plain(9, 1500, batch=2, heads=2, kv_heads=1, grad=False)
        target.check(arguments | {"kv_lens": torch.tensor([1500, 3]), "return_lse": True})

    def test_every_option(self, target):
        options = {
            "mask": torch.rand(2, 1, 40, 300) < 0.7,
            "bias": randn(1, 2, 40, 300, dtype=F32),
            "alibi_slopes": torch.rand(2) / 64,
            "sinks": randn(2, dtype=F32),
            "kv_starts": torch.tensor([0, 50]),
            "softcap": 5.0,
            "dropout_p": 0.25,
            "return_lse": True,
        }
        target.check(qkv(2, 2, 40, 300, 16, kv_heads=1, value_dim=104, dtype=F32) | options)

    def test_a_bias_shared_by_more_rows_than_one_sum_takes(self, target):
        arguments = qkv(70, 16, 3, 5, 16, kv_heads=1, value_dim=104, dtype=F32)
        target.check(arguments | {"bias": randn(1, 1, 3, 5, dtype=F32)})

    def test_columns_all_over_the_range_of_float32(self, target):
        arguments, sizes = plain(grad=False), 2.0 ** torch.linspace(-50, 50, DIM).round()
        arguments["q"] *= sizes
        arguments["k"] /= sizes
        arguments["v"] *= sizes.flip(0)
        out = target.check(arguments)["out"] / sizes.flip(0)
        arguments["v"] /= sizes.flip(0)
        torch.testing.assert_close(out, target.check(arguments)["out"], rtol=0, atol=0)

    def test_long_sums_of_one_sign_do_not_drift(self, target):
        """Summed in the tensor cores, which truncate, they would fall short."""
        arguments = plain(16, 3000, batch=8, heads=1, grad=False)
        arguments["v"] = arguments["v"].abs() + 1
        target.check(arguments)

    def test_backward_finds_the_scores_that_forward_found(self, target):
        """The last bit of these scores is a large factor in a weight, and dV sums the weights."""
        arguments = target.require(plain() | {"scale": 1e5})
        out = target.attention(**arguments)
        (d_v,) = torch.autograd.grad(out.sum(), arguments["v"])
        torch.testing.assert_close(d_v.sum(2), torch.full_like(d_v[:, :, 0], 70))

    def test_infinities_and_nan_go_where_plain_arithmetic_takes_them(self, target):
        arguments = plain(heads=4, grad=False)
        q, k, v = (x[0] for x in arguments.values())
        q[0, :, 3], k[0, 7, 3] = 1, -torch.inf  # That hides the key.
        v[1, 5, 2], v[1, 90, 4], v[1, 6, 9] = torch.inf, -torch.inf, torch.finfo(F32).max / 1000
        q[2, 11, 0], v[2, 1, 1] = torch.nan, torch.nan
        q[3, :, 3], k[3, 7, 3] = 1, torch.inf
        expected = (q.double() @ k.double().mT / DIM**0.5).softmax(-1) @ v.double()
        out = target.attention(**target.require(arguments)).cpu()
        torch.testing.assert_close(out[0], expected.float(), equal_nan=True, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize(
    ("batch", "q_len", "kv_len"),
    [(1, 40, 600), (128, 13, 70), (64, 77, 77), (8, 100, 130), (48, 180, 190), (64, 250, 120)],
)
def test_each_tile_that_the_sizes_choose(dim, batch, q_len, kv_len):
    arguments = qkv(batch, 4, q_len, kv_len, dim, dtype=F32)
    mask = torch.rand(batch, 1, q_len, kv_len) < 0.8
    TARGETS[1].check(moved(arguments | {"mask": mask}, "cuda"))


def kernels(arch, arguments, **settings):
    with attn_dispatch.configure(arch=f"sm_{arch}", **settings):
        verdicts = attn_dispatch.explain(**arguments, backend="fp32").kernels
    return [name for name, objection in verdicts.items() if not objection]


def test_both_passes_go_to_one_kind_of_kernel():
    training = meta_call(500, 64, dtype=F32, grad=True)
    by_key = torch.empty(1, 1, 1, 4096, device="meta", requires_grad=True)
    assert kernels(80, training) == kernels(90, training) == ["tf32/forward", "tf32/backward"]
    for others in (
        kernels(86, training),
        kernels(90, training, deterministic=True),
        kernels(90, training | {"bias": by_key}),
        kernels(90, meta_call(500, 512, dtype=F32, grad=True)),
        kernels(90, meta_call(500, 64, dtype=BF16, grad=True)),
    ):
        assert others == ["fp32/forward", "fp32/backward"]


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if int(arch[3:]) >= 80])
@pytest.mark.parametrize("q_len", [1, 4, 16])
def test_grouped_decoding_reads_keys_and_values_in_place(arch, q_len):
    with attn_dispatch.configure(arch=arch):
        assert attn_dispatch.explain(**meta_call(q_len, 128, dtype=F32), causal=True).backend == "fp32"


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(("batch", "q_len"), [(1, 9), (1, 40), (64, 25), (64, 4096)])
def test_every_head_dim_fits_in_shared_memory(arch, batch, q_len):
    for dim in range(8, 257, 8):
        variants = variants_for(arch, meta_call(q_len, dim, dtype=F32, batch=batch, grad=True))
        assert variants["backward"].name == "tf32_backward"
        assert max(variant.shared_bytes for variant in variants.values()) <= absent_gpu(arch).shared_memory
