"""export_log: all that a log's reads would give, as one ordinary HDF5 or .npz file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from objds.config import DataConfig
from objds.errors import ConfigError, DataError
from objds.samplelog.catalog import Catalog
from objds.samplelog.records import Records
from objds.samplelog.saves import EVAL, TRAIN
from objds.samplelog.stored import schema_of
from objds.schema import parse_schema
from objds.store import DEFAULT_TIMEOUT
from objds.store.new_file import new_file

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".npz")
_SIZES = ("batch_size", "n_samples_per_epoch", "n_batches_per_epoch")
_SHARDS_AT_ONCE_BYTES = 2**28


def export_log(
    config: DataConfig,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> int:
    """Write a log to `path`, which appears whole or not at all. Returns the number of rows."""
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ConfigError(
            f"A log is exported to a local file that ends in {', '.join(_SUFFIXES)}, not {str(path)!r}."
        )
    with new_file(path, overwrite) as temporary:
        catalog = Catalog.of(config, timeout)
        spool = _Spool(temporary.parent)
        rows = sum(_spool_part(catalog, part, spool) for part in (TRAIN, EVAL))
        sizes = {name: np.array(getattr(catalog.epoch_sizes, name)) for name in _SIZES}
        with open(temporary, "w+b") as file:
            write = np.savez if suffix == ".npz" else _write_hdf5
            write(file, **sizes, **spool.arrays())  # type: ignore[arg-type]
    return rows


class _Spool:
    """Arrays that grow on disk, since a log may be larger than memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._forms: dict[str, tuple[Path, np.dtype[Any], tuple[int, ...]]] = {}
        self._rows: dict[str, int] = {}

    def append(self, name: str, values: np.ndarray) -> None:
        form = values.dtype, values.shape[1:]
        path, *first_form = self._forms.setdefault(name, (self._folder / str(len(self._forms)), *form))
        if tuple(first_form) != form:
            raise DataError(f"Writers disagreed on the type or shape of {name!r}, so it can't be one array.")
        with open(path, "ab") as file:
            file.write(values.tobytes())
        self._rows[name] = self._rows.get(name, 0) + len(values)

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            name: np.memmap(path, dtype, "r", shape=(self._rows[name], *shape))
            if path.stat().st_size
            else np.empty((self._rows[name], *shape), dtype)
            for name, (path, dtype, shape) in self._forms.items()
        }


def _spool_part(catalog: Catalog, part: str, spool: _Spool) -> int:
    parse_schema(schema_of(list(catalog.columns[part].values())))  # Racing writers may have made names clash.
    total = 0
    for steps in _stretches(catalog, part):
        records = Records(part, catalog.saves(part, steps), catalog.load)
        records.load(records.names)
        step_of = records.for_each_row([piece.step for piece in records.pieces])
        rank_of = records.for_each_row([piece.rank for piece in records.pieces], np.int32)
        for name in records.names:
            rows = records.having([name])
            values = records.values(catalog.columns[part][name], rows)
            # Neither format has bfloat16, and float32 holds it exactly.
            spool.append(f"{part}/{name}", values.astype(np.float32) if values.dtype.kind == "V" else values)
            spool.append(f"{part}_step/{name}", step_of[rows])
            spool.append(f"{part}_rank/{name}", rank_of[rows])
        total += len(records.order)
    return total


def _stretches(catalog: Catalog, part: str) -> Iterator[range]:
    """All steps, as ranges whose values fit in memory. Ranges are cut where shards begin."""
    shards = sorted(
        (one for one in catalog.shards if one.source.part == part), key=lambda one: one.first_step
    )
    start = size = 0
    for shard in shards:
        if size > _SHARDS_AT_ONCE_BYTES and shard.first_step > start:
            yield range(start, shard.first_step)
            start, size = shard.first_step, 0
        size += shard.entry.values_size
    if shards:
        yield range(start, max(shard.last_step for shard in shards) + 1)


def _write_hdf5(file: Any, **arrays: np.ndarray) -> None:
    import h5py

    with h5py.File(file, "w") as hdf5:
        for name, values in arrays.items():
            hdf5.create_dataset(name, data=values)
