"""Jobs that link tars, .npy files and Megatron's token files, and read them so."""

import io
import tarfile
import time

import numpy as np

from benchmarks.contenders import module_of
from benchmarks.jobs.epochs import Epochs
from benchmarks.workloads import WrongRows
from tests.support.megatron import write_corpus

FILES = 32


def _tar(folder, number, values, numbers):
    with tarfile.open(folder / f"{number}.tar", "w") as archive:
        for row, key in zip(values, numbers, strict=True):
            np.save(saved := io.BytesIO(), row)
            for ending, data in (("npy", saved.getvalue()), ("cls", b"%d" % key)):
                (member := tarfile.TarInfo(f"{key}.{ending}")).size = len(data)
                archive.addfile(member, io.BytesIO(data))


def _npy(folder, number, values, numbers):
    np.save(folder / f"values_{number}.npy", values)
    np.save(folder / f"number_{number}.npy", numbers)


def _megatron(folder, number, values, numbers):
    """The format has only tokens, so each row begins with its number."""
    write_corpus(folder / str(number), [[row] for row in np.column_stack([numbers, values])], "int32")


WRITERS = {"tars": _tar, "npy": _npy, "megatron": _megatron}
COLUMNS = {"tars": ["npy", "cls"], "npy": ["values", "number"], "megatron": ["tokens"]}


def upload(setting, bucket, kind):
    store, workload = module_of("objds").config_for(setting, bucket).root_store(), setting.workload
    for number, numbers in enumerate(np.array_split(np.arange(workload.rows), FILES)):
        folder = setting.new_folder()
        WRITERS[kind](folder, number, workload.values[numbers % len(workload.values)], numbers)
        for path in folder.iterdir():
            store.put(f"sources/{path.name}", [path.read_bytes()])
            path.unlink()
    yield {}


def link_files(setting, bucket, **options):
    """Seconds until the index is published."""
    from objds import link

    config = module_of("objds").config_for(setting, bucket, **options)
    while True:
        start = time.perf_counter()
        if link(f"s3://{bucket}/sources", config, refresh=True).rows != setting.workload.rows:
            raise WrongRows(f"Other than {setting.workload.rows:,} rows were linked.")
        seconds = time.perf_counter() - start
        yield {"value": seconds, "seconds": seconds}


def cold(setting, bucket, kind):
    """Seconds from opening the dataset, with an empty cache, to the end of its first epoch."""
    while True:
        start = time.perf_counter()
        batches = module_of("objds").cold(setting, bucket, columns=COLUMNS[kind], loader="objds")
        if kind == "megatron":
            batches = ((rows[:, 1:], rows[:, 0]) for rows in (np.stack(tokens) for (tokens,) in batches))
        Epochs(batches, setting.workload).read()
        seconds = time.perf_counter() - start
        del batches
        yield {"value": seconds, "seconds": seconds}
