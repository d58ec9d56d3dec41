import hashlib
from pathlib import Path

import pytest
import torch

from attn_dispatch import register_backend
from attn_dispatch._tools.bench.contenders import Contender, call_arguments, ours
from attn_dispatch._tools.bench.problem import Problem
from attn_dispatch._tools.bench.random_calls import random_workloads
from attn_dispatch._tools.bench.runner import Result, Row, run_workload
from attn_dispatch._tools.bench.summary import summarize
from attn_dispatch._tools.bench.timing import race, steadied
from attn_dispatch._tools.bench.workloads import load_workloads, make_workload

from .. import emulator
from ..core.plugins import Spy
from .faulty import Faulty

WORKLOADS = """
[square]
window = { q = [2, 4, 128, 64], kv = [2, 128], causal = true, window = 17, train = true }
sinks = { q = [1, 4, 128, 64], kv = [1, 128], causal = true, softcap = 5.0, sinks = true, train = true }
padded = { q = [4, 2, 64, 64], kv = [2, 64], lens = "ragged", mask = "padding", train = true }
documents = { q = [2, 2, 64, 64], kv = [2, 64], mask = "documents" }
bias = { q = [2, 4, 64, 64], kv = [4, 64], bias = true, dtype = "float32", train = true }
dropout = { q = [1, 2, 64, 64], kv = [2, 64], dropout = 0.1, train = true }
rows = { q = [3, 4, 40, 64], kv = [2, 64], bias = "rows", train = "only" }
random = { q = [3, 4, 40, 64], kv = [4, 64], mask = "random", train = true }
top-left = { q = [1, 2, 40, 64], kv = [2, 64], causal = "top_left" }

[decode]
chunk = { q = [1, 4, 40, 64], kv = [2, 100], dv = 32, causal = true }
ragged = { q = [5, 8, 3, 64], kv = [2, 100], lens = "ragged", causal = true }
"""
QUICK = "bench --budget 0.001"


@pytest.fixture
def workloads(tmp_path):
    path = tmp_path / "my workloads.toml"
    path.write_bytes(WORKLOADS.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def test_ours_and_sdpa_compute_every_kind_of_row(cli, device, workloads):
    printed = cli(f"{QUICK} --json --peers sdpa --device {device}", workloads)
    assert printed.status == 0
    assert len(printed.json["rows"]) == 17
    for row in printed.json["rows"]:
        own, peer = row["results"]["auto"], row["results"]["torch-sdpa"]
        assert own["correct"]
        assert own["microseconds"] > 0
        assert peer["note"] == "has no softcap or sinks" if row["workload"] == "sinks" else peer["correct"]


def test_paged_and_8_bit_caches_and_settings(cli, workloads):
    register_backend(spy := Spy())
    options = (
        "--backends spy@deterministic=1 --page-size 7 --kv-dtype int8,float8 --groups decode --peers none"
    )
    rows = cli(f"{QUICK} --json --device cpu {options}", workloads).json["rows"]
    assert [result["correct"] for row in rows for result in row["results"].values()] == [True] * 12
    assert "spy@deterministic=1+page7+int8" in rows[0]["results"]
    assert any({"paged", "float8", "deterministic"} <= call.features for call in spy.calls)


SERVING = """
[serving]
latent = { q = [2, 4, 1, 48], kv = [1, 70], dv = 32, latent = true, paged = 16 }
top-k = { q = [2, 4, 3, 48], kv = [1, 300], dv = 32, latent = true, top_k = 20, causal = true }
prefix = { q = [3, 4, 1, 16], kv = [2, 70], paged = 16, shared_prefix = 50 }
tree = { q = [2, 4, 7, 16], kv = [2, 70], paged = 16, mask = "tree" }
invariant = { q = [2, 4, 1, 16], kv = [2, 70], batch_invariant = true }
"""


@pytest.mark.parametrize(("noise", "lists"), [(0, 1), ("only", 8)])
def test_noise_decides_whether_neighbours_agree(cli, noise, lists):
    fields = {
        "q": [1, 2, 64, 8],
        "kv": [1, 512],
        "causal": True,
        "top_k": 4,
        "index_block": 8,
        "noise": noise,
    }
    listed = Problem(make_workload("row", "group", fields), torch.device("cpu")).options["kv_indices"][0, 0]
    assert torch.equal(listed.amax(1), torch.arange(448, 512).int() // 8)
    assert len(listed[-8:].unique(dim=0)) == lists
    shape = f"--q 1,2,40,8 --kv 1,64 --latent --causal --top-k 3 --index-block 4 --noise {noise} --train"
    rows = cli(f"{QUICK} --json --device cpu {shape} --peers sdpa").json["rows"]
    assert [result["correct"] for row in rows for result in row["results"].values()] == [True] * 4


def test_rows_for_serving(cli, tmp_path):
    (path := tmp_path / "serving.toml").write_text(SERVING)
    rows = cli(f"{QUICK} --json --device cpu --kv-dtype int8 --peers sdpa", path).json["rows"]
    wrong = [
        (row["workload"], name)
        for row in rows
        for name, result in row["results"].items()
        if not result["correct"]
    ]
    assert (len(rows), wrong) == (5, [("invariant", "torch-sdpa")])

    problems = [Problem(workload, torch.device("cpu")) for workload in load_workloads(path)]
    latent, top_k, prefix, tree, _ = (call_arguments(problem, problem.sets[0]) for problem in problems)
    assert all(call["v"].data_ptr() == call["k"].data_ptr() for call in (latent, top_k))
    assert top_k["kv_indices"].shape == (2, 1, 3, 20)
    assert (prefix["shared_prefix"], len(prefix["block_table"].unique())) == (48, 3 + 3 * 2)
    assert tree["mask"][1, 0, 5, 62:71].tolist() == [1, 1, 0, 1, 0, 0, 1, 0, 0]
    explained = cli(
        "explain --device cpu --q 2,2,3,8 --kv 1,40 --top-k 5 --paged 8 --shared-prefix 16 --packed"
    )
    assert all(words in explained.out for words in ("kv_indices, kv_lens, packed, paged", "16 keys shared"))


@pytest.mark.parametrize(
    ("flags", "feature"),
    [
        ("--mask blocks", "block_mask"),
        ("--mask neighbourhood", "mask_mod"),
        ("--functions --causal --window 9", "mask_mod"),
    ],
)
def test_rows_with_functions_or_blocks(cli, flags, feature):
    shape = f"--device cpu --q 1,1,289,8 --dtype float32 {flags}"
    (row,) = cli(f"{QUICK} --json --peers sdpa {shape}").json["rows"]
    assert [result["correct"] for result in row["results"].values()].count(True) >= 2
    assert not any(result["correct"] is False for result in row["results"].values())
    assert feature in cli(f"explain {shape}").out


def test_a_gated_row(cli):
    shape = "--device cpu --q 2,2,70,8 --causal --gate --softcap 3 --functions --train"
    for row in cli(f"{QUICK} --json --peers sdpa {shape}").json["rows"]:
        assert row["results"]["auto"]["correct"]
        assert "has no gate" in row["results"]["torch-sdpa"]["note"]


def test_out_and_a_deterministic_row(cli):
    register_backend(spy := Spy())
    printed = cli(f"{QUICK} --json --device cpu --backends spy --out --q 1,2,16,8 --deterministic --train")
    inference, training = (row["results"] for row in printed.json["rows"])
    assert inference["spy+out"]["correct"]
    assert "inference only" in training["spy+out"]["note"]
    assert "deterministic" in training["torch-sdpa"]["note"]
    assert {"deterministic" in call.features for call in spy.calls} == {True}


def test_a_seed_always_gives_the_same_calls():
    calls = random_workloads(120, 0)
    assert calls[:7] == random_workloads(7, 0) != random_workloads(7, 1)
    text = " ".join(call.name + str(call.train) for call in calls)
    assert hashlib.sha256(text.encode()).hexdigest().startswith("a50041c0932e04e9")


def test_random_calls_come_worst_first(cli, device, monkeypatch):
    monkeypatch.setattr("attn_dispatch._tools.bench.random_calls._MOST_INPUT_BYTES", 2**17)
    printed = cli(f"{QUICK} --json --device {device} --random 8 --seed 3")
    assert (printed.status, printed.json["peers"]) == (0, ["torch-sdpa"])
    results = [row["results"] for row in printed.json["rows"]]
    ratios = [r["torch-sdpa"]["microseconds"] / r["auto"]["microseconds"] for r in results]
    assert len(ratios) == 8
    assert ratios == sorted(ratios)
    assert printed.json["summary"][-1]["under_95"] == sum(ratio < 0.95 for ratio in ratios)


def test_the_kernel_that_served_is_named(cli, monkeypatch):
    monkeypatch.setattr(Spy, "explain_kernels", lambda *_: {"wide": "is too wide", "narrow": None})
    register_backend(Spy())
    assert "(spy: narrow)" in cli(f"{QUICK} --device cpu --q 1,2,16,8 --softcap 5").out


@pytest.mark.skipif(not emulator.AVAILABLE, reason=emulator.NEEDS)
def test_a_pin_chooses_the_config_or_is_an_error(cli):
    line = f"{QUICK} --json --device cpu --q 1,2,40,64 --backends emulated-flash-80 --peers none --pin"
    with emulator.emulating("flash", 80):
        (row,) = cli(f"{line} wide/mma").json["rows"]
        assert row["results"]["emulated-flash-80"]["configs"][0].startswith("wide/mma division=tiles")
        printed = cli(f"{line} sm90/forward")
    assert printed.status == 2
    assert "no row could take 'sm90/forward'. They ran on sm80/forward" in printed.err


@pytest.mark.parametrize("name", ["cliffs", "unseen"])
def test_the_other_workloads_files_load(name, pytestconfig):
    assert load_workloads(pytestconfig.rootpath / "benchmarks" / f"{name}.toml")


def test_selectors_and_the_table(cli, workloads):
    printed = cli(f"{QUICK} --device cpu --rows D*,window --passes fwd+bwd", workloads)
    assert [line.split()[:2] for line in printed.out.splitlines()[2:4]] == [
        ["window", "fwd+bwd"],
        ["dropout", "fwd+bwd"],
    ]
    assert "geomean" in printed.out


@pytest.mark.parametrize("result", ["out", "q", "k", "v", "bias", "sinks"])
def test_a_wrong_result_fails_and_gets_no_ratio(cli, result):
    register_backend(Faulty(result))
    shape = "--q 2,8,100,16 --kv 4,70 --bias --sinks --train --passes fwd+bwd"
    printed = cli(f"{QUICK} --device cpu --backends math,faulty {shape}")
    assert printed.status == 1
    assert "WRONG" in printed.out
    assert f"{result} is off by" in printed.out
    assert "geomean" not in printed.out


def test_a_failing_peer_is_a_dash_with_a_reason(cli):
    printed = cli(f"{QUICK} --json --device cpu --q 1,2,16,8 --peers fa3,torch-cudnn,sdpa")
    results = printed.json["rows"][0]["results"]
    assert printed.status == 0
    assert [name for name in results if results[name]["microseconds"]] == ["auto", "torch-sdpa"]
    assert results["fa3"]["note"]


@pytest.mark.gpu
def test_a_peer_that_voids_a_capture_does_not_harm_the_next(fresh):
    def synchronising(problem, inputs):
        return lambda: inputs.q * inputs.q.sum().item()

    workload = make_workload("row", "group", {"q": (1, 2, 64, 64), "kv": (2, 64), "dropout": 0.1})
    contenders = [Contender("bad", synchronising, is_peer=True), ours("math")]
    (row,) = run_workload(workload, contenders, torch.device("cuda:0"), budget=0.001)
    assert row.results["bad"].microseconds is None
    assert row.results["math"].microseconds > 0


def test_large_rows_are_skipped_on_a_cpu(cli):
    assert {workload.group for workload in load_workloads()} > {"dense", "variants", "decode"}
    rows = cli("bench --json --device cpu --rows video-32k,llama3-8b-128k").json["rows"]
    assert ["too large for a CPU" in row["skipped"] for row in rows] == [True, True]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--q 1,32,131072,128 --device cpu", "too large for a CPU"),
        ("--causal", "needs --q"),
        ("--q 1,1,4,8 --rows flux", "no file, --groups or --rows"),
        ("--q 1,1,4,8 --passes fwd+bwd", "train"),
        ("--rows flx", "'flux'"),
        ("--groups dens", "'dense'"),
        ("--peers fa2", "nearest"),
        ("--backends flsh", "'flash'"),
        ("--backends flash@sm80", "'sm_80'"),
        ("--random 0", "1 to 4,096"),
        ("--random 3 --q 1,1,4,8", "no file or --q"),
        ("--seed 3", "needs --random"),
        ("--budget nan", "--budget"),
        ("absent.toml", "absent.toml"),
    ],
)
def test_bad_options(cli, options, words):
    printed = cli(f"bench {options}")
    assert (printed.status, printed.out) == (2, "")
    assert words in printed.err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no workloads"),
        ("row = { q = [1, 1, 4, 8], kv = [1, 4] }", "[group]"),
        ("[g]\nrow = { q = [1, 1, 4, 8], kv = [1, 4], casual = true }", "row: unknown key 'casual'"),
        ("[g]\nrow = { q = [1, 1, 4, 8] }", "row: kv"),
        ("[g]\nrow = { q = [1, 1, 4, 8], kv = [1, 4], mask = 'padding' }", "ragged"),
        ("[g]\nrow = { q = [true, 1, 4, 8], kv = [1, 4] }", "row: q[0]: expected a number"),
        ("[g]\nrow = { q = [1, 1, 4, 8], kv = [1, 4], window = true }", "row: window: expected a number"),
        ("[g]\nrow = { q = [1, 1, 4, 8], kv = [1, 4], dropout = true }", "row: dropout: expected a number"),
        ("[g]\nrow = { q = [1, 1, 4, 8], kv = [1, 4], softcap = 1e300 }", "row: softcap"),
        ("[g]\nrow = { q = [1, 1, 4, 8], kv = [1, 4], name = 'other' }", "`name` is not a field"),
        pytest.param("[g]\nrow.q = " + "[" * 2000 + "]" * 2000, "limit of 32", id="deep"),
        pytest.param("[g]\n" + "a." * 3000 + "a = 1", "limit of 32", id="dotted"),
        pytest.param("[g]\nrow.dv = 0x" + "f" * 5000, "limit of 4,096", id="long number"),
        pytest.param(f"[g]\nrow.dtype = '{'x' * 10**5}'", "limit of 4,096", id="long value"),
        pytest.param("[g]\n" + "".join(f"r{n} = {{}}\n" for n in range(4097)), "4,096 workloads", id="many"),
    ],
)
def test_bad_file(cli, tmp_path, content, words):
    path = Path(tmp_path, "w.toml")
    path.write_text(content)
    printed = cli("bench", path)
    assert printed.status == 2
    assert str(path) in printed.err
    assert words in printed.err
    assert len(printed.err) < 600


def test_a_row_whose_output_alone_is_too_large(cli):
    printed = cli("bench --device cpu --peers none --budget 0.001 --q 1,1,12000,1 --kv 1,1 --dv 12000")
    assert printed.status == 2
    assert "too large" in printed.err


def test_a_saved_report_with_a_negative_time(cli, tmp_path):
    report = cli(f"{QUICK} --json --device cpu --peers sdpa --q 1,1,4,8").out
    (path := tmp_path / "report.json").write_text(report.replace('"microseconds": ', '"microseconds": -', 1))
    printed = cli("bench --load", path)
    assert printed.status == 2
    assert "microseconds" in printed.err


def test_summary_uses_the_best_peer_of_each_row():
    def row(name, *times):
        results = {key: Result(time, correct=True) for key, time in zip("xab", times, strict=True)}
        return Row(name, "group", "fwd", results)

    rows = [row("first", 10, 80, 160), row("second", 10, 20, 5), row("third", 10, None, None)]
    best, a, _ = summarize(rows, ["x"], ["a", "b"])
    assert (best.rows, best.geometric_mean, best.worst, best.worst_row) == (
        2,
        pytest.approx(2),
        0.5,
        "second",
    )
    assert (a.against, a.geometric_mean) == ("a", pytest.approx(4))
    assert (best.under_90, a.under_95) == (1, 0)


def test_a_clock_that_sags_favours_no_contender():
    class SaggingTimer:
        estimate, turns = 0.001, 0

        def start(self, count):
            SaggingTimer.turns += 1
            seconds = 1 + SaggingTimer.turns / 100
            return lambda: [seconds] * count

    medians = race({name: SaggingTimer() for name in "abcd"}).values()
    assert max(medians) / min(medians) < 1.03  # One after another, they would differ by 15%.


def test_rounds_at_two_clocks_give_the_ratio_of_either():
    """The clock falls within the third round, so the plain medians would come from different clocks."""
    rounds = [{"a": a, "b": b} for a, b in [(10, 11), (10, 11), (10, 13.2), (12, 13.2), (12, 13.2)]]
    times = steadied(rounds)
    assert times["b"] / times["a"] == pytest.approx(1.1)
