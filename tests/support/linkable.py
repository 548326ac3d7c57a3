"""A small source in each format that can be linked, but for plain HDF5."""

import numpy as np

from objds import Reader, import_data
from tests.importers.helpers import assert_same, write_tar
from tests.support.lerobot import write_lerobot
from tests.support.megatron import write_corpus

VALUES = np.random.default_rng(0).random((48, 8, 8), "float32")


def _weather():
    import xarray as xr

    fields = {"t": (("time", "lat", "lon"), VALUES), "z": (("time", "lat", "lon"), -VALUES)}
    return xr.Dataset(fields, {"time": xr.date_range("2019", periods=len(VALUES)), "lat": np.arange(8.0)})


def _zarr(folder):
    chunks = {name: {"chunks": (2, 4, 8)} for name in "tz"}
    _weather().to_zarr(folder / "a.zarr", zarr_format=2, encoding=chunks)


def _netcdf(folder):
    for name in "tz":
        _weather()[[name]].to_netcdf(folder / f"{name}.nc")


def _anndata(folder):
    import anndata
    from scipy import sparse

    cells = anndata.AnnData(sparse.csr_matrix(VALUES.reshape(48, -1)))
    cells.write_h5ad(folder / "a.h5ad")
    cells[:, ::-1].copy().write_h5ad(folder / "b.h5ad")


WRITERS = {
    "zarr": _zarr,
    "netcdf": _netcdf,
    "anndata": _anndata,
    "tar": lambda folder: write_tar(
        folder / "a.tar", [(f"{at}.bin", one.tobytes()) for at, one in enumerate(VALUES)]
    ),
    "npy": lambda folder: np.save(folder / "x.npy", VALUES),
    "megatron": lambda folder: write_corpus(folder / "a", (VALUES * 999).reshape(48, 1, -1), "int32"),
    "lerobot": lambda folder: write_lerobot(folder, "3.0"),
}


def write_source(kind, parent):
    (folder := parent / kind).mkdir()
    WRITERS[kind](folder)
    return folder


def assert_as_imported(source, config):
    import_data(source, imported := config.replace(dataset_name=f"imported {config.dataset_name}"))
    with Reader(config, allow_sources=[source]) as ours, Reader(imported) as theirs:
        assert_same(*({name: _dense(one) for name, one in rows[:].items()} for rows in (ours, theirs)))


def _dense(column):
    return column.toarray() if hasattr(column, "toarray") else column
