"""Cases that wait for a server whose link has no limit: on loopback, or at 20 ms a request."""

from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job


def _bare_job(bench: Harness, label: str, function: str) -> Job:
    objects = bench.buckets.downloads(bench.dataset("objds"), bench.endpoint)
    return Job(label, "limit", function, {"objects": objects})


def write(bench: Harness) -> None:
    def job_for(contender: str) -> Job:
        options = {"buckets": bench.buckets.several(bench.repeats), "rehearsal": bench.buckets.new()}
        return Job(label_of(contender), contender, "transfer:write", options)

    (ours,) = bench.measure("s", job_for("objds"), at_least=2)
    bench.against_best_peer(ours, bench.measure_peers("s", job_for))


def cold(bench: Harness) -> None:
    def peer_job(peer: str) -> Job:
        bucket = bench.dataset(peer)
        objects = bench.buckets.downloads(bucket, bench.endpoint)
        return Job(label_of(peer), peer, "epochs:cold", {"bucket": bucket, "objects": objects})

    *ours, _ = bench.measure(
        "s",
        *(
            Job(label, "objds", "epochs:cold", {"bucket": bench.dataset("objds"), "loader": loader})
            for loader, label in LOADERS.items()
        ),
        _bare_job(bench, "bare parallel download", "transfer:bare_download"),
        at_least=1,
    )
    theirs = bench.measure_peers("s", peer_job)
    for one in ours:
        bench.against_best_peer(one, theirs)


def _index_job(bench: Harness, function: str):
    return lambda name: Job(label_of(name), name, function, {"bucket": bench.dataset(name)})


def row(bench: Harness) -> None:
    job_for = _index_job(bench, "remote:row")
    ours, _ = bench.measure(
        "ms", job_for("objds"), _bare_job(bench, "one bare ranged GET", "remote:bare_row")
    )
    bench.against_best_peer(ours, bench.measure_peers("ms", job_for, ("litdata", "lance", "matorage")))


def batch(bench: Harness) -> None:
    job_for = _index_job(bench, "remote:batch")
    (ours,) = bench.measure("ms", job_for("objds"))
    bench.against_best_peer(ours, bench.measure_peers("ms", job_for, ("lance",)))
