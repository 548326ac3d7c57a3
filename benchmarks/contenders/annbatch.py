"""annbatch as its manual has it, in a Python of its own: `python -m benchmarks.contenders.annbatch FOLDER BATCH RUN`.

It first makes its own shuffled copy of the files, and reads RUN neighbouring rows of that at a time. For each line of
input it prints the seconds of an epoch.
"""

import sys
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import anndata as ad
import numpy as np
import zarr
from annbatch import DatasetCollection, Loader

PRELOADED_ROWS = 8192


def _only_counts(group):
    return ad.AnnData(X=ad.io.sparse_dataset(group["X"]))


def _loader(folder, batch, run):
    warnings.simplefilter("ignore")
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    is_new = not (path := folder / "collection.zarr").exists()
    collection = DatasetCollection(path)
    if is_new:
        collection.add_adatas(adata_paths=sorted((folder / "sources").glob("*.h5ad")))
    options = {"chunk_size": run, "preload_nchunks": PRELOADED_ROWS // run, "shuffle": True, "to": None}
    return Loader(batch_size=batch, **options).use_collection(collection, load_adata=_only_counts)


def main(folder, batch, run):
    with redirect_stdout(sys.stderr):
        loader = _loader(Path(folder), int(batch), int(run))
    for _ in sys.stdin:
        start = time.perf_counter()
        numbers = np.sort(np.concatenate([one["X"].data[one["X"].indptr[:-1]] for one in loader]))
        seconds = time.perf_counter() - start
        if not np.array_equal(numbers - 1, np.arange(loader.n_obs)):
            sys.exit("An epoch gave other rows.")
        print(seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
