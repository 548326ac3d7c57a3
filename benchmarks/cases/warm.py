"""Shuffled epochs with everything on the disk."""

import math

from benchmarks.cases.labels import LOADERS, NUMPY, TENSORS, label_of
from benchmarks.harness import Harness, Job
from benchmarks.workloads import Workload

RATE = "rows/s"
COMPRESSED_BYTES = 96 * 2**20
TEN_TIMES_BYTES = 2**30


def _targets(small: float, tokens: float, images: float) -> dict[str, float]:
    return {"small": small, "tokens": tokens, "images": images}


# On images NumPy's own take is only about four times the best peer, so a share of that limit is the real target.
OVER_BEST_PEER = _targets(15, 5, 2)
STOCK_OF_NUMPY = {"images": 70}
OVER_TENSORS = _targets(4, 1.5, 0.9)
OF_NUMPY = _targets(25, 50, 70)
OVER_TENSORS_WITH_WORKERS = _targets(2, 3, 3)


def _ours(bucket: str, loader: str, detail: str = "", workload: Workload | None = None, **options) -> Job:
    label = LOADERS[loader] + (f", {detail}" if detail else "")
    return Job(label, "objds", "epochs:warm", {"bucket": bucket, "loader": loader, **options}, workload)


def _at_most(workload: Workload, size: float) -> Workload:
    return workload.with_rows(min(workload.rows, size / workload.row_bytes))


def no_workers(bench: Harness) -> None:
    def peer_job(peer: str) -> Job:
        bucket = bench.dataset(peer)
        objects = bench.buckets.downloads(bucket, bench.endpoint)
        return Job(label_of(peer), peer, "epochs:warm", {"bucket": bucket, "objects": objects})

    name = bench.workload.name
    stock, own, tensors, numpy = bench.measure(
        RATE,
        *(_ours(bench.dataset("objds"), loader) for loader in LOADERS),
        Job(TENSORS, "limit", "epochs:warm", {"loader": "tensors"}),
        Job(NUMPY, "limit", "epochs:warm", {"loader": "take"}),
    )
    bench.against_best_peer(stock, bench.measure_peers(RATE, peer_job), OVER_BEST_PEER[name])
    bench.target(
        f"{stock.label}: against TensorDataset", stock.median / tensors.median, "≥", OVER_TENSORS[name]
    )
    bench.target(
        f"{own.label}: of the NumPy limit", 100 * own.median / numpy.median, "≥", OF_NUMPY[name], "%"
    )
    if share := STOCK_OF_NUMPY.get(name):
        bench.target(f"{stock.label}: of the NumPy limit", 100 * stock.median / numpy.median, "≥", share, "%")


def two_workers(bench: Harness) -> None:
    *ours, tensors = bench.measure(
        RATE,
        *(_ours(bench.dataset("objds"), loader, workers=2) for loader in LOADERS),
        Job(TENSORS, "limit", "epochs:warm", {"loader": "tensors", "workers": 2}),
    )
    bound = OVER_TENSORS_WITH_WORKERS[bench.workload.name]
    for one in ours:
        bench.target(f"{one.label}: against TensorDataset", one.median / tensors.median, "≥", bound)


def many_shards(bench: Harness) -> None:
    workload = bench.workload
    shard_rows = math.ceil(workload.rows / max(1, 2000 * bench.scale))
    many = bench.write("objds", workload, max_object_size=shard_rows * (workload.row_bytes + 8))
    buckets = {
        "few shards": bench.dataset("objds"),
        f"{math.ceil(workload.rows / shard_rows):,} shards": many,
    }
    found = bench.measure(
        RATE, *(_ours(bucket, loader, detail) for loader in LOADERS for detail, bucket in buckets.items())
    )
    for few, several in zip(found[::2], found[1::2], strict=True):
        bench.target(f"{several.label}: against few", several.median / few.median, "≥", 0.5)


def compressed(bench: Harness) -> None:
    workload = _at_most(bench.workload, COMPRESSED_BYTES * bench.scale)
    jobs = [_ours(bench.write("objds", workload), "stock", "uncompressed", workload)]
    for codec in ("blosc:zstd", "zlib"):
        compressor = {"complib": codec, "complevel": 3}
        alone, together = bench.measure(
            "s",
            *(
                Job(
                    f"objds, writing {codec}, {label}",
                    "objds",
                    "transfer:compress",
                    {"compressor": compressor, "workers": workers},
                    workload,
                )
                for label, workers in (("one worker", 1), ("four workers", 4))
            ),
            at_least=2,
        )
        bench.target(f"{together.label}: against one", alone.median / together.median, "≥", 1.5)
        jobs.append(_ours(bench.write("objds", workload, compressor=compressor), "stock", codec, workload))
    plain, *others = bench.measure(RATE, *jobs)
    for one in others:
        bench.target(f"{one.label}: against uncompressed", one.median / plain.median, "≥", 0.7)


def ten_times(bench: Harness) -> None:
    base = _at_most(bench.workload, TEN_TIMES_BYTES / 10 * bench.scale)
    sizes = {"the rows once": base, "ten times over": base.with_rows(10 * base.rows)}
    once, tenfold = bench.measure(
        RATE, *(_ours(bench.write("objds", size), "objds", label, size) for label, size in sizes.items())
    )
    bench.target("time for a row, against a tenth of the rows", once.median / tenfold.median, "≤", 1.2)
    bench.target("private memory added", (tenfold.memory - once.memory) / 1e6, "≤", 20, " MB")
