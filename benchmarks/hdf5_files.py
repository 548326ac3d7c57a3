"""HDF5 files of images, each in a gzip chunk. As in a `Workload`, a row is an array and its own number."""

import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from benchmarks.workloads import Workload

FILES, ROWS, SHAPE, BATCH = 4, 10_240, (128, 128, 3), 32
_DISTINCT_ROWS = 251


@dataclass(frozen=True)
class Hdf5Files(Workload):
    @property
    def file_rows(self) -> int:
        return self.rows // FILES

    def files(self) -> Iterator[memoryview]:
        packed = [zlib.compress(row, 4) for row in self.values]
        for numbers in np.arange(self.rows).reshape(FILES, -1):
            with h5py.File(memory := io.BytesIO(), "w") as file:
                values = file.create_dataset(
                    "values", (len(numbers), *SHAPE), self.dtype, chunks=(1, *SHAPE), compression="gzip"
                )
                for row, number in enumerate(numbers):
                    values.id.write_direct_chunk((row, 0, 0, 0), packed[number % _DISTINCT_ROWS])
                file["number"] = numbers
            yield memory.getbuffer()


def generate(scale: float, folder: Path) -> Hdf5Files:
    """Random walks along each line, which gzip shrinks about as much as photos."""
    steps = np.random.default_rng(0).integers(-3, 4, (_DISTINCT_ROWS, *SHAPE))
    np.save(source := folder / "gzip.npy", (128 + steps.cumsum(axis=2)).astype("uint8"))
    return Hdf5Files("gzip", max(BATCH, int(ROWS * scale) // FILES) * FILES, SHAPE, "uint8", BATCH, source)
