import json
from pathlib import Path

from attn_dispatch._tools.bench.report import load_reports
from attn_dispatch._tools.bench.workloads import load_workloads

DATA = Path(__file__).parent / "data" / "fdd83ff"


def test_a_workloads_file_means_what_it_did():
    rows = [w.model_dump(mode="json", exclude_defaults=True) for w in load_workloads(DATA / "workloads.toml")]
    assert rows == json.loads((DATA / "workloads.json").read_text())


def test_a_report_of_bench_loads():
    stored, report = json.loads((DATA / "report.json").read_text()), load_reports([DATA / "report.json"])
    assert [row.workload for row in report.rows] == [row["workload"] for row in stored["rows"]]
    assert report.summary
