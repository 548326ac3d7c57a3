import enum

import numpy as np
import pytest
import torch

from objds import DataAttribute
from objds.errors import SchemaError
from objds.schema import parse_schema


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (np.uint16, "uint16"),
        (np.dtype(">f4"), "float32"),
        (torch.bfloat16, "bfloat16"),
        (torch.long, "int64"),
        (torch.complex64, "complex64"),
        (bool, "bool"),
        (str, "str"),
        ("S12", "string"),
    ],
)
def test_dtypes_are_accepted_as_names_are(given, name):
    assert DataAttribute("x", given, ()).type == name


def test_one_attribute_or_many_as_objects_or_tuples():
    one = DataAttribute("x", "int8", (3,))
    assert (
        parse_schema(one) == parse_schema(("x", "int8", 3)) == parse_schema([["x", np.int8, [3]]]) == (one,)
    )


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        (("x", "float128x", ()), "unknown type"),
        (("x", object, ()), "unknown type"),
        (("x", "string", ()), "needs itemsize"),
        (("x", "str", (), 4), "itemsize belongs"),
        (("x", "int8", (0,)), "positive integers"),
        (("x", "int8", (2.0,)), "positive integers"),
        (("x", "int8", (2**20, 2**20)), "limit"),
        (("x", "json", (2,)), r"shape \(\)"),
        (("a/../b", "int8", ()), "between slashes"),
        (("a\x1b[2J", "int8", ()), "control"),
        ([("x", "int8", ()), ("x", "int8", ())], "Two attributes"),
        ([("x", "int8", ()), ("x/y", "int8", ())], "both an attribute and the group"),
        ("x", "must be a list"),
    ],
)
def test_bad_attributes_are_refused_with_the_cause(attributes, cause):
    with pytest.raises(SchemaError, match=cause):
        parse_schema(attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {("a", "int8"), ("b", "int8")},
        np.array(3),
        ("a", "int8", {28, 3}),
        ("a", "int8", np.array(3)),
        ("a", "string", (), np.array([3, 4])),
        ("a", "int8", (), np.array([3, 4])),
    ],
)
def test_what_has_no_order_or_is_no_size_is_refused(attributes):
    with pytest.raises(SchemaError):
        parse_schema(attributes)


def test_an_enum_names_an_attribute_by_its_value():
    name = DataAttribute(enum.Enum("Names", {"IMAGE": "image"}, type=str).IMAGE, "int8").name
    assert (type(name), name) == (str, "image")


def test_a_number_type_ignores_itemsize_as_in_matorage():
    assert DataAttribute("x", "float32", 3, itemsize=32) == DataAttribute("x", "float32", 3)
