"""Training from tars, .npy files and Megatron's token files where they lie, over the cloud-like link."""

from benchmarks.cases.cloud import LINK, SHARD_BYTES, TOTAL_BYTES
from benchmarks.cases.labels import LOADERS, label_of
from benchmarks.harness import Harness, Job

WEBDATASET_WORKERS = (8, 16, 32)


def linked(kind: str, bench: Harness) -> None:
    workload = bench.workload.with_rows(TOTAL_BYTES * bench.scale / bench.workload.row_bytes)
    place, download = {"bucket": bench.buckets.new()}, workload.total_bytes / LINK.rate
    bench.prepare(Job("", "objds", "corpora:upload", {**place, "kind": kind}, workload))
    with bench.through_link(LINK):
        objects, theirs = bench.buckets.downloads(place["bucket"], bench.endpoint), []
        linking, cold = bench.measure(
            "s",
            Job(
                "objds link",
                "objds",
                "corpora:link_files",
                {**place, "max_object_size": SHARD_BYTES},
                workload,
            ),
            Job(f"{LOADERS['objds']}, cold", "objds", "corpora:cold", {**place, "kind": kind}, workload),
            at_least=1,
        )
        for workers in WEBDATASET_WORKERS if kind == "tars" else ():
            options = {**place, "objects": objects, "workers": workers, "limit": 3 * download}
            job = Job(
                f"{label_of('webdataset')}, {workers} workers", "webdataset", "epochs:cold", options, workload
            )
            theirs += bench.measure_peers("s", lambda _, job=job: job, among=["webdataset"])
    bench.show("linking: time against one download", linking.median / download)
    bench.target("cold epoch: of the link", 100 * download / cold.median, "≥", 75, "%")
    bench.against_best_peer(cold, theirs, 1)
