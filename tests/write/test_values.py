"""What the saver accepts, and what it refuses."""

from collections import UserList, deque

import ml_dtypes
import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from objds import DataAttribute, DataConfig, DataSaver, Reader
from objds.errors import DataError
from objds.schema import NUMBER_TYPES
from objds.write.batch import convert_batch


def convert(values, kind, shape=(), itemsize=0, unsafe=False):
    return convert_batch({"x": values}, (DataAttribute("x", kind, shape, itemsize),), unsafe).columns["x"]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (np.array([7], np.int64), "uint8", [7]),
        ([2.0], "int32", [2]),
        ([0.1], "float16", [float(np.float16(0.1))]),
        ([float("inf")], "float32", [float("inf")]),
        ([0, 1], "bool", [False, True]),
        ([3 + 0j], "int8", [3]),
        ([2**64 - 1, 0], "uint64", [2**64 - 1, 0]),
        ([2**53 + 1, 2.0], "int64", [2**53 + 1, 2]),
        ([2**70], "float64", [2.0**70]),
        (np.array([1, 258], ">i4"), "int32", [1, 258]),
        (torch.arange(6.0, requires_grad=True)[::2], "float32", [0, 2, 4]),
        ([torch.tensor(1.0, requires_grad=True), np.float32(2)], "int8", [1, 2]),
        (torch.tensor([1 + 2j]).conj(), "complex64", [1 - 2j]),
        (torch.tensor([1.5], dtype=torch.bfloat16), "float32", [1.5]),
        (torch.tensor([0, 5]).to_sparse(), "uint8", [0, 5]),
    ],
)
def test_casts_that_keep_values(values, kind, expected):
    result = convert(values, kind)
    assert (result.dtype.name, result.tolist()) == (kind, expected)


@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        (300, "uint8"),
        (1.7, "uint8"),
        (-1, "uint64"),
        (2.0**63, "int64"),
        (2**64, "uint64"),
        (10**400, "float64"),
        (float("nan"), "int32"),
        (1e39, "float32"),
        (70000, "float16"),
        (3.4e38, "bfloat16"),
        (2**24 + 1, "float32"),
        (2, "bool"),
        (1j, "float64"),
        (1e39j, "complex64"),
        ("1", "int8"),
        (None, "float32"),
        ([1, 1], "int8"),
    ],
)
def test_lossy_values_name_attribute_and_row(bad, kind):
    with pytest.raises(DataError, match="Attribute 'x', row 2 "):
        convert([0, 1, bad], kind)


def test_masked_values_are_refused():
    with pytest.raises(DataError, match=r"row 1 .*masked"):
        convert(np.ma.array([1, 2], mask=[False, True]), "int8")


def test_unsafe_opts_out():
    assert convert([300, 1], "uint8", unsafe=True).tolist() == [44, 1]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    arrays.arrays(st.sampled_from([kind for kind in NUMBER_TYPES if kind != "bfloat16"]), 1),
    st.sampled_from(NUMBER_TYPES),
)
def test_a_cast_is_accepted_exactly_when_it_keeps_the_value(values, kind):
    with np.errstate(all="ignore"):
        source = values if kind.startswith("complex") else values.real
        forced = source.astype(ml_dtypes.bfloat16 if kind == "bfloat16" else kind).item()
    value = values.item()
    if values.dtype.kind in "fc" and ("float" in kind or "complex" in kind):
        parts = [(value.real, forced.real), (value.imag, forced.imag)]
        kept = all(np.isfinite(after) or not np.isfinite(before) for before, after in parts)
        kept = kept and ("complex" in kind or value.imag == 0)
    else:
        kept = forced == value
    try:
        convert(values, kind)
    except DataError:
        assert not kept
    else:
        assert kept


def test_shapes():
    assert convert([1, 2], "int8", (1,)).shape == (2, 1)
    assert convert(np.zeros((5, 6)), "int8", (2, 3)).shape == (5, 2, 3)
    assert convert([], "int8", (2, 3)).shape == (0, 2, 3)
    with pytest.raises(DataError, match=r"row 0 .*\(3, 2\).*\(2, 3\)"):
        convert(np.zeros((5, 3, 2)), "int8", (2, 3))
    with pytest.raises(DataError, match="use append"):
        convert(3, "int8")


def test_strings_are_never_cut():
    assert convert(["éé", b"\xff"], "string", itemsize=4).tolist() == ["éé".encode(), b"\xff"]
    assert convert(np.array(["ab"]), "string", (1,), itemsize=4).tolist() == [[b"ab"]]
    for bad in ("ééa", b"a\0", 7):
        with pytest.raises(DataError, match="row 1 "):
            convert(["ok", bad], "string", itemsize=4)


def test_a_refused_batch_is_dropped_whole_and_the_saver_goes_on(folder_location):
    config = DataConfig(
        **folder_location, dataset_name="d", attributes=[("a", "int8", ()), ("b", "uint8", ())]
    )
    with DataSaver(config) as saver:
        saver({"a": [1], "b": [1]})
        for batch, cause in [
            ({"a": [2, 2], "b": [2, 300]}, "'b', row 1"),
            ({"a": [2]}, r"missing \['b'\]"),
            ({"a": [2], "b": [2], "c": [2]}, r"unknown \['c'\]"),
            ({"a": [2, 2], "b": [2]}, "'b' has no row 1"),
            ([2, 2], "Expected a dict"),
        ]:
            with pytest.raises(DataError, match=cause):
                saver(batch)
        saver({"a": [3], "b": [3]})
    assert {name: column.tolist() for name, column in Reader(config)[:].items()} == {"a": [1, 3], "b": [1, 3]}


class Frame:
    """Like pandas' DataFrame: an array of its cells, that iterates over its columns' names."""

    def __init__(self, columns, cells):
        self.columns, self._cells = columns, cells

    def __iter__(self):
        return iter(self.columns)

    def __array__(self, dtype=None, copy=None):
        return np.array(self._cells, object)


def test_containers_other_than_lists_keep_their_values():
    assert convert(deque([2**53 + 1, 1.0]), "int64").tolist() == [2**53 + 1, 1]
    assert convert(Frame([0], [[7]]), "int64").tolist() == [7]
    assert convert(pyarrow.array([[1, 2], [3, 4]]), "int8", 2).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("values", "attribute", "cause"),
    [
        (Frame(["name"], [["a"]]), ("str",), "one Frame"),
        (frozenset("ab"), ("str",), "one frozenset"),
        (pyarrow.array([1.0, None]), ("float32",), "row 1.*null"),
        (np.ma.array([["a", "b"]], mask=[[0, 1]]), ("string", 2, 4), "row 0.*masked"),
        ([[np.zeros((2, 2)), np.zeros((2, 3))]], ("string", 2, 4), "row 0.*text"),
        (deque([[1], [1, 2]]), ("int8", 1), "row 1.*shape"),
        (UserList([[1], [1, 2]]), ("int8", 1), "UserList"),
        (torch.zeros(1, dtype=torch.uint8).view(torch.bits8), ("uint8",), "bits8"),
        ([0, 10**5000], ("int64",), "row 1.*bits"),
    ],
    ids=range(9),
)
def test_containers_that_hide_or_lack_values_are_refused(values, attribute, cause):
    with pytest.raises(DataError, match=cause):
        convert(values, *attribute)
