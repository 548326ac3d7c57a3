"""Jobs that write weather and cells with their own libraries, link them, and read them.

Each row's first value is its number, so that an epoch can be checked.
"""

import os
import time
import warnings

import numpy as np

from benchmarks.contenders import module_of
from benchmarks.workloads import WrongRows

GRID = {"level": 4, "lat": 121, "lon": 240}
GENES, ENTRIES = 20_000, 1_000
FILES = 4
SOURCES = {"zarr": "sources/weather.zarr", "netcdf": "sources", "cells": "sources"}
COLUMNS = {"zarr": ["t", "z"], "netcdf": ["t", "z"], "cells": ["X"]}
BATCH = {"zarr": 8, "netcdf": 8, "cells": 256}


def _weather(rows):
    import xarray as xr

    draw, fields = np.random.default_rng(0), {}
    for name in ("t", "z"):
        values = 270 + draw.standard_normal((rows, *GRID.values()), "float32").cumsum(axis=-1)
        values[:, 0, 0, 0] = np.arange(rows)
        fields[name] = (("time", *GRID), values)
    times = xr.date_range("2019-01-01", periods=rows, freq="6h")
    return xr.Dataset(fields, {"time": times, **{name: np.arange(size) for name, size in GRID.items()}})


def _write_zarr(folder, rows):
    encoding = {name: {"chunks": (1, *GRID.values())} for name in ("t", "z")}
    _weather(rows).to_zarr(folder / "weather.zarr", zarr_format=2, encoding=encoding)


def _write_netcdf(folder, rows):
    data, settings = _weather(rows), {"zlib": True, "complevel": 1, "chunksizes": (1, *GRID.values())}
    for number, some in enumerate(np.array_split(np.arange(rows), FILES)):
        for name in data:
            data[[name]].isel(time=some).to_netcdf(folder / f"{name}_{number}.nc", encoding={name: settings})


def _write_cells(folder, rows):
    import anndata
    import pandas as pd
    from scipy import sparse

    draw, step = np.random.default_rng(0), GENES // ENTRIES
    for number, some in enumerate(np.array_split(np.arange(rows), FILES)):
        shape = len(some), ENTRIES
        genes = (np.arange(ENTRIES) * step + draw.integers(0, step, shape)).astype("int32")
        counts = draw.geometric(0.4, shape).astype("float32")
        counts[:, 0] = some + 1
        matrix = sparse.csr_matrix(
            (counts.ravel(), genes.ravel(), np.arange(len(some) + 1) * ENTRIES), (len(some), GENES)
        )
        obs = pd.DataFrame({"type": pd.Categorical((some % 30).astype(str))}, some.astype(str))
        anndata.AnnData(matrix, obs).write_h5ad(folder / f"{number}.h5ad")


def write(setting, kind, rows, bucket):
    """Into the case's folder, and from there into the bucket."""
    from benchmarks.contenders.ours import config_for

    (folder := setting.folder / "sources").mkdir()
    {"zarr": _write_zarr, "netcdf": _write_netcdf, "cells": _write_cells}[kind](folder, rows)
    store = config_for(setting, bucket).root_store()
    for path in filter(os.path.isfile, folder.rglob("*")):
        store.put(path.relative_to(setting.folder).as_posix(), [path.read_bytes()])
    yield {}


def link(setting, kind, rows, bucket):
    import objds
    from benchmarks.contenders.ours import config_for

    objds.link(
        setting.folder / SOURCES[kind], config_for(setting, bucket), dry_run=True
    )  # Loads its packages.
    while True:
        start = time.perf_counter()
        report = objds.link(f"s3://{bucket}/{SOURCES[kind]}", config_for(setting, bucket), refresh=True)
        seconds = time.perf_counter() - start
        if report.rows != rows:
            raise WrongRows(f"{report.rows:,} rows were linked, of {rows:,}.")
        yield {"value": seconds, "seconds": seconds}


def _ours(setting, kind, bucket):
    from benchmarks.contenders.ours import config_for
    from objds.torch import DataLoader, Dataset

    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    dataset = Dataset(
        config_for(setting, bucket), columns=COLUMNS[kind], cache_folder_path=setting.new_folder()
    )
    return DataLoader(dataset, BATCH[kind], shuffle=True)


def _numbers(batch):
    if hasattr(first := batch[0], "indptr"):
        return first.data[first.indptr[:-1]] - 1
    if first.is_sparse_csr:
        return first.values().numpy()[first.crow_indices().numpy()[:-1]] - 1
    if not np.array_equal(first[:, 0, 0, 0], batch[1][:, 0, 0, 0]):
        raise WrongRows("The variables of a batch are of different times.")
    return first[:, 0, 0, 0].numpy().copy()


def _epoch(batches, rows):
    if not np.array_equal(np.sort(np.concatenate(list(map(_numbers, batches)))), np.arange(rows)):
        raise WrongRows(f"An epoch gave other rows than the {rows:,}.")


def cold(setting, kind, rows, bucket, **options):
    """Seconds from opening, with nothing on the disk, to the end of a shuffled epoch."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    while True:
        start = time.perf_counter()
        if setting.contender == "objds":
            _epoch(loader := _ours(setting, kind, bucket), rows)
        else:
            _epoch(
                module_of(setting.contender).shuffled(setting, bucket, SOURCES[kind], BATCH[kind], **options),
                rows,
            )
        seconds = time.perf_counter() - start
        if setting.contender == "objds":
            loader.dataset.close()
        yield {"value": seconds, "seconds": seconds}


def warm_cells(setting, rows, bucket):
    _epoch(loader := _ours(setting, "cells", bucket), rows)
    while True:
        start = time.perf_counter()
        _epoch(loader, rows)
        seconds = time.perf_counter() - start
        yield {"value": rows / seconds, "seconds": seconds}


def backed_cells(setting, rows):
    """AnnData's own matrices on the disk. A batch's rows are sorted, which it reads fastest, and not stacked."""
    import anndata

    matrices = [anndata.read_h5ad(setting.folder / f"sources/{n}.h5ad", backed="r").X for n in range(FILES)]
    starts, draw = np.cumsum([0, *(one.shape[0] for one in matrices)]), np.random.default_rng(0)
    while True:
        start, order = time.perf_counter(), draw.permutation(rows)
        batches = (np.sort(order[at : at + BATCH["cells"]]) for at in range(0, rows, BATCH["cells"]))
        parts = (
            (matrix[some - first],)
            for batch in batches
            for matrix, first, some in zip(
                matrices, starts, np.split(batch, batch.searchsorted(starts[1:])), strict=False
            )
            if len(some)
        )
        _epoch(parts, rows)
        seconds = time.perf_counter() - start
        yield {"value": rows / seconds, "seconds": seconds}


def annbatch_cells(setting, rows, python, run):
    import subprocess

    command = [python, "-m", "benchmarks.contenders.annbatch", setting.folder, str(BATCH["cells"]), str(run)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        try:
            while True:
                print(file=peer.stdin, flush=True)
                seconds = float(peer.stdout.readline())
                yield {"value": rows / seconds, "seconds": seconds}
        finally:
            peer.kill()
