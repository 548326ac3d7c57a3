"""Every column that a predicate gets compares row by row."""

import numpy as np
import pytest

from objds import DataAttribute, Reader
from objds.errors import ConfigError
from tests.support.saving import save_columns

LANGUAGES = ["en", "de", "de", "fr", "en"]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    encoded = [one.encode() for one in LANGUAGES]
    columns = {
        DataAttribute("number", "int64"): np.arange(5),
        DataAttribute("str", "str"): LANGUAGES,
        DataAttribute("bytes", "bytes"): encoded,
        DataAttribute("string", "string", itemsize=4): np.array(encoded),
        DataAttribute("json", "json"): ["en", "de", "de", {"a": 1}, [1, 2, 3, 4, 5]],
        DataAttribute("tokens", "int32", (None,)): [np.arange(one) for one in range(5)],
        DataAttribute("pair", "int32", (2,)): np.arange(10).reshape(5, 2),
    }
    location = {"endpoint": str(tmp_path_factory.mktemp("store"))}
    named = {one.name: values for one, values in columns.items()}
    return Reader(save_columns(location, named, attributes=list(columns)))


def kept(reader, predicate):
    return reader.filter(predicate)[:]["number"].tolist()


@pytest.mark.parametrize("name", ["str", "bytes", "string", "json"])
def test_text_compares_row_by_row(reader, name):
    assert kept(reader, lambda rows: (rows[name] != "de") & (rows["number"] < 4)) == [0, 3]
    assert kept(reader, lambda rows: rows[name] == "de") == [1, 2]


@pytest.mark.parametrize("name", ["str", "bytes", "string"])
@pytest.mark.parametrize("given", [list, set, np.array])
def test_isin_finds_text(reader, name, given):
    assert kept(reader, lambda rows: np.isin(rows[name], given(["de", "fr"]))) == [1, 2, 3]
    assert kept(reader, lambda rows: np.isin(rows[name], given(["de", "fr"]), invert=True)) == [0, 4]


def test_other_values_compare_row_by_row(reader):
    assert kept(reader, lambda rows: np.isin(rows["number"], {1, 3})) == [1, 3]
    assert kept(reader, lambda rows: rows["json"] == [1, 2, 3, 4, 5]) == [4]
    assert kept(reader, lambda rows: rows["json"] == {"a": 1}) == [3]
    assert kept(reader, lambda rows: np.array([2 in one for one in rows["tokens"]])) == [3, 4]
    assert kept(reader, lambda rows: np.array([2 in one for one in rows["pair"]])) == [1]


@pytest.mark.parametrize(
    ("predicate", "cause"),
    [
        (lambda rows: rows["number"] != "cat", "never equal 'cat'"),
        (lambda rows: ~np.isin(rows["number"], ["cat"]), "never equal 'cat'"),
        (lambda rows: rows["str"] != 3, "never equal 3"),
        (lambda rows: rows["str"] != b"de", "never equal b'de'"),
        (lambda rows: ("de" not in rows["str"]) | (rows["number"] > 1), "one answer for all rows"),
        (lambda rows: rows["pair"] > 3, "one bool for each"),
    ],
)
def test_a_question_that_would_be_answered_for_other_values_is_refused(reader, predicate, cause):
    with pytest.raises(ConfigError, match=cause):
        reader.filter(predicate)
