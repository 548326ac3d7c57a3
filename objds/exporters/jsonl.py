"""Rows written as JSON Lines."""

import gzip
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from objds.datatypes.base import to_json
from objds.schema import Schema

_GZIP_LEVEL = 4
_IN_STRICT_JSON = {"NaN": "null", "Infinity": "1e999"}
_TEXT_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')


def write_jsonl(
    path: Path, schema: Schema, batches: Iterable[Sequence[Any]], binary: Collection[str]
) -> None:
    """A batch has an array or a list for each attribute. `binary` names the `string` ones that are not text."""
    line = "{" + ",".join(f"{to_json(one.name).replace('%', '%%')}:%s" for one in schema) + "}\n"
    text: dict[str, Any] = {"encoding": "utf-8", "newline": "\n"}
    zipped = path.suffix.lower() == ".gz"
    with gzip.open(path, "wt", _GZIP_LEVEL, **text) if zipped else open(path, "w", **text) as file:
        for batch in batches:
            columns = [
                one.datatype.json_texts(values, one.name in binary)
                for one, values in zip(schema, batch, strict=True)
            ]
            file.writelines(_strict(line % row) for row in zip(*columns, strict=True))


def _strict(line: str) -> str:
    """A line as strict JSON. Python's encoder writes NaN and Infinity, and has no hook for floats."""
    if "NaN" not in line and "Infinity" not in line:
        return line
    return _TEXT_OR_NON_FINITE.sub(lambda found: _IN_STRICT_JSON.get(found[0], found[0]), line)
