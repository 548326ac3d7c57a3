"""What a wide shuffle gives, and what it costs."""

from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job
from benchmarks.proxy import Link

SLOW_LINK = 0.050, 10e6
SLOW_LINK_BYTES, SLOW_LINK_SHARDS = 100e6, 25


def accuracy(bench: Harness) -> None:
    def measure(label: str, contender: str = "objds", **options):
        job = Job(
            label, contender, "accuracy:train", {"classes": max(10, int(1000 * bench.scale)), **options}
        )
        return bench.measure("%", job, at_most=1)[0]

    bucket = bench.buckets.new()
    for nodes, where in ((1, "one node"), (4, "4 nodes")):
        best = measure(f'objds, shuffle="global", {where}', bucket=bucket, nodes=nodes, shuffle="global")
        for share, points in ((None, 1), (0.4, 2)):
            label = f"objds, shuffle=True, {where}" + ", a cache of 40%" * bool(share)
            ours = measure(label, bucket=bucket, nodes=nodes, shuffle=True, cache_share=share)
            bench.target(f'{label}: behind "global"', best.median - ours.median, "≤", points, " points")
            if nodes == 1:
                gap = ours.median_of("gap")
                bench.target(f"{label}: longest absence of a 1.5% source", gap, "≤", 20, " steps")
    for peer in (name for name in bench.peers if name in ("litdata", "mosaic")):
        measure(f"{label_of(peer)}, one node", peer)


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
