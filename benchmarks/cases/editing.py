"""Changing a dataset, and reading it afterwards."""

import numpy as np

from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job

_EDITS = {"add_column": "adding 384 floats a row", "update": "updating 50 rows", "delete": "deleting 20 rows"}
_FREE_BYTES = 1e6


def edits(bench: Harness) -> None:
    def stored(bucket: str) -> int:
        return sum(one.size for one in bench.buckets.downloads(bucket, bench.endpoint))

    contenders = ["objds", *(name for name in bench.peers if name == "lance")]
    for function, what in _EDITS.items():
        buckets = [bench.write(name, bench.workload) for name in contenders]
        before = list(map(stored, buckets))
        jobs = (
            Job(f"{label_of(name)}, {what}", name, f"editing:{function}", {"bucket": bucket})
            for name, bucket in zip(contenders, buckets, strict=True)
        )
        ours, *theirs = bench.measure("ms", *jobs)
        bench.against_best_peer(ours, theirs, 1)
        own, *others = (
            (stored(bucket) - size) / len(ours.samples) for bucket, size in zip(buckets, before, strict=True)
        )
        for other in others:
            share, remark = own / max(2 * other, _FREE_BYTES), f"({own:,.0f} bytes; Lance {other:,.0f})"
            bench.target(f"{what}: upload, of twice Lance's or 1 MB", 100 * share, "≤", 100, "%", remark)


def warm(bench: Harness) -> None:
    """The added column is held against the same rows once compacted, since it is more to read."""
    rows, plain = bench.workload.rows, {"bucket": bench.dataset("objds")}
    deleted = np.random.default_rng(0).choice(rows, rows // 10, replace=False)
    edited, compacted = (
        {"bucket": bench.write("objds", bench.workload), "deleted": deleted} for _ in range(2)
    )
    for place in (edited, compacted):
        bench.prepare(Job("", "objds", "editing:edit_all_ways", {**place, "compacted": place is compacted}))
    ways = {
        "before": plain,
        "edited": {**edited, "columns": ["values", "number"]},
        "compacted, with the new column": compacted,
        "edited, with the new column": edited,
    }
    for loader, label in LOADERS.items():
        jobs = (
            Job(f"{label}, {way}", "objds", "epochs:warm", {**options, "loader": loader})
            for way, options in ways.items()
        )
        found = bench.measure("rows/s", *jobs)
        for limit, ours in (found[:2], found[2:]):
            bench.target(
                f"{ours.label}: of the speed of plain shards", 100 * ours.speed_over(limit), "≥", 85, "%"
            )


def many_edits(bench: Harness) -> None:
    place, count = {"bucket": bench.write("objds", bench.workload)}, max(10, int(1000 * bench.scale))
    bench.prepare(Job("", "objds", "editing:many_edits", {**place, "edits": count}))
    (ours,) = bench.measure("ms", Job("objds, open and read a row", "objds", "editing:opening", place))
    bench.target("time to open and read a row", ours.median / 1000, "<", 1, " s")
