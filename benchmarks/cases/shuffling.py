"""What a wide shuffle gives, and what it costs."""

from statistics import mean

from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job
from benchmarks.proxy import Link

NODES, SHARDS_FOR_NODES = 128, 10_000
SLOW_LINK = 0.050, 10e6
SLOW_LINK_BYTES, SLOW_LINK_SHARDS = 100e6, 25


def accuracy(bench: Harness) -> None:
    def measure(label: str, contender: str = "objds", **options):
        job = Job(
            label, contender, "accuracy:train", {"classes": max(10, int(1000 * bench.scale)), **options}
        )
        return bench.measure("%", job, at_most=1)[0]

    bucket = bench.buckets.new()
    for nodes, where, seeds in ((1, "one node", 3), (4, "4 nodes", 1)):
        best, ours = (
            [
                measure(
                    f"objds, shuffle={shuffle!r}, {where}, seed {seed}",
                    bucket=bucket,
                    nodes=nodes,
                    shuffle=shuffle,
                    seed=seed,
                )
                for seed in range(seeds)
            ]
            for shuffle in ("global", True)
        )
        behind = mean(one.median for one in best) - mean(one.median for one in ours)
        bench.target(f'objds, shuffle=True, {where}: behind "global"', behind, "≤", 1.5, " points")
        if nodes == 1:
            gap = max(one.median_of("gap") for one in ours)
            bench.target(
                f"objds, shuffle=True, {where}: longest absence of a 1.5% source", gap, "≤", 20, " steps"
            )
    for peer in (name for name in bench.peers if name in ("litdata", "mosaic")):
        measure(f"{label_of(peer)}, one node", peer)


def many_nodes(bench: Harness) -> None:
    shards = max(64, int(SHARDS_FOR_NODES * bench.scale))
    for are_documents, sources in (
        (False, ("rows", "windows", "a mix of three")),
        (True, ("packs", "best-fit packs")),
    ):
        bucket = bench.buckets.new()
        bench.prepare(
            Job(
                "",
                "objds",
                "nodes:store",
                {"bucket": bucket, "shards": shards, "are_documents": are_documents},
            )
        )
        for source in sources:
            job = Job(source, "objds", "nodes:download", {"bucket": bucket, "source": source, "nodes": NODES})
            (one,) = bench.measure("times", job, at_most=1)
            bench.target(
                f"{source}: against a node's share", one.median, "≤", 1.4 if "mix" in source else 1.2
            )


def slow_link(bench: Harness) -> None:
    workload = bench.workload.with_rows(SLOW_LINK_BYTES * bench.scale / bench.workload.row_bytes)
    bucket = bench.write("objds", workload, max_object_size=workload.total_bytes // SLOW_LINK_SHARDS)
    with bench.through_link(Link(*SLOW_LINK)):
        objects = bench.buckets.downloads(bucket, bench.endpoint)
        jobs = [
            Job(label, "objds", "epochs:cold", {"bucket": bucket, "loader": loader}, workload)
            for loader, label in LOADERS.items()
        ]
        jobs.append(Job("bare parallel download", "limit", "transfer:bare_download", {"objects": objects}))
        stock, own, download = bench.measure("s", *jobs, at_most=1)
    first, stock_first = own.median_of("first"), stock.median_of("first")
    remark = f"({first:.2f} s and {stock_first:.2f} s)"
    bench.target(
        f"{own.label}: first batch, against the stock loader's", first / stock_first, "≤", 1, remark=remark
    )
    bench.target(f"{own.label}: time against the download", own.median / download.median, "≤", 1.2)


def evicted(bench: Harness) -> None:
    bucket = bench.dataset("objds")
    *ours, plain = bench.measure(
        "rows/s",
        *(
            Job(label, "objds", "paging:evicted", {"bucket": bucket, "loader": loader})
            for loader, label in LOADERS.items()
        ),
        Job("NumPy take from a map", "limit", "paging:evicted"),
    )
    for one in ours:
        bench.target(f"{one.label}: against a plain map", one.median / plain.median, "≥", 10)
        bench.target(f"{one.label}: bytes read, against the rows'", one.median_of("read"), "≤", 2)


def ten_thousand(bench: Harness) -> None:
    counts = [max(10, int(count * bench.scale)) for count in (1000, 10_000)]
    few, many = bench.measure(
        "rows/s",
        *(
            Job(
                f"objds, {count:,} shards",
                "objds",
                "paging:shards",
                {"count": count, "rows": 100 * counts[1]},
            )
            for count in counts
        ),
    )
    bench.target("time for a row, against a tenth of the shards", few.median / many.median, "≤", 1)
