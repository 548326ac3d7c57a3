"""What a wide shuffle gives, and what it costs."""

from statistics import mean

from benchmarks.cases.labels import label_of
from benchmarks.harness import Harness, Job
from benchmarks.results import Measurement

NODES, SHARDS_FOR_NODES = 128, 10_000
SEEDS = 3


def accuracy(bench: Harness) -> None:
    def measure(label: str, contender: str = "objds", **options) -> float:
        job = Job(
            label, contender, "accuracy:train", {"classes": max(10, int(1000 * bench.scale)), **options}
        )
        return bench.measure("%", job, at_most=1)[0].median

    bucket = bench.buckets.new()
    best, ours = (
        mean(
            measure(f"objds, shuffle={shuffle!r}, seed {seed}", bucket=bucket, shuffle=shuffle, seed=seed)
            for seed in range(SEEDS)
        )
        for shuffle in ("global", True)
    )
    remark = f"({ours:.1f}% and {best:.1f}%)"
    bench.target("objds: behind a full permutation", best - ours, "≤", 1.5, " points", remark)
    for peer in (name for name in bench.peers if name in ("litdata", "mosaic")):
        bench.show(
            f"{label_of(peer)}: behind a full permutation", best - measure(label_of(peer), peer), " points"
        )


def many_nodes(bench: Harness) -> None:
    def downloads(sources: tuple[str, ...], are_documents: bool) -> list[Measurement]:
        place, shards = {"bucket": bench.buckets.new()}, max(64, int(SHARDS_FOR_NODES * bench.scale))
        bench.prepare(
            Job("", "objds", "nodes:store", place | {"shards": shards, "are_documents": are_documents})
        )
        jobs = (
            Job(one, "objds", "nodes:download", place | {"source": one, "nodes": NODES}) for one in sources
        )
        return bench.measure("times", *jobs, at_most=1)

    mix, *others = downloads(("a mix of three", "rows", "windows"), False)
    worst = max(others + downloads(("packs", "best-fit packs"), True), key=lambda one: one.median)
    bench.target("rows, windows and packs: against a node's share", worst.median, "≤", 1.2)
    bench.target("a mix: against a node's share", mix.median, "≤", 1.4)
