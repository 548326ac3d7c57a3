"""Training from Zarr stores, archives of netCDF and AnnData where they lie."""

from functools import partial

from benchmarks import peers
from benchmarks.cases.cloud import LINK
from benchmarks.harness import Harness, Job

ROWS = {"zarr": 720, "netcdf": 720, "cells": 64_000}
XARRAY_WORKERS = (4, 8, 16)
ANNBATCH_RUNS = (32, 256)


def _written(kind: str, bench: Harness) -> dict:
    place = {"kind": kind, "rows": max(16, int(ROWS[kind] * bench.scale)), "bucket": bench.buckets.new()}
    bench.prepare(Job("", "objds", "science:write", place))
    return place


def cold(kind: str, bench: Harness) -> None:
    place = _written(kind, bench)
    download = sum(one.size for one in bench.buckets.downloads(place["bucket"], bench.endpoint)) / LINK.rate

    def of_xarray(workers: int, peer: str) -> Job:
        return Job(f"xarray with zarr, {workers} workers", peer, "science:cold", place | {"workers": workers})

    with bench.through_link(LINK):
        linking, ours = bench.measure(
            "s",
            Job("objds link", "objds", "science:link", place),
            Job("objds, cold", "objds", "science:cold", place),
            at_least=1,
        )
        theirs = [
            one
            for workers in (XARRAY_WORKERS if kind == "zarr" else ())
            for one in bench.measure_peers("s", partial(of_xarray, workers), ["xarray"])
        ]
    bench.show("linking: time against one download", linking.median / download)
    bench.target("cold epoch: of the link", 100 * download / ours.median, "≥", 75, "%")
    bench.against_best_peer(ours, sorted(theirs, key=lambda one: one.median)[:1], 1)


def warm_cells(bench: Harness) -> None:
    place = _written("cells", bench)
    bench.prepare(Job("", "objds", "science:link", place))
    rows = {"rows": place["rows"]}
    ours, backed = bench.measure(
        "rows/s",
        Job("objds, linked", "objds", "science:warm_cells", rows | {"bucket": place["bucket"]}),
        Job("backed AnnData", "limit", "science:backed_cells", rows),
        at_least=2,
    )
    bench.show("objds: speed against backed AnnData", ours.speed_over(backed))
    if bench.peers and (python := peers.set_up_annbatch()):
        theirs = []
        for run in ANNBATCH_RUNS:
            options = rows | {"python": str(python), "run": run}
            job = Job(f"annbatch, runs of {run} rows", "limit", "science:annbatch_cells", options)
            theirs += bench.measure("rows/s", job, at_least=2)
        bench.against_best_peer(ours, theirs, 1)
