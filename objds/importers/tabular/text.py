"""What CSV and JSON Lines share: a file's text, and how a line of it is named in an error."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from objds.errors import DataError
from objds.importers.files.places import Place, decompressed

MAX_LINE_BYTES = 2**28


@contextmanager
def opened_text(path: Place, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Open a file as text, without translating its line ends."""
    try:
        with decompressed(path) as file:
            yield io.TextIOWrapper(file, encoding or "utf-8-sig", newline="")
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            near = f", at {bytes(error.object[max(0, error.start - 30) : error.end + 10])!r}"
        raise DataError(
            f"{path} is not {encoding or 'UTF-8'} text{near}. Name the file's encoding: Windows mostly writes "
            "--encoding cp1252, or --encoding utf-16 for what it calls Unicode."
        ) from None


def bad_line(path: Place, line: int, cause: str) -> DataError:
    return DataError(f"{path}, line {line:,}: {cause}")


def whole_lines(file: Any, size: int, path: Place) -> Any:
    """Read `size` letters or bytes, and the rest of the line that they end in."""
    start, rest = file.read(size), file.readline(MAX_LINE_BYTES)
    if len(rest) == MAX_LINE_BYTES:
        raise DataError(f"{path} has a line of over {MAX_LINE_BYTES:,} bytes, which is the limit.")
    return start + rest
