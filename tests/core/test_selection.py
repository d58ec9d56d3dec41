"""The choice and its explanation. GPUs that are not here are described by meta tensors and `arch`."""

import warnings

import pytest
import torch

import attn_dispatch
from attn_dispatch import InputError, UnsupportedError, attention, configure, explain
from attn_dispatch._contract.device import ARCHITECTURES, absent_gpu
from attn_dispatch._selection.ranking import table_name

from ..support.cases import BF16, F16, F32, F64, qkv
from .plugins import Spy

pytestmark = pytest.mark.usefixtures("fresh")

TENSOR_CORES = [arch for arch in ARCHITECTURES if int(arch[3:]) >= 80]


def meta(q_len=1024, kv_len=None, dim=128, dtype=F16, grad=False):
    lengths = {"q": q_len, "k": kv_len or q_len, "v": kv_len or q_len}
    return {
        name: torch.empty(2, 8, length, dim, dtype=dtype, device="meta", requires_grad=grad)
        for name, length in lengths.items()
    }


def on(arch, arguments, **options):
    with configure(arch=arch):
        return explain(**arguments, **options)


def reasons(explanation, name):
    return "; ".join(next(c.reasons for c in explanation.candidates if c.name == name))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_gpu_has_a_backend_for_every_dtype(arch):
    for dtype in (F16, BF16, F32, F64):
        for grad in (False, True):
            explanation = on(arch, meta(dtype=dtype, grad=grad), causal=True)
            assert explanation.backend
            assert not any("failed (" in reason for c in explanation.candidates for reason in c.reasons)
            if dtype in (F16, F32):
                assert explanation.backend != "math"


@pytest.mark.parametrize("arch", TENSOR_CORES)
def test_variants_and_decode_stay_fused_with_tensor_cores(arch):
    variants = {"causal": True, "window": (127, 0), "softcap": 30.0, "sinks": torch.empty(8, device="meta")}
    assert on(arch, meta(dim=256, dtype=BF16, grad=True), **variants).backend == "flash"
    assert on(arch, meta(1, 32768), causal=True).backend != "math"


@pytest.mark.parametrize("arch", ["sm_61", "sm_70"])
def test_older_gpus_never_get_tensor_core_kernels(arch):
    explanation = on(arch, meta())
    assert "sm_75" in reasons(explanation, "flash")
    assert "sm_80" in reasons(explanation, "cudnn")


def test_turing_gets_flash_for_float16_alone():
    assert on("sm_75", meta(dtype=torch.float16, grad=True), softcap=30.0, window=(7, 0)).backend == "flash"
    assert on("sm_75", meta(1, 4096, dtype=torch.float16)).kernel == "decode/split_kv"
    assert on("sm_75", meta(dtype=BF16)).backend == "fp32"
    assert "shared memory" in reasons(on("sm_75", meta(dim=256, dtype=torch.float16, grad=True)), "flash")


def test_an_unknown_newer_gpu_gets_a_gpu_table():
    assert table_name(absent_gpu(990)).startswith("sm_")


def test_no_flash_attn_binds_the_automatic_choice_only():
    attn_dispatch.register_backend(spy := Spy())
    configure(no_flash_attn=True, priority=["flash", "spy"])
    assert "no_flash_attn" in reasons(on("sm_80", meta()), "flash")
    assert on("sm_80", meta(), backend="flash").backend == "flash"
    attention(**qkv())
    attention(**qkv(), backend="spy")
    assert [call.allow_flash for call in spy.calls] == [False, True]


def test_disable_binds_the_automatic_choice_only():
    configure(disable=["sdpa"], priority=["sdpa"])
    assert explain(**qkv()).backend == "math"
    assert "`disable`" in reasons(explain(**qkv()), "sdpa")
    assert explain(**qkv(), backend=" SDPA ").backend == "sdpa"


def test_nothing_allowed_can_serve():
    configure(disable=["math"])
    assert explain(**qkv(), softcap=3.0).backend is None
    with pytest.raises(UnsupportedError, match=r"sdpa: does not support softcap.*math: turned off"):
        attention(**qkv(), softcap=3.0)


def test_forced_refusal_says_why_and_who_can():
    explanation = explain(**qkv(), softcap=3.0, backend="sdpa")
    assert (explanation.backend, explanation.candidates[0].name) == (None, "sdpa")
    with pytest.raises(UnsupportedError, match=r"'sdpa'.*does not support softcap.*These can: math"):
        attention(**qkv(), softcap=3.0, backend="sdpa")


def test_priority_comes_before_rules_and_rules_before_tables():
    attn_dispatch.register_backend(Spy())
    configure(rules=[{"prefer": ["flash"]}, {"name": "mine", "prefer": ["math"]}])
    explanation = explain(**qkv())
    assert (explanation.backend, explanation.rule) == ("math", "rule 'mine' of the `rules` setting")
    configure(priority=["spy"])
    assert [candidate.name for candidate in explain(**qkv()).candidates[:4]] == [
        "spy",
        "flash",
        "math",
        "sdpa",
    ]


@pytest.mark.parametrize(
    ("when", "inside", "outside"),
    [
        ({"dtype": "bfloat16"}, {"dtype": BF16}, {"dtype": F16}),
        ({"head_dim": 64}, {"dim": 64}, {"dim": 72}),
        ({"head_dim": {"min": 129}}, {"dim": 136}, {"dim": 128}),
        ({"q_len": {"max": 8}}, {"q_len": 8}, {"q_len": 9}),
        ({"kv_len": {"min": 100, "max": 200}}, {"kv_len": 100}, {"kv_len": 99}),
        ({"kv_len": {"min": 100, "max": 200}}, {"kv_len": 200}, {"kv_len": 201}),
        ({"pass": "training"}, {"grad": True}, {"grad": False}),
        ({"features": "causal"}, {"q_len": 2}, {"q_len": 1}),
        ({"without": ["offset"]}, {"kv_len": 1024}, {"kv_len": 2048}),
        ({"dtype": "float16", "head_dim": 64}, {"dim": 64}, {"dim": 64, "dtype": BF16}),
    ],
    ids=str,
)
def test_conditions(when, inside, outside):
    configure(rules=[{"when": when, "prefer": "math"}])
    assert on("sm_80", meta(**inside), causal=True).backend == "math"
    assert on("sm_80", meta(**outside), causal=True).backend != "math"


def test_device_and_arch_conditions():
    configure(rules=[{"when": {"device": "cuda", "arch": "sm_86, sm_89"}, "prefer": "math"}])
    assert [on(arch, meta()).backend == "math" for arch in ("sm_80", "sm_86", "sm_89")] == [False, True, True]
    assert explain(**qkv()).backend == "sdpa"


def test_running_calls_cross_a_rule_at_its_exact_length():
    configure(rules=[{"when": {"kv_len": {"min": 6}}, "prefer": "math"}])
    for length in range(1, 9):
        attention(**qkv(q_len=1, kv_len=length))
    assert (attn_dispatch.stats()["sdpa"].calls, attn_dispatch.stats()["math"].calls) == (5, 3)


def test_torch_deterministic_mode_reaches_the_backend():
    attn_dispatch.register_backend(spy := Spy())
    attention(**qkv(), backend="spy")
    torch.use_deterministic_algorithms(True)
    try:
        attention(**qkv(), backend="spy")
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["deterministic" in call.features for call in spy.calls] == [False, True]


def test_explain_runs_nothing_and_agrees_with_attention():
    attn_dispatch.register_backend(spy := Spy())
    state = torch.get_rng_state()
    explanation = explain(**(arguments := meta(8) | {"dropout_p": 0.5}))
    assert explanation.backend == "spy"
    assert {"prepare", "forward"}.isdisjoint(spy.stages)
    assert torch.equal(state, torch.get_rng_state())
    attention(**arguments | qkv())
    assert attn_dispatch.stats()["spy"].calls == 1


def test_explanation_prints_every_backend_and_users_text_as_it_is():
    configure(rules=[{"name": "[bold]x[/] :smile:", "prefer": "sdpa"}])
    text = str(explain(**qkv()))
    assert "chosen by rule '[bold]x[/] :smile:'" in text
    assert {line.split()[0] for line in text.splitlines()} >= attn_dispatch.stats().keys()


def test_explain_names_the_table_and_an_unknown_argument():
    assert "configs/cpu.toml" in explain(**qkv()).rule
    with pytest.raises(InputError, match="nearest valid one is 'causal'"):
        explain(**qkv(), is_causal=True)


@pytest.mark.gpu
def test_dropping_to_math_on_a_gpu_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (8, 9):
            attention(*torch.randn(3, 1, 2, length, 16, dtype=F64, device="cuda"))
        attention(*torch.randn(3, 1, 2, 8, 24, dtype=F64, device="cuda"), backend="math")
    assert len(caught) == 1
    assert "not float64" in str(caught[0].message)


@pytest.mark.gpu
def test_arch_newer_than_the_gpu_is_an_error():
    if torch.cuda.get_device_capability() >= (12, 1):
        pytest.skip("no known architecture is newer than this GPU")
    with configure(arch="sm_121"), pytest.raises(attn_dispatch.ConfigError, match="newer"):
        attention(*torch.randn(3, 1, 2, 8, 16, device="cuda"))


@pytest.mark.parametrize(
    ("arch", "q_len", "grad", "kernels"),
    [
        ("sm_90", 4096, True, ["sm90/forward", "sm90/backward"]),
        ("sm_90", 1, False, ["decode/split_kv"]),
        ("sm_80", 4096, True, ["sm80/forward", "sm80/backward"]),
        ("sm_61", 1, False, ["fp32/decode"]),
    ],
)
def test_explain_names_the_kernels_and_why_others_lost(arch, q_len, grad, kernels):
    k = torch.empty(4, 32, 4096, 128, dtype=torch.float16, device="meta", requires_grad=grad)
    with configure(arch=arch, priority=["flash", "fp32"]):
        explanation = explain(k[:, :, :q_len], k, k)
    assert explanation.kernel == kernels[0]
    assert [name for name, reason in explanation.kernels.items() if reason is None] == kernels
    assert f"kernel {kernels[0]} runs" in repr(explanation)
    assert ("kernel sm90/forward runs on sm_90 alone" in repr(explanation)) == (arch == "sm_80")


@pytest.mark.parametrize(
    ("batch", "dropout_p", "kernel"),
    [(1, 0.1, "sm80/forward"), (64, 0.1, "sm90/forward"), (1, 0, "sm90/forward")],
)
def test_only_small_calls_with_dropout_leave_hoppers_forward_kernel(batch, dropout_p, kernel):
    q = torch.empty(batch, 8, 256, 64, dtype=torch.float16, device="meta")
    with configure(arch="sm_90", priority=["flash"]):
        assert explain(q, q, q, dropout_p=dropout_p).kernel == kernel
