"""A tiny run of the benchmarks. They check every row that they read; the figures are ignored."""

import json

import pytest

from tests.support.programs import ROOT, run_python


@pytest.mark.slow
def test_a_trial_measures_each_case_without_a_failure(minio_program, tmp_path):
    cases, out = ["cloud-steps", "cloud-write", "cloud-view", "warm"], tmp_path / "trial.json"
    options = ["--scale=0.02", "--repeats=1", "--contenders=objds", "--workloads=tokens", f"--out={out}"]
    run_python("-m", "benchmarks", *options, f"--only={','.join(cases)}", cwd=ROOT)
    outcomes = json.loads(out.read_text())["outcomes"]
    assert [one["case"] for one in outcomes if one["findings"] and not one["errors"]] == cases
    run_python("-m", "benchmarks.report", out, f"--into={tmp_path}", cwd=ROOT)
    assert (tmp_path / "benchmark-tables.md").read_text().count("\n## ") == len(cases)
    page = (tmp_path / "benchmarks.md").read_text()
    assert "](benchmark.svg)" in page and "](cold-start.svg)" in page
