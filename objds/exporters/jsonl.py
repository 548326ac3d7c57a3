"""Rows written as JSON Lines."""

import base64
import gzip
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from objds.exporters.values import Batch, portable_numbers
from objds.schema import DataAttribute, Schema

_GZIP_LEVEL = 4
_IN_STRICT_JSON = {"NaN": "null", "Infinity": "1e999"}
_TEXT_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')


def write_jsonl(path: Path, schema: Schema, batches: Iterable[Batch], binary: Collection[str]) -> None:
    """`binary` names the `string` attributes that are not text."""
    names = [attribute.name for attribute in schema]
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    # A json value may hold half a surrogate pair, which UTF-8 can't: Python's escape for it is JSON's too.
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": "\n"}
    zipped = path.suffix.lower() == ".gz"
    with gzip.open(path, "wt", _GZIP_LEVEL, **text) if zipped else open(path, "w", **text) as file:
        for batch in batches:
            columns = [_column(one, batch[one.name], one.name in binary) for one in schema]
            for row in zip(*columns, strict=True):
                file.write(_strict(encode(dict(zip(names, row, strict=True)))) + "\n")


def _strict(line: str) -> str:
    """Python's encoder writes words that JSON lacks, and has no hook for floats."""
    if "NaN" not in line and "Infinity" not in line:
        return line
    return _TEXT_OR_NON_FINITE.sub(lambda found: _IN_STRICT_JSON.get(found[0], found[0]), line)


def _column(attribute: DataAttribute, values: Any, binary: bool) -> Any:
    """Arrays become lists a row at a time, since those take many times the memory."""
    if attribute.type == "str":
        return values
    if attribute.type == "json":
        return map(json.loads, values)
    if attribute.type in ("bytes", "image"):
        return map(_base64, values)
    if attribute.type == "string":
        values = np.frompyfunc(_base64 if binary else bytes.decode, 1, 1)(values)
    if attribute.shape:
        return (portable_numbers(row).tolist() for row in values)
    return portable_numbers(values).tolist()


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()
