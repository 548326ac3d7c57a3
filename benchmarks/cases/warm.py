"""Shuffled epochs with everything on the disk."""

from benchmarks.cases.labels import LOADERS, NUMPY, label_of
from benchmarks.harness import Harness, Job

RATE = "rows/s"
PERCENT_OF_NUMPY = {"small": 25, "tokens": 50, "images": 70}


def epochs(bench: Harness) -> None:
    def peer_job(peer: str) -> Job:
        bucket = bench.dataset(peer)
        objects = bench.buckets.downloads(bucket, bench.endpoint)
        return Job(label_of(peer), peer, "epochs:warm", {"bucket": bucket, "objects": objects})

    jobs = [
        Job(label, "objds", "epochs:warm", {"bucket": bench.dataset("objds"), "loader": loader})
        for loader, label in LOADERS.items()
    ]
    earlier = [one for job in jobs for one in bench.at_baselines(job)]
    numpy, own, stock, *baselines = bench.measure(RATE, Job(NUMPY, "limit", "epochs:warm"), *jobs, *earlier)
    theirs = bench.measure_peers(RATE, peer_job)
    bound = PERCENT_OF_NUMPY[bench.workload.name]
    bench.target(f"{own.label}: of NumPy's speed", 100 * own.speed_over(numpy), "≥", bound, "%")
    for ours in (own, stock):
        bench.against_best_peer(ours, theirs)
        bench.against_baselines(ours, baselines)
