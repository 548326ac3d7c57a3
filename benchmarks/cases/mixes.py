"""Several datasets drawn from by weight."""

from dataclasses import replace
from itertools import pairwise

from benchmarks.cases.labels import label_of
from benchmarks.harness import Harness, Job

TENTHS = 6, 3, 1


def three(bench: Harness) -> None:
    """The weights are the sizes, so that an epoch can be checked to hold each row once."""
    whole = bench.workload
    edges = [whole.rows * sum(TENTHS[:count]) // 10 for count in range(len(TENTHS) + 1)]
    parts = [replace(whole, first=first, rows=stop - first) for first, stop in pairwise(edges)]

    def mix_job(contender: str) -> Job:
        buckets = [bench.write(contender, part) for part in parts]
        given = [
            (bucket, bench.buckets.downloads(bucket, bench.endpoint), part.rows)
            for bucket, part in zip(buckets, parts, strict=True)
        ]
        return Job(
            f"{label_of(contender)}, a mix", contender, "epochs:warm", {"opener": "mixed", "parts": given}
        )

    single = Job(
        "objds, one source", "objds", "epochs:warm", {"bucket": bench.dataset("objds"), "loader": "objds"}
    )
    mix, one = bench.measure("rows/s", mix_job("objds"), single)
    bench.target(f"{mix.label}: of one source", 100 * mix.median / one.median, "≥", 80, "%")
    bench.against_best_peer(mix, bench.measure_peers("rows/s", mix_job, ("litdata", "mosaic")), 5)


def thousand(bench: Harness) -> None:
    count = max(10, int(1000 * bench.scale))
    options = {"bucket": bench.buckets.new(), "count": count}
    bench.prepare(Job("", "objds", "mixes:store", options))
    (opening,) = bench.measure(
        "s", Job(f"objds, {count:,} sources", "objds", "mixes:opening", options), at_most=1
    )
    first = f"(its first batch after {opening.median_of('first'):.1f} s)"
    bench.target(f"{opening.label}: opening", opening.median, "≤", 10, " s", first)
    job = Job("objds, 3 sources, step 10^8", "objds", "mixes:resuming", options | {"count": 3})
    (resuming,) = bench.measure("s", job)
    bench.target(f"{resuming.label}: from loading the state to a batch", resuming.median, "<", 1, " s")
