"""Telling a row from a batch."""

import numpy as np
import pytest

from objds import DataAttribute
from objds.errors import DataError
from objds.write.ingest.results import to_batch


def rows_in(value, kind, shape, batched=None, itemsize=0):
    return to_batch({"x": value}, (DataAttribute("x", kind, shape, itemsize),), batched, False).rows


@pytest.mark.parametrize(
    ("value", "kind", "shape", "rows"),
    [
        (5, "int64", (), 1),
        ([5], "int64", (), 1),
        ([5, 6], "int64", (), 2),
        ([], "int64", (), 0),
        (5, "int64", (1,), 1),
        ([5, 6, 7], "int64", (1,), 3),
        (np.zeros((3, 3)), "float64", (3, 3), 1),
        (np.zeros((3, 3)), "float64", (3,), 3),
        (np.zeros((4, 9)), "float64", (3, 3), 4),
        ([1, 2, 3], "int32", (None,), 1),
        ([[], [1, 2]], "int32", (None,), 2),
        (np.empty(0, "int32"), "int32", (None,), 1),
        (np.array([np.arange(2), np.arange(3)], object), "int32", (None,), 2),
        (np.zeros((2, 3)), "float64", (None, 3), 1),
        ([np.zeros((0, 3)), np.zeros((2, 3))], "float64", (None, 3), 2),
        (np.zeros((0, 3)), "float64", (None, 3), 1),
        ("abc", "str", (), 1),
        (np.array(["a", "b"]), "str", (), 2),
        (b"abc", "bytes", (), 1),
        ([b"a", b""], "bytes", (), 2),
        ({"a": [1, 2]}, "json", (), 1),
        (None, "json", (), 1),
    ],
)
def test_shapes_decide(value, kind, shape, rows):
    assert rows_in(value, kind, shape) == rows


def test_fixed_strings():
    assert rows_in("ab", "string", (), itemsize=4) == 1
    assert rows_in(["ab", "c"], "string", (), itemsize=4) == 2


@pytest.mark.parametrize(
    ("value", "kind", "shape", "as_batch"),
    [([1, 2], "json", (), 2), ([], "int32", (None,), 0)],
)
def test_what_could_be_either_is_refused_until_the_user_says(value, kind, shape, as_batch):
    with pytest.raises(DataError, match="could be one row or a batch"):
        rows_in(value, kind, shape)
    assert rows_in(value, kind, shape, batched=False) == 1
    assert rows_in(value, kind, shape, batched=True) == as_batch


def test_another_attribute_settles_it_or_contradicts_it():
    schema = DataAttribute("n", "int64", ()), DataAttribute("j", "json", ())
    assert to_batch({"n": 1, "j": [1, 2]}, schema, None, False).rows == 1
    assert to_batch({"n": [1, 2], "j": [1, 2]}, schema, None, False).rows == 2
    with pytest.raises(DataError, match="'j' is shaped like one row, and 'n' like a batch"):
        to_batch({"n": [1, 2], "j": {}}, schema, None, False)


def test_a_wrong_shape_is_refused():
    with pytest.raises(DataError, match="declared shape"):
        rows_in(np.zeros((5, 4)), "float64", (3,))
