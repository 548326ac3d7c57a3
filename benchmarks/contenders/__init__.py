"""One module for each library. Each has those of these functions that the library can serve:

write(setting, bucket)               store the workload
count(setting, bucket)               how many rows are stored
cold(setting, bucket, objects)       a shuffled loader that starts with nothing on the disk
warm(setting, bucket, objects)       a shuffled loader with everything on the disk
narrowed(setting, bucket, columns, rows)   the batches of a cold epoch of some columns, or of some rows
remote(setting, bucket)              functions that fetch one row, and several, using no disk
orders(setting, rows, shard_rows, batch)   the row numbers of each epoch, in its default shuffle
photos(setting, workers)             a shuffled loader of random crops, from a local copy of the JPEGs
packs(documents, method)             batches of packed sequences, from documents in memory
in_place(setting, ...)               a shuffled loader of HDF5 files where they lie
shuffled(setting, bucket, path, ...)   a shuffled loader of a Zarr store where it lies
add_column, update, delete, column_at   edits, each from opening to the commit, and a look at the result

A loader yields `(values, row numbers)`. `objects` lists the bucket, for those that copy it.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Contender(NamedTuple):
    label: str
    imports: tuple[str, ...]
    """Done before any clock starts. The first is its module here."""


def _contender(label: str, module: str, *others: str) -> Contender:
    return Contender(label, (f"{__name__}.{module}", *others))


CONTENDERS = {
    "objds": _contender("objds", "ours", "h5py", "tables"),
    "limit": _contender("limit", "memory"),
    "litdata": _contender("litdata", "litdata", "obstore"),
    "lance": _contender("Lance", "lance"),
    "mosaic": _contender("mosaicml-streaming", "mosaic", "boto3"),
    "matorage": _contender("matorage", "matorage", "h5py"),
    "webdataset": _contender("webdataset", "webdataset"),
    "spdl": _contender("SPDL", "spdl"),
    "grain": _contender("Grain", "grain"),
    "h5py": _contender("h5py over fsspec", "h5py_fsspec", "fsspec.implementations.http"),
    "virtualizarr": _contender("VirtualiZarr", "virtualizarr"),
    "xarray": _contender("xarray with zarr", "xarray"),
}
STORING_PEERS = ("litdata", "lance", "mosaic", "matorage")
PEERS = (*STORING_PEERS, "webdataset", "spdl", "grain", "h5py", "virtualizarr", "xarray")


def module_of(name: str) -> ModuleType:
    module = importlib.import_module(CONTENDERS[name].imports[0])
    if hasattr(module, "after_fork"):
        module.after_fork()
    return module
