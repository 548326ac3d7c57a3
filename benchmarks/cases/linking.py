"""Training from HDF5 files where they lie."""

from benchmarks import layouts
from benchmarks.cases.labels import LOADERS
from benchmarks.harness import Harness, Job
from benchmarks.results import Measurement

_COLUMNS = ["values", "number"]
_FSSPEC = {
    "h5py, no cache, 16 workers": {"workers": 16, "cache_type": "none"},
    # Each worker would fetch all of it again, so there is none.
    "h5py, all files in memory": {
        "workers": 0,
        "cache_type": "blockcache",
        "block_size": 2**23,
        "whole": True,
    },
}


def linked(name: str, bench: Harness) -> None:
    layout = bench.workload = layouts.generate(name, bench.scale, bench.scratch)
    place = {"bucket": bench.buckets.new()}
    bench.prepare(Job("", "objds", "linking:upload", place))
    objects = bench.buckets.downloads(place["bucket"], bench.endpoint)
    reading = {**place, "loader": "objds", "columns": _COLUMNS}

    bench.measure(
        "s", Job("objds link --quick", "objds", "linking:link_files", {**place, "quick": True}), at_most=1
    )
    linking, limit, cold = bench.measure(
        "s",
        Job("objds link", "objds", "linking:link_files", place),
        Job("bare download, then inflating", "limit", "in_place:download_and_inflate", {"objects": objects}),
        Job(f"{LOADERS['objds']}, cold", "objds", "epochs:cold", reading),
    )
    bench.target("linking: time against one download", linking.median / limit.median_of("download"), "≤", 1.5)
    share = 100 * linking.median_of("index") / sum(one.size for one in objects)
    bench.target("the index: of the files' size", share, "<", 1, "%")
    bench.target("cold epoch: time against downloading and inflating", cold.median / limit.median, "≤", 1.5)

    native = {**reading, "bucket": bench.write("objds", layout)}
    warm, plain = bench.measure(
        "rows/s",
        Job("linked, warm", "objds", "epochs:warm", reading),
        Job("native, warm", "objds", "epochs:warm", native),
    )
    bench.target("warm epoch: of a native dataset's speed", 100 * warm.median / plain.median, "≥", 90, "%")
    _against_peers(bench, cold, place, objects)


def _against_peers(bench: Harness, ours: Measurement, place: dict, objects: list) -> None:
    def against(label: str, peer: str, options: dict, bound: float) -> None:
        job = Job(label, peer, "in_place:cold", options)
        for theirs in bench.measure_peers("s", lambda _: job, among=(peer,)):
            bench.target(f"cold epoch: speed against {label}", ours.speed_over(theirs), "≥", bound)

    for label, options in _FSSPEC.items():
        keep_all = {"cache_options": {"maxblocks": 2**20}} if options.get("whole") else {}
        against(label, "h5py", {"objects": objects, **options, **keep_all}, 10)
    if "virtualizarr" in bench.peers:
        bench.prepare(Job("", "virtualizarr", "in_place:index", {**place, "objects": objects}))
        against("VirtualiZarr with zarr, 4 workers", "virtualizarr", {**place, "workers": 4}, 2)


def million_chunks(bench: Harness) -> None:
    shards, found = max(10, int(1000 * bench.scale)), []
    for chunk_rows in (1, 32):
        place = {"bucket": bench.buckets.new()}
        bench.prepare(
            Job("", "objds", "linking:link_chunks", {**place, "shards": shards, "chunk_rows": chunk_rows})
        )
        label = f"{shards * 1024 // chunk_rows:,} chunks in {shards:,} shards"
        found += bench.measure(
            "s", Job(label, "objds", "linking:open_chunks", place, new_process=True), at_most=1
        )
    many, few = found
    bench.target("time to open and read a row", many.median, "<", 1, " s")
    more = (many.median_of("growth") - few.median_of("growth")) / 1e6
    bench.target("memory beyond that for a 32nd of the chunks", more, "<", 2, " MB")
