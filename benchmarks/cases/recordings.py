"""Video and speech."""

import subprocess
import sys

from benchmarks.cases.cloud import LINK, SHARD_BYTES
from benchmarks.cases.labels import LOADERS
from benchmarks.cases.training import WORKER_COUNTS
from benchmarks.harness import Harness, Job

VIDEOS, COLD_VIDEOS = 140, 70
CLIP = 16
OURS = LOADERS["objds"]
PEERS = {
    "seeking": "PyAV, opening and seeking",
    "held": "PyAV, held open",
    "torchcodec": "torchcodec, held open",
}


def _stored_videos(bench: Harness, videos: int, gop: int, **options) -> tuple[dict, int]:
    """Options for the jobs, and the bytes of the files."""
    where = {"bucket": bench.buckets.new(), "videos": max(2, int(videos * bench.scale))}
    bench.prepare(Job("", "objds", "recordings:store_videos", where | {"gop": gop} | options))
    return where, sum(path.stat().st_size for path in (bench.scratch / "videos").iterdir())


def _has_torchcodec() -> bool:
    """It needs a release that fits torch's, and FFmpeg's libraries."""
    return not subprocess.run(
        [sys.executable, "-c", "import torchcodec.decoders"], capture_output=True, timeout=120
    ).returncode


def warm(gop: int, length: int, bench: Harness) -> None:
    where, size = _stored_videos(bench, VIDEOS, gop)
    stored = sum(one.size for one in bench.buckets.downloads(where["bucket"], bench.endpoint))
    bench.show("objds: stored bytes against the MP4s'", stored / size)
    options = where | {"length": length, "items": max(8, int((640 if length == 1 else 160) * bench.scale))}
    (ours,) = bench.measure("frames/s", Job(OURS, "objds", "recordings:warm", options))
    theirs = {}
    for peer, label in PEERS.items():
        if peer == "torchcodec" and not _has_torchcodec():
            print("  torchcodec doesn't load here, and is left out.", flush=True)
            continue
        jobs = (
            Job(
                f"{label}, {count} workers",
                "objds",
                "recordings:warm",
                options | {"peer": peer, "workers": count},
            )
            for count in WORKER_COUNTS
        )
        theirs[peer] = max(bench.measure("frames/s", *jobs, at_most=2), key=lambda one: one.median)
    bench.target(f"{OURS}: against {PEERS['seeking']}", ours.speed_over(theirs["seeking"]), "≥", 1.5)
    bench.against_best_peer(ours, list(theirs.values()))


def cold(bench: Harness) -> None:
    where, size = _stored_videos(bench, COLD_VIDEOS, 30, max_object_size=SHARD_BYTES)
    with bench.through_link(LINK):
        options = {"bucket": where["bucket"], "length": CLIP}
        (ours,) = bench.measure("s", Job(OURS, "objds", "recordings:cold", options), at_most=3)
    bench.show(f"{OURS}: bytes fetched against the MP4s'", ours.median_of("bytes") / size)
    limit = max(size / LINK.rate, ours.median_of("again"))
    bench.target(f"{OURS}: time against the slower of link and decoding", ours.median / limit, "≤", 1.25)


def speech(bench: Harness) -> None:
    options = {"bucket": bench.buckets.new()}
    bench.prepare(
        Job("", "objds", "recordings:store_speech", options | {"rows": max(8, int(1500 * bench.scale))})
    )
    ours, *theirs = bench.measure(
        "seconds/s",
        Job(OURS, "objds", "recordings:speech", options),
        *(
            Job(
                f"datasets and soundfile, {count} workers",
                "objds",
                "recordings:speech",
                options | {"workers": count},
            )
            for count in WORKER_COUNTS
        ),
        at_most=3,
    )
    bench.against_best_peer(ours, theirs, 1)
    bench.show(f"{OURS}: padding", ours.median_of("padding"), "%")
