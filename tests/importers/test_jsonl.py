import gzip
import json

import pandas as pd
import pyarrow as pa
import pytest

from objds import import_data
from objds.errors import DataError
from tests.importers.helpers import values_of

RECORDS = [
    {"n": 1, "text": "é\u2028\n", "day": "2024-01-02", "v": [1, 2], "in": {"ok": True}, "tags": ["a"]},
    {"in": {"ok": False}, "n": -2, "text": "", "day": "2024-01-03", "v": [], "tags": []},
]
ROWS = {
    "n": [1, -2],
    "text": ["é\u2028\n", ""],
    "day": ["2024-01-02", "2024-01-03"],
    "v": [[1, 2], []],
    "in/ok": [True, False],
    "tags": [["a"], []],
}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture(autouse=True, params=[2**17, 1], ids=["one block", "a block a line"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr("objds.importers.formats.jsonl.parts._SAMPLE_BYTES", request.param)
    monkeypatch.setattr("objds.importers.formats.jsonl.parts._BLOCK_BYTES", request.param)
    monkeypatch.setattr("objds.importers.formats.jsonl.parts._START_LETTERS", 4)
    monkeypatch.setattr("objds.importers.formats.jsonl.documents._READ_LETTERS", request.param)


def test_files_as_people_save_them(write, values):
    clean = lines(RECORDS)
    for name, contents in {
        "a.jsonl": clean,
        "windows.json": "\ufeff\r\n" + clean.replace("}\n", "}\r\n \r\n"),
        "open.ndjson": clean[:-1],
        "a.jsonl.gz": gzip.compress(clean.encode()),
        "a.jsonl.zst": pa.compress(clean.encode(), "zstd", asbytes=True),
    }.items():
        assert values(write(name, contents)) == ROWS, name
    assert values(write("a.txt", clean.encode("utf-16")), format="jsonl", encoding="utf-16") == ROWS


@pytest.mark.parametrize(
    ("column", "type_name"),
    [
        ([1, 2, 0.5], "float64"),
        ([None, None, 0.5], "float64"),
        ([0.5, 1, float("inf")], "float64"),
        ([1, 2, 2**64 - 1], "uint64"),
        ([0.5, 1.5, 2**70], "json"),
        ([1, 2, "3"], "json"),
        ([1, 2, True], "json"),
        ([[], [], [1]], "int64"),
        ([[{"a": 1}], [], [{"b": 0.5}, {"a": None}]], "json"),
        ([{}, {}, {}], "json"),
    ],
)
def test_a_late_value_decides_the_type_and_none_changes(write, values, config, column, type_name):
    path = write("a.jsonl", lines({"x": value} for value in column))
    assert values(path) == {"x": column} and values.types == {"x": type_name}
    assert (values.report.rows, import_data(path, config, dry_run=True).rows) == (3, 3)


def test_a_key_that_comes_late_or_in_one_file(write, advised, refused):
    paths = [
        write("a.jsonl", lines([{"a": 1}] * 2)),
        write("b.jsonl", "\n" + lines([{"a": 2}, {"a": 3, "b": "x"}])),
    ]
    refused(DataError, r"b.jsonl has nulls in \['b'\], first at line 2", paths[1])
    assert advised("--mask b", *paths) == {
        "a": [1, 1, 2, 3],
        "b": ["", "", "", "x"],
        "b_valid": [False] * 3 + [True],
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1', "not one whole JSON object"),
        (b"{'a': 1}", "not one whole JSON object"),
        (b"[1]", "holds a JSON list"),
        (b"null", "holds a JSON"),
        (b'{"a": 1, "a": 2}', "the key 'a' twice"),
        (b'{"a": 1, "s": "\\ud800"}', "surrogate.*--skip s"),
        (b'{"a": ' + b"[" * 10**5, "nested too deep"),
        (b'{"new": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested too deep"),
        (b'{"new": ' + b'[{"k": ' * 10**5 + b"1" + b"}]" * 10**5 + b"}", "nested too deep"),
        (b" null", "holds a JSON"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named(write, refused, line, cause):
    good = b'{"a": 1, "s": ""}\r\n'
    refused(
        DataError, f"a.jsonl, line 4: .*{cause}", write("a.jsonl", good * 2 + b"\n" + line + b"\n" + good)
    )


@pytest.mark.parametrize("indent", [None, 2])
def test_arrays_and_objects_that_span_lines(write, values, indent):
    assert (
        values(write("a.json", "\ufeff" + json.dumps(RECORDS, indent=indent).replace("\n", "\r\n"))) == ROWS
    )
    assert values(write("a.json", "\n".join(json.dumps(one, indent=indent) for one in RECORDS))) == ROWS
    assert (
        values(write("in/a.json.gz", gzip.compress(json.dumps(RECORDS).encode())).parent, format="json")
        == ROWS
    )


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ('{"a": 2}', "line 3: it is cut short"),
        ('{"a": "2', "line 3: .*cut short"),
        ('{"a": 2} {"a": 3}]', "line 3: a comma"),
        ('{"a":\nno}]', "line 4: it is no valid JSON"),
        ("[2]]", "line 3: it holds a JSON list"),
        ('{"a": 2}]\n[]', "line 4: more follows"),
        ('{"a": 1, "a": 2}]', "line 3: .*twice"),
        ("\n{}]", "nulls in .*line 4"),
        ("[" * 10**5, "nested too deep"),
    ],
    ids=range(9),
)
def test_a_bad_item_is_named(write, refused, rest, cause):
    refused(DataError, cause, write("a.json", '[\n{"a": 1},\n' + rest))


def test_one_object_may_be_a_table(tmp_path, refused, values, advised, write):
    frame = pd.DataFrame(columns := {"a": [1, 2], "b": ["x", "y"]})
    for orient in ("columns", "index", "split", "table"):
        for indent in (0, 2):
            frame.to_json(tmp_path / "a.json", orient=orient, indent=indent)
            refused(DataError, 'one row or a whole table.*orient="records"', tmp_path / "a.json")
    frame.to_json(tmp_path / "a.json", orient="records")
    assert values(tmp_path / "a.json") == columns
    refused(DataError, "whole table", write("a.jsonl", frame.to_json()))
    assert advised("--from jsonl", write("a.json", '{"v": [1, 2]}')) == {"v": [[1, 2]]}


def test_bytes_that_are_no_text(write, refused):
    for before in (0, 2000):
        refused(DataError, "not UTF-8", write("a.jsonl", b'{"s": "a"}\n' * before + b'{"s": "\xe9"}'))


def test_an_append_takes_the_stored_types(write, values, config):
    values(write("a.jsonl", lines([{"f": 0.5, "j": 1}, {"f": 1, "j": "a"}])))
    import_data(write("b.jsonl", lines([{"f": 2, "j": 3}])), config)
    assert values_of(config) == {"f": [0.5, 1, 2], "j": [1, "a", 3]}


def test_long_lines(write, values):
    texts = ["x" * 2**20, "", "y" * 2**19]
    assert values(write("a.jsonl", lines({"t": text} for text in texts))) == {"t": texts}
