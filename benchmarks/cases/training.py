"""Epochs in which the rows are decoded or transformed."""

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


def _stored_photos(bench: Harness, rows: int, batch: int, tiles: int = 1) -> str:
    bench.workload = photos.generate(bench.scratch, int(rows * bench.scale), batch, tiles)
    bucket = bench.buckets.new()
    bench.prepare(Job("", "objds", "training:store_photos", {"bucket": bucket}))
    return bucket


def _ours(bucket: str, label: str, **options) -> Job:
    return Job(label, "objds", "training:photos", {"bucket": bucket, "loader": "objds"} | options)


def _at_each_count(contender: str, label: str) -> list[Job]:
    return [
        Job(f"{label}, {count} workers", contender, "training:photos", {"workers": count})
        for count in WORKER_COUNTS
    ]


def small_photos(bench: Harness) -> None:
    ours = partial(_ours, _stored_photos(bench, 384 * CORES, 32))
    smooth, rough, _, *files = bench.measure(
        RATE,
        ours(LOADERS["objds"]),
        ours(f"{LOADERS['objds']}, antialias=False", antialias=False),
        ours(f"{LOADERS['stock']}, {CORES} workers", loader="stock", workers=CORES),
        *_at_each_count("limit", FILES),
    )
    best = max(one.median for one in files)
    bench.target(f"{smooth.label}: against {FILES}", smooth.median / best, "≥", 1.5)
    bench.target(f"{rough.label}: against {FILES}", rough.median / best, "≥", 2.2)
    theirs = [
        found
        for turn in range(len(WORKER_COUNTS))
        for found in bench.measure_peers(
            RATE, lambda peer, turn=turn: _at_each_count(peer, label_of(peer))[turn], DECODING_PEERS
        )
    ]
    peers = {one.contender for one in theirs}
    each_at_its_best = [
        max((one for one in theirs if one.contender == peer), key=lambda one: one.median) for peer in peers
    ]
    bench.against_best_peer(smooth, each_at_its_best, 1)


def large_photos(bench: Harness) -> None:
    bucket = _stored_photos(bench, 48 * CORES, 8, tiles=4)
    ours, *files = bench.measure(RATE, _ours(bucket, LOADERS["objds"]), *_at_each_count("limit", FILES))
    bench.target(f"{ours.label}: against {FILES}", ours.median / max(one.median for one in files), "≥", 4)


def batch_transform(bench: Harness) -> None:
    options = {"bucket": bench.dataset("objds")}
    ahead, _, in_loop = bench.measure(
        "rows/s",
        Job("objds, as a batch_transform", "objds", "training:normalised", options | {"in_loop": False}),
        Job(
            "the same with num_threads=0",
            "objds",
            "training:normalised",
            options | {"in_loop": False, "num_threads": 0},
        ),
        Job("objds, in the loop", "objds", "training:normalised", options | {"in_loop": True}),
    )
    bench.target(
        f"{ahead.label}: of the speed in the loop", 100 * ahead.median / in_loop.median, "≥", 90, "%"
    )


def overlap(bench: Harness) -> None:
    options = {"bucket": _stored_photos(bench, 2048 * CORES, 32)}
    (ours,) = bench.measure("%", Job(LOADERS["objds"], "objds", "training:overlapped", options))
    bench.target(f"{ours.label}: time spent waiting", ours.median, "<", 5, "%")


def memory(bench: Harness) -> None:
    bucket = _stored_photos(bench, 512 * CORES, 32)
    for label, workers in (("threads", 0), ("two workers", 2)):
        job = Job(f"objds, {label}", "objds", "training:memory", {"bucket": bucket, "workers": workers})
        (ours,) = bench.measure("MB", job, at_most=1)
        bench.target(f"{ours.label}: memory added over ten epochs", ours.median, "≤", 20, " MB")
