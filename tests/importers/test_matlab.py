"""The files are written here, in the layout that MATLAB's -v7.3 uses."""

import h5py
import numpy as np
import pytest

from objds.errors import DataError
from tests.importers.helpers import assert_same

pytestmark = pytest.mark.usefixtures("small_batches")

CLASSES = {"float64": "double", "float32": "single", "complex128": "double", "bool": "logical"}
X = np.arange(30.0 * 6).reshape(30, 2, 3)


def put(group, name, value):
    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for key, item in value.items():
            put(node, key, item)
    elif isinstance(value, list):
        cells = group.file.require_group("#refs#")
        references = [put(cells, str(len(cells)), item).ref for item in value]
        node, kind = group.create_dataset(name, data=[references], dtype=h5py.ref_dtype), "cell"
    else:
        if isinstance(value, str):
            value = np.array([np.frombuffer(line.encode("utf-16-le"), "<u2") for line in value.split("\n")])
            kind = "char"
        else:
            kind = CLASSES.get(value.dtype.name, value.dtype.name)
        stored = {
            "c": lambda: np.rec.fromarrays([value.real, value.imag], names="real,imag"),
            "b": lambda: value.astype("u1"),
        }
        node = group.create_dataset(
            name,
            data=stored.get(value.dtype.kind, lambda: value)().T if value.size else np.uint64(value.shape),
        )
        if not value.size:
            node.attrs["MATLAB_empty"] = np.uint8(1)
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node


@pytest.fixture
def save(tmp_path):
    def run(**variables):
        with h5py.File(tmp_path / "data.mat", "w", userblock_size=512) as file:
            for name, value in variables.items():
                put(file, name, value)
        with open(tmp_path / "data.mat", "r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file")
        return tmp_path / "data.mat"

    return run


def test_arrays_come_as_matlab_shows_them(save, imported):
    column = np.arange(30, dtype="int32")
    z = X[:, 0] * (1 + 2j)
    path = save(x=X, s={"column": column[:, None], "row": column[None]}, ok=X[:, 0] > 9, z=z)
    assert_same(imported(path), {"x": X, "s/column": column, "s/row": column, "ok": X[:, 0] > 9, "z": z})


def test_rows_may_run_along_the_last_dimension(save, imported):
    images = np.moveaxis(X, 0, -1)
    assert_same(imported(save(x=images, y=np.ones((30, 1)))), {"x": X, "y": np.ones(30)})
    assert any("last dimension" in note for note in imported.report.notes)
    assert_same(imported(save(x=images)), {"x": images})
    assert_same(imported(save(x=images), row_axis="last"), {"x": X})


def test_chars_and_cells(save, imported):
    frames = [np.ones((2, 3), "f4"), np.empty((0, 0)), np.arange(3, dtype="f4")[None]]
    path = save(
        padded="one  \nthree\n😀   ",
        names=["a ", "", "é"],
        frames=frames,
        tokens=[np.int16([[1, 2]]), np.int16([[3], [4], [5]]), np.int16([[6]])],
        scalars=[np.float64([[value]]) for value in (1, 2, 3)],
    )
    expected = {
        "padded": ["one", "three", "😀"],
        "names": ["a ", "", "é"],
        "frames": [frames[0], np.empty((0, 3), "f4"), frames[2]],
        "tokens": [np.int16([1, 2]), np.int16([3, 4, 5]), np.int16([6])],
        "scalars": np.float64([1, 2, 3]),
    }
    assert_same(imported(path), expected)


def test_struct_arrays(save, imported):
    with h5py.File(path := save(trial={"age": [np.float64([[3]]), np.float64([[4]])]}), "a") as file:
        del file["trial/age"].attrs["MATLAB_class"]
    assert_same(imported(path), {"trial/age": np.float64([3, 4])})


def test_what_cant_be_imported_is_named(save, refused, imported):
    path = save(x=X, mixed=["a", np.ones((1, 1))], none=np.empty((0, 0)), when=np.uint32([[1, 2]]), sp={})
    with h5py.File(path, "a") as file:
        file["when"].attrs["MATLAB_class"] = np.bytes_("datetime")
        file["sp"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=3)
    refused(DataError, "'mixed' has cells of 2 types.*'none' is empty.*'sp' is a sparse.*'datetime'", path)
    assert_same(imported(path, select="x"), {"x": X})


def test_older_files_are_refused_with_the_fix(tmp_path, refused):
    (tmp_path / "old.mat").write_bytes(b"MATLAB 5.0 MAT-file".ljust(128))
    refused(DataError, "-v7.3", tmp_path / "old.mat")
