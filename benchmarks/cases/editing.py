"""Changing a dataset."""

from benchmarks.cases.labels import label_of
from benchmarks.harness import Harness, Job

_EDITS = {"add_column": "adding 384 floats a row", "update": "updating 50 rows", "delete": "deleting 20 rows"}


def edits(bench: Harness) -> None:
    contenders = ["objds", *(name for name in bench.peers if name == "lance")]
    for function, what in _EDITS.items():
        jobs = (
            Job(
                f"{label_of(name)}, {what}",
                name,
                f"editing:{function}",
                {"bucket": bench.write(name, bench.workload)},
            )
            for name in contenders
        )
        ours, *theirs = bench.measure("ms", *jobs)
        bench.against_best_peer(ours, theirs)
