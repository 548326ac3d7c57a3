"""HDF5 files in three layouts that scientists use. As in a `Workload`, a row is an array and its own number."""

import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np

from benchmarks.workloads import Workload

FILES = 4
STEPS = 64
"""The rows of an episode or a trajectory."""
_DISTINCT_ROWS = 251


@dataclass(frozen=True)
class Layout(Workload):
    """Its name is "gzip", "episodes" or "fields"."""

    @property
    def link_options(self) -> dict:
        return {"episodes": {"logs": "group", "group": "data"}, "fields": {"logs": "axis"}}.get(self.name, {})

    @property
    def file_rows(self) -> int:
        return self.rows // FILES

    def place(self, row: int) -> tuple[int, str, tuple[int, ...]]:
        """The file, the dataset, and the index in that."""
        file, row = divmod(row, self.file_rows)
        if self.name == "episodes":
            return file, f"data/demo_{row // STEPS}/values", (row % STEPS,)
        return file, "values", divmod(row, STEPS) if self.name == "fields" else (row,)

    def files(self) -> Iterator[memoryview]:
        packed = [zlib.compress(row, 4) for row in self.values] if self.name == "gzip" else []
        for numbers in np.arange(self.rows).reshape(FILES, -1):
            with h5py.File(memory := io.BytesIO(), "w") as file:
                if self.name == "gzip":
                    self._write_chunks(file, numbers, packed)
                elif self.name == "episodes":
                    self._write_episodes(file, numbers.reshape(-1, STEPS))
                else:
                    file["number"] = numbers = numbers.reshape(-1, STEPS)
                    file["values"], file["time"] = (
                        self.values[numbers % _DISTINCT_ROWS],
                        np.arange(STEPS) / 10,
                    )
            yield memory.getbuffer()

    def _write_chunks(self, file: h5py.File, numbers: np.ndarray, packed: list[bytes]) -> None:
        shape = (len(numbers), *self.shape)
        values = file.create_dataset("values", shape, self.dtype, chunks=(1, *self.shape), compression="gzip")
        for row, number in enumerate(numbers):
            values.id.write_direct_chunk((row, 0, 0, 0), packed[number % _DISTINCT_ROWS])
        file["number"] = numbers

    def _write_episodes(self, file: h5py.File, episodes: np.ndarray) -> None:
        for count, numbers in enumerate(episodes):
            group = file.create_group(f"data/demo_{count}")
            group["values"], group["number"] = self.values[numbers % _DISTINCT_ROWS], numbers
            group["actions"], group["rewards"] = np.zeros((STEPS, 7)), np.zeros(STEPS)


LAYOUTS = {
    "gzip": Layout("gzip", 10_240, (128, 128, 3), "uint8", 32),
    "episodes": Layout("episodes", 15_360, (128, 128, 3), "uint8", 32),
    "fields": Layout("fields", 12_288, (128, 128), "float32", 32),
}


def generate(name: str, scale: float, folder: Path) -> Layout:
    """Random walks along each line, which gzip shrinks about as much as photos."""
    layout = LAYOUTS[name]
    steps = np.random.default_rng(0).integers(-3, 4, (_DISTINCT_ROWS, *layout.shape))
    np.save(source := folder / f"{name}.npy", (128 + steps.cumsum(axis=2)).astype(layout.dtype))
    rows = max(1, int(layout.rows * scale) // (FILES * STEPS)) * FILES * STEPS
    return replace(layout, rows=rows, source=source)
