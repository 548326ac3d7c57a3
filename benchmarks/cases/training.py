"""Epochs of JPEGs, decoded and cropped at random."""

import os
from functools import partial

from benchmarks import photos
from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job

RATE = "images/s"
FILES = "files and Pillow"
CORES = len(os.sched_getaffinity(0))
WORKER_COUNTS = sorted({CORES, CORES * 3 // 2, CORES * 2})
DECODING_PEERS = ("litdata", "mosaic", "webdataset", "spdl")


def random_crops(bench: Harness) -> None:
    def with_workers(count: int, contender: str) -> Job:
        label = FILES if contender == "limit" else label_of(contender)
        return Job(f"{label}, {count} workers", contender, "training:photos", {"workers": count})

    bench.workload = photos.generate(bench.scratch, int(384 * CORES * bench.scale), 32)
    place = {"bucket": bench.buckets.new()}
    bench.prepare(Job("", "objds", "training:store_photos", place))
    ours, *theirs = bench.measure(
        RATE,
        Job(LOADERS["objds"], "objds", "training:photos", place | {"loader": "objds"}),
        *(with_workers(count, "limit") for count in WORKER_COUNTS),
    )
    for count in WORKER_COUNTS:
        theirs += bench.measure_peers(RATE, partial(with_workers, count), DECODING_PEERS, at_most=3)
    bench.against_best_peer(ours, theirs, 1.5)
