import gzip
import json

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
        (b'{"a": 1, "s": "\xe9"}', "not UTF-8"),
        (b'{"a": 1, "s": "\\ud800"}', "--type s=json"),
        (b'{"a": ' + b"[" * 10**5, "nested too deep"),
        (b'{"new": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested too deep"),
        (b'{"new": ' + b'[{"k": ' * 10**5 + b"1" + b"}]" * 10**5 + b"}", "nested too deep"),
        (b" null", "holds a JSON"),
        (b'{"a": 1, "\xe9": ""}', "not UTF-8"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_named(write, refused, line, cause):
    good = b'{"a": 1, "s": ""}\r\n'
    refused(
        DataError, f"a.jsonl, line 4: .*{cause}", write("a.jsonl", good * 2 + b"\n" + line + b"\n" + good)
    )


def test_one_json_document_is_named_as_such(write, refused):
    for indent in (None, 2):
        refused(DataError, "line 1: .*one JSON document", write("a.json", json.dumps(RECORDS, indent=indent)))


def test_an_append_takes_the_stored_types(write, values, config):
    values(write("a.jsonl", lines([{"f": 0.5, "j": 1}, {"f": 1, "j": "a"}])))
    import_data(write("b.jsonl", lines([{"f": 2, "j": 3}])), config)
    assert values_of(config) == {"f": [0.5, 1, 2], "j": [1, "a", 3]}


def test_long_lines(write, values):
    texts = ["x" * 2**20, "", "y" * 2**19]
    assert values(write("a.jsonl", lines({"t": text} for text in texts))) == {"t": texts}
