"""The rows that every contender stores and returns.

A row is an array and an int64, its own number, so that whatever comes back can be checked.
"""

import gzip
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class WrongRows(Exception):
    """A contender returned something other than what was stored."""


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    shape: tuple[int, ...]
    dtype: str
    batch: int
    source: Path | None = None
    """An .npy file of the values. They repeat if it holds fewer than `rows`."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def total_bytes(self) -> int:
        return self.rows * (self.row_bytes + 8)

    @property
    def values(self) -> np.ndarray:
        return _mapped(self.source)

    def with_rows(self, rows: float) -> "Workload":
        return replace(self, rows=max(int(rows), 2 * self.batch))

    def pieces(self, size: int = 2**23) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All values and row numbers, in pieces of about `size` bytes."""
        start, stop, step = 0, self.rows, max(1, size // self.row_bytes)
        while start < stop:
            values = self.values[start % len(self.values) :][: min(step, stop - start)]
            yield values, np.arange(start, start + len(values))
            start += len(values)

    def check(self, values, numbers) -> None:
        """Peers that store rows flat may return them flat."""
        values, numbers = np.asarray(values), np.asarray(numbers).reshape(-1)
        values, source = values.reshape(len(numbers), -1), self.values.reshape(len(self.values), -1)
        # In small parts: freeing large arrays makes the allocator give back pages that the loader reuses.
        step = max(1, 2**16 // self.row_bytes)
        for start in range(0, len(numbers), step):
            part = slice(start, start + step)
            expected = source[numbers[part] % len(source)]
            if values.dtype != expected.dtype or not np.array_equal(values[part], expected):
                raise WrongRows(f"{self.name}: wrong values among the rows {numbers[part]}.")


WORKLOADS = {
    "small": Workload("small", 60_000, (28, 28), "uint8", 256),
    "tokens": Workload("tokens", 50_000, (2048,), "int32", 64),
    "images": Workload("images", 4_000, (3, 224, 224), "uint8", 64),
}


def generate(name: str, scale: float, folder: Path, fashion_mnist: Path) -> Workload:
    workload = WORKLOADS[name].with_rows(WORKLOADS[name].rows * scale)
    shape, random = (workload.rows, *workload.shape), np.random.default_rng(0)
    if name == "small":
        values = _sorted_by_class(fashion_mnist)
        values = values[np.arange(workload.rows) * len(values) // workload.rows]
    else:
        values = random.integers(50_000 if name == "tokens" else 256, size=shape, dtype=workload.dtype)
    np.save(folder / f"{name}.npy", values)
    return replace(workload, source=folder / f"{name}.npy")


def _sorted_by_class(folder: Path) -> np.ndarray:
    def read(name: str, header: int) -> np.ndarray:
        if not (folder / name).exists():
            raise FileNotFoundError(
                f"{folder / name} is missing. Install Debian's dataset-fashion-mnist, or name the folder "
                "that holds it with --fashion-mnist."
            )
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), "uint8", offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images[np.argsort(read("train-labels-idx1-ubyte.gz", 8), kind="stable")]


@cache
def _mapped(path: Path) -> np.ndarray:
    # Mapped, so that it counts as no contender's private memory; copy-on-write, which torch accepts.
    return np.asarray(np.load(path, mmap_mode="c"))
