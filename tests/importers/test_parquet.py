import json
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from objds.errors import DataError, MissingExtraError, SchemaError
from tests.importers.helpers import assert_same, encoded_image, stored_json


@pytest.fixture
def save(tmp_path):
    def run(columns, name="a.parquet", **options):
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=2, **options)
        return tmp_path / name

    return run


def test_flat_columns(save, imported, config):
    numbers = {name: np.array([1, 0, 1], name) for name in ("bool", "int8", "uint64", "float16", "float64")}
    plain = {"text": ["a", "", "☃\0"], "raw": [b"\xff", b"", b"\0"]}
    path = save(
        {
            **numbers,
            **plain,
            "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
            "price": [Decimal("1.10"), Decimal("0.00"), Decimal("-2.00")],
            "when": pa.array([1, 2, 2**60], pa.timestamp("ns", "UTC")),
            "day": pa.array([1, 2, 3], pa.date32()),
        }
    )
    converted = {
        "kind": ["x", "y", "x"],
        "price": ["1.10", "0.00", "-2.00"],
        "when": np.array([1, 2, 2**60]),
        "day": np.int32([1, 2, 3]),
    }
    assert_same(imported(path), numbers | plain | converted)
    assert stored_json(config, "import.json")["meanings"]["when"] == {"time": "timestamp[ns, tz=UTC]"}


def test_lists_and_structs(save, imported):
    tensors = np.arange(12.0).reshape(3, 2, 2)
    as_json = {"words": [["a"], [], None], "uneven": [[[1], [2, 3]], [], [[]]], "boxes": [[{"x": 1}], [], []]}
    path = save(
        {
            "tokens": pa.array([[1, 2], [], [3]], pa.large_list(pa.int16())),
            "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "points": pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int64(), 2))),
            "grid": [[[1, 2, 3]], [[4], [5]], []],
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            "s": [{"a": n, "in": {"b": str(n)}} for n in range(3)],
            "map": pa.array([{"k": 1}, {}, None], pa.map_(pa.string(), pa.int8())),
            **as_json,
        }
    )
    found = imported(path)
    for name, values in (as_json | {"map": [{"k": 1}, {}, None]}).items():
        assert list(map(json.loads, found.pop(name))) == values
    expected = {
        "tokens": [np.int16([1, 2]), np.int16([]), np.int16([3])],
        "pair": np.float32([[1, 2], [3, 4], [5, 6]]),
        "points": [np.array([[1, 2]]), np.empty((0, 2), "int64"), np.array([[3, 4], [5, 6]])],
        "grid": [np.array([[1, 2, 3]]), np.array([[4], [5]]), np.empty((0, 0), "int64")],
        "tensor": tensors,
        "s/a": np.arange(3),
        "s/in/b": ["0", "1", "2"],
    }
    assert_same(found, expected)


@pytest.mark.parametrize("statistics", [True, False])
def test_nulls_are_refused_or_masked(save, imported, refused, statistics):
    columns = {
        "n": [1, 2, None],
        "s": [{"t": "a"}, {"t": ""}, None],
        "v": [[1], [], None],
        "f": [1.0, 2.0, None],
    }
    path = save(columns, write_statistics=statistics)
    for name in ("n", "s/t", "v"):
        refused(DataError, f"nulls in .'{name}'.*--mask {name}", path, select=name)
    valid = np.array([True, True, False])
    expected = {
        "n": np.array([1, 2, 0]),
        "s/t": ["a", "", ""],
        "v": [np.array([1]), np.int64([]), np.int64([])],
        "f": np.array([1, 2, np.nan]),
        **{f"{name}_valid": valid for name in ("n", "s/t", "v")},
    }
    assert_same(imported(path, mask=["n", "s", "v"]), expected)
    assert any("Nulls in 'f' become NaN" in note for note in imported.report.notes)
    assert imported(path, select="n", types={"n": "json"})["n"] == [b"1", b"2", b"null"]


def test_lists_that_no_array_holds_need_json(save, refused, imported):
    refused(DataError, "nulls inside its lists.*--type v=json", save({"v": [[1, None]]}))
    path = save({"v": [[[1]]] * 100 + [[[1], [2, 3]]]})
    refused(DataError, "differ in length.*--type v=json", path)
    assert imported(path, types={"v": "json"})["v"][-1] == b"[[1],[2,3]]"


def test_partition_columns_are_kept(tmp_path, imported):
    table = pa.table({"x": [1, 2, 3], "year": [9, 10, 10], "site": ["a b", "007", "007"]})
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=["year", "site"])
    expected = {"x": np.array([1, 2, 3]), "year": np.array([9, 10, 10]), "site": ["a b", "007", "007"]}
    assert_same(imported(tmp_path / "in"), expected)


def test_files_must_agree_on_the_unit_of_time(save, refused):
    paths = [save({"t": pa.array([1], pa.timestamp(unit))}, f"{unit}.parquet") for unit in ("ms", "us")]
    refused(SchemaError, r"timestamp\[ms\].*timestamp\[us\]", paths)


def test_images_come_from_bytes_and_never_from_paths(save, tmp_path, imported, refused):
    (tmp_path / "a.png").write_bytes(encoded_image(1))
    path = save({"image": [{"bytes": encoded_image(2), "path": str(tmp_path / "a.png")}]})
    refused(DataError, "not an image", path, types={"image/path": "image"})
    assert imported(path, types={"image/bytes": "image"})["image/bytes"] == [encoded_image(2)]


def test_without_pyarrow(save, refused, monkeypatch):
    path = save({"x": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    refused(MissingExtraError, r"objds\[parquet\]", path)
