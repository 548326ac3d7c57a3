"""Sizes that a limit allows, or refuses, cost no memory."""

import mmap
import resource
import sys

import numpy as np
import psutil
import pytest
import torch

import objds
from objds import DataConfig, DataSaver, Reader
from objds.errors import DataError
from objds.write import packer
from tests.support.children import Child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")

HUGE = 2**32 + 1


def allow_two_more_gigabytes():
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9, -1))


def untouched_memory():
    return memoryview(mmap.mmap(-1, HUGE, access=mmap.ACCESS_READ))


def sparse_file(folder):
    with open(folder / "huge.png", "wb") as file:
        file.truncate(HUGE)
    return folder / "huge.png"


@pytest.mark.parametrize(
    ("kind", "shape", "make"),
    [
        ("uint8", (None,), lambda _: np.broadcast_to(np.uint8(1), HUGE)),
        ("float64", (None,), lambda _: np.broadcast_to(np.uint8(1), 2**30)),
        ("uint8", (None, None), lambda _: [np.zeros(2**20, np.uint8)] * 5000),
        ("float32", (None,), lambda _: torch.ones(1).expand(HUGE)),
        ("int64", (None,), lambda _: range(10**10)),
        ("int64", (None,), lambda _: range(10**20)),
        ("uint8", (3,), lambda _: np.broadcast_to(np.uint8(1), HUGE)),
        ("json", (), lambda _: {"a": np.broadcast_to(np.uint8(1), HUGE)}),
        ("bytes", (), lambda _: untouched_memory()),
        ("image", (), lambda _: untouched_memory()),
        ("image", (), sparse_file),
    ],
)
def test_a_value_over_the_limit_is_refused_before_it_is_copied(folder_location, tmp_path, kind, shape, make):
    config = DataConfig(**folder_location, dataset_name="d", attributes=[("x", kind, shape)])

    def save():
        value = make(tmp_path)
        allow_two_more_gigabytes()
        with DataSaver(config) as saver:
            try:
                saver.append({"x": value})
            except DataError as error:
                return str(error)

    assert "'x', row 0 of the batch: one value can take 4,294,967,296 bytes" in Child(save).result()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_tensor_that_has_no_one_size_is_refused(folder_location, layout):
    config = DataConfig(**folder_location, dataset_name="d", attributes=[("x", "float32", (None,))])
    with pytest.raises(DataError, match="nested"), DataSaver(config) as saver:
        saver.append({"x": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout)})


@pytest.mark.parametrize(("kind", "value"), [("int64", 7), ("str", "seven")])
def test_one_tiny_row_needs_no_room_for_the_largest_shard(folder_location, kind, value):
    attributes = [("x", kind, ())]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes, max_object_size="4GiB")

    def save():
        allow_two_more_gigabytes()
        with DataSaver(config) as saver:
            saver.append({"x": value})
        objds.ingest(lambda _: {"x": value}, range(2), config, workers=2)

    Child(save).result()
    assert list(Reader(config)[:]["x"]) == [value] * 3


def test_rows_survive_the_growth_of_their_shard(folder_location, monkeypatch):
    monkeypatch.setattr(packer, "_FIRST_BYTES", 100)
    attributes = [("n", "int64", ()), ("grid", "int16", (None, None))]
    config = DataConfig(**folder_location, dataset_name="d", attributes=attributes, max_object_size=5000)
    grids = [np.full((1 + n % 3, 2), n) for n in range(300)]
    with DataSaver(config) as saver:
        for part in np.split(np.arange(300), [1, 3, 4, 7, 40, 41, 200]):
            saver({"n": part, "grid": [grids[n] for n in part]})
    rows = Reader(config)[:]
    assert rows["n"].tolist() == list(range(300))
    assert [grid.tolist() for grid in rows["grid"]] == [grid.tolist() for grid in grids]
