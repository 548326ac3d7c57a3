"""The benchmarks must not credit a contender with speed that came from wrong rows."""

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.jobs.epochs import Epochs
from benchmarks.results import Finding, Measurement, Outcome, Results
from benchmarks.workloads import WrongRows
from tests.support.programs import ROOT, run_python


@pytest.fixture
def workload(tmp_path):
    return workloads.generate("tokens", 0.0128, tmp_path, tmp_path)


def batches_of(workload, order):
    return [(workload.values[rows], rows) for rows in np.split(order, range(64, len(order), 64))]


def test_a_sorted_epoch_passes(workload):
    epochs = Epochs(batches_of(workload, np.arange(640)), workload)
    assert epochs.read(each_batch=workload.check)[0] == 640


def test_stretches_go_on_where_the_last_stopped(workload):
    epochs = Epochs(batches_of(workload, np.arange(640)), workload)
    assert [epochs.read(limit=-1)[0], epochs.read()[0], epochs.read()[0]] == [64, 576, 640]


@pytest.mark.parametrize("order", [np.arange(639), np.arange(640) % 639], ids=["lost", "repeated"])
def test_a_lost_or_repeated_row_fails(workload, order):
    with pytest.raises(WrongRows):
        Epochs(batches_of(workload, order), workload).read()


def test_one_wrong_value_fails(workload):
    batches = batches_of(workload, np.arange(640))
    batches[3][0][5, 7] += 1
    with pytest.raises(WrongRows):
        Epochs(batches, workload).read(each_batch=workload.check)


@pytest.mark.slow
def test_the_report_shows_misses_failures_and_where_a_peer_wins(tmp_path):
    ours = Measurement("objds", "objds", "s", [{"value": 2.0}])
    theirs = Measurement("Lance", "lance", "s", [{"value": 1.0}])
    results = Results({"machine": "a machine", "versions": {}, "scale": 1})
    missed = Finding("speed", ours.speed_over(theirs), "", comparison="≥", bound=1, peer="Lance")
    findings = [missed, Finding("a figure with no target", 3, "%")]
    results.add(Outcome("cold", "small", "Cold", "today", 3, [ours, theirs], findings, ["trace\nBroke"]))
    results.save(tmp_path / "results.json")
    run_python("-m", "benchmarks.report", tmp_path / "results.json", f"--into={tmp_path}", cwd=ROOT)
    page, tables = ((tmp_path / name).read_text() for name in ("benchmarks.md", "benchmark-tables.md"))
    assert "0 of 1 targets are met. A peer is faster in `cold`." in page
    assert "| speed | small: 0.5 Lance (≥ 1, **missed**) |" in page
    assert "| a figure with no target | small: 3% |" in page
    assert "| Lance | 1 s<br>" in tables
    assert "`cold` small: Broke" in page
    assert "`cold` tokens" in page.partition("Not run: ")[2].partition("\n")[0]
