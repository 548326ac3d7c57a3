"""Training from HDF5 files where they lie."""

from functools import partial

from benchmarks import hdf5_files
from benchmarks.cases.labels import LOADERS
from benchmarks.harness import Harness, Job

_COLUMNS = ["values", "number"]
_FSSPEC = {
    "h5py, no cache, 16 workers": {"workers": 16, "cache_type": "none"},
    # Each worker would fetch all of it again, so there is none.
    "h5py, all files in memory": {
        "workers": 0,
        "cache_type": "blockcache",
        "block_size": 2**23,
        "cache_options": {"maxblocks": 2**20},
        "whole": True,
    },
}


def linked(bench: Harness) -> None:
    bench.workload = hdf5_files.generate(bench.scale, bench.scratch)
    place = {"bucket": bench.buckets.new()}
    bench.prepare(Job("", "objds", "linking:upload", place))
    objects = {"objects": bench.buckets.downloads(place["bucket"], bench.endpoint)}
    _, ours = bench.measure(
        "s",
        Job("objds link", "objds", "linking:link_files", place),
        Job(
            f"{LOADERS['objds']}, cold",
            "objds",
            "epochs:cold",
            place | {"loader": "objds", "columns": _COLUMNS},
        ),
        at_least=2,
    )
    theirs = []
    for label, options in _FSSPEC.items():
        job = partial(Job, label, function="in_place:cold", options=objects | options)
        theirs += bench.measure_peers("s", job, ["h5py"], at_most=1)
    if "virtualizarr" in bench.peers:
        bench.prepare(Job("", "virtualizarr", "in_place:index", place | objects))
        job = Job(
            "VirtualiZarr with zarr, 4 workers", "virtualizarr", "in_place:cold", place | {"workers": 4}
        )
        theirs += bench.measure("s", job, at_most=1)
    bench.against_best_peer(ours, theirs, 1)
