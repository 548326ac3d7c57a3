"""Rows written as JSON Lines."""

import base64
import gzip
import json
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from objds.schema import DataAttribute, Schema
from objds.sources.stored_values import as_text, portable_numbers

_GZIP_LEVEL = 4
_ENCODE = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_IN_STRICT_JSON = {"NaN": "null", "Infinity": "1e999"}
_TEXT_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')


def write_jsonl(
    path: Path, schema: Schema, batches: Iterable[Sequence[Any]], binary: Collection[str]
) -> None:
    """A batch has an array or a list for each attribute. `binary` names the `string` ones that are not text."""
    line = "{" + ",".join(f"{_ENCODE(one.name).replace('%', '%%')}:%s" for one in schema) + "}\n"
    text: dict[str, Any] = {"encoding": "utf-8", "newline": "\n"}
    zipped = path.suffix.lower() == ".gz"
    with gzip.open(path, "wt", _GZIP_LEVEL, **text) if zipped else open(path, "w", **text) as file:
        for batch in batches:
            columns = [
                _texts(one, values, one.name in binary) for one, values in zip(schema, batch, strict=True)
            ]
            file.writelines(_strict(line % row) for row in zip(*columns, strict=True))


def _strict(line: str) -> str:
    """Python's encoder writes words that JSON lacks, and has no hook for floats."""
    if "NaN" not in line and "Infinity" not in line:
        return line
    return _TEXT_OR_NON_FINITE.sub(lambda found: _IN_STRICT_JSON.get(found[0], found[0]), line)


def _texts(attribute: DataAttribute, values: Any, binary: bool) -> Iterable[str]:
    """Each row's JSON. Arrays become lists a row at a time, since those take many times the memory."""
    if attribute.type == "json":  # In JSON, a bare line break is only ever white space.
        return (value.decode().replace("\n", " ").replace("\r", " ") for value in values)
    if attribute.type == "str":
        return map(_ENCODE, values)
    if attribute.type in ("bytes", "image"):
        return (f'"{_base64(value)}"' for value in values)
    if attribute.type == "string":
        values = np.frompyfunc(_base64, 1, 1)(values) if binary else as_text(values, attribute.name)
        return map(_ENCODE, values.tolist())
    if attribute.shape or attribute.dtype.kind == "c":
        return (_ENCODE(portable_numbers(row).tolist()) for row in values)
    return _ENCODE(portable_numbers(values).tolist())[1:-1].split(",")


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()
