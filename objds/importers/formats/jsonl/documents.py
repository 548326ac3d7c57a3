"""JSON that is not a line for each row, read in bounded memory: one array, or objects that span lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from objds.errors import DataError
from objds.importers.files.places import Place
from objds.importers.tabular import text

_READ_LETTERS = 2**20
_LONGEST_TOKEN = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_SCAN = json.JSONDecoder().raw_decode


def values_in(file: Any, start: str, path: Place) -> Iterator[tuple[int, str]]:
    """The first line's number and the text, as one line, of each item. `start` has been read from `file`."""
    cursor = _Cursor(file, start, path)
    if cursor.peek() != "[":
        while cursor.peek():
            yield cursor.value()
        return
    cursor.at += 1
    while cursor.peek() != "]":
        yield cursor.value()
        if (mark := cursor.peek()) == ",":
            cursor.at += 1
        elif mark != "]":
            raise cursor.bad("a comma or the array's end should come here." if mark else "it is cut short.")
    cursor.at += 1
    if cursor.peek():
        raise cursor.bad(
            "more follows the array. A row must be an object, and a file one array or a line for each."
        )


def refuse_document(record: dict[str, Any], path: Place, may_be_any: bool) -> None:
    """A file's only object may be a row, or a table by columns, by rows or under a key."""
    values = list(record.values())
    is_frame = all(isinstance(one, dict) and one.keys() == values[0].keys() for one in values)
    if values and (is_frame or (may_be_any and any(isinstance(one, dict | list) for one in values))):
        raise DataError(
            f"{path} is one JSON object, which may be one row or a whole table. For a table, save an array of its "
            'rows, as pandas\' to_json(orient="records") or `jq .KEY` does. For one row, pass --from jsonl'
        )


class _Cursor:
    def __init__(self, file: Any, start: str, path: Place) -> None:
        self._file, self._text, self._path = file, start, path
        self.at = self._counted = 0
        self._line = 1

    def peek(self) -> str:
        """The next letter that is no space; empty at the end."""
        while True:
            self.at = found.end() if (found := _SPACE.match(self._text, self.at)) else self.at
            if self.at < len(self._text) or not self._read():
                return self._text[self.at : self.at + 1]

    def value(self) -> tuple[int, str]:
        while True:
            try:
                _, end = _SCAN(self._text, self.at)
                break
            except RecursionError:
                raise self.bad("it is nested too deep.") from None
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._text) - _LONGEST_TOKEN or error.msg.startswith(
                    "Unterminated"
                )
                if not may_go_on or not self._read():
                    self.at = error.pos
                    raise self.bad(f"it is no valid JSON, or is cut short ({error.msg}).") from None
        line, value = self._line_here(), self._text[self.at : end]
        self.at = end
        return line, value.replace("\n", " ").replace("\r", " ")

    def bad(self, cause: str) -> DataError:
        return text.bad_line(self._path, self._line_here(), cause)

    def _line_here(self) -> int:
        self._line += self._text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def _read(self) -> bool:
        pending = len(self._text) - self.at
        if pending >= text.MAX_LINE_BYTES:
            raise self.bad(f"a value has over {text.MAX_LINE_BYTES:,} letters, which is the limit.")
        if more := self._file.read(max(_READ_LETTERS, pending)):
            self._line_here()
            self._text, self.at, self._counted = self._text[self.at :] + more, 0, 0
        return bool(more)
