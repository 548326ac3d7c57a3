"""A CSV file's separator and header, from its first lines."""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from objds.errors import DataError
from objds.importers.files.places import Place
from objds.importers.formats.csv.records import Dialect
from objds.importers.formats.csv.types import MISSING
from objds.importers.surveying.survey import Survey
from objds.importers.tabular import text
from objds.names import listing

_SEPARATORS = ",;\t|"
_HEAD_LINES, _HEAD_LETTERS = 200, 2**20
_NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9][0-9.,]*([eE][+-]?[0-9]+)?")


class CsvLayout(NamedTuple):
    dialect: Dialect
    names: list[str]
    """Empty for a column that the header doesn't name."""
    lines_before: int
    """The lines above the first row."""
    quoting_is_known: bool
    """Whether the user has chosen the quoting, or the header has quotes."""


class _Record(NamedTuple):
    cells: list[str]
    first_line: int
    last_line: int


def find_layout(path: Place, survey: Survey) -> CsvLayout | None:
    """Detect a file's layout. None for an empty file."""
    options = survey.options
    head = _head(path, options.encoding, options.header or 0)
    separator = options.separator
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's convention
        head[0], separator = "\n", separator or declared[1]
    for number in range(min(len(head), (options.header or 1) - 1)):
        head[number] = "\n"
    quoted = options.quote != "none"
    dialect = Dialect(separator := separator or _separator(head, quoted, path), quoted)
    if not (records := _records(head, dialect)):
        return None
    if options.header == 0:
        names = [f"column_{number}" for number in range(1, len(records[0].cells) + 1)]
        return CsvLayout(dialect, names, records[0].first_line - 1, bool(options.quote))
    at = 0 if options.header else _header_among(records)
    header, rows = records[at], records[at + 1 :]
    is_one_column = at and all(len(record.cells) == 1 for record in records[:at]) and not options.separator
    if is_one_column and header.first_line == at + 1 and not _names_numbers(header.cells, rows):
        raise text.bad_line(
            path,
            header.first_line,
            f"this could be the header below a title, or a cell of one column that holds {separator!r}. Pass "
            f"--header {header.first_line} for the first, or a --separator that the file lacks for the second.",
        )
    above = records[at - 1] if at else None
    is_padded = above and len(above.cells) == len(header.cells) and above.last_line + 1 == header.first_line
    if above and is_padded and not _names_numbers(header.cells, rows):
        raise text.bad_line(
            path,
            above.first_line,
            f"{listing(above.cells, 5)} could be a header with empty cells, or a title above one. Pass "
            f"--header {above.first_line} for the first, or --header {header.first_line} for the second.",
        )
    if at:
        survey.tally(
            "have lines above the header, which were left out",
            f"{path}, to line {header.first_line - 1}",
            "files",
        )
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    dialect = replace(dialect, spaced=spaced)
    cells = _records(head, dialect)[at].cells if spaced else header.cells
    names = [" ".join(cell.split()) for cell in cells]
    if not options.header and any(map(_NUMBER.fullmatch, names)) and not _names_numbers(names, rows):
        raise text.bad_line(
            path,
            header.first_line,
            f"{listing(names, 5)} looks like a row, not like names. If the file has no header, pass --header 0. "
            f"If this is the header, pass --header {header.first_line}",
        )
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise text.bad_line(
            path, header.first_line, f"several columns are named {listing(twice)}. Rename them."
        )
    return CsvLayout(
        dialect,
        names,
        header.last_line,
        bool(options.quote) or dialect.opens_a_cell(head[header.first_line - 1]),
    )


def _head(path: Place, encoding: str | None, at_least: int) -> list[str]:
    lines: list[str] = []
    letters = 0
    with text.opened_text(path, encoding) as file:
        while len(lines) < at_least + _HEAD_LINES and (letters < _HEAD_LETTERS or len(lines) < at_least + 10):
            if not (line := text.whole_lines(file, 0, path)):
                break
            lines.append(line)
            letters += len(line)
    return lines


def _records(lines: list[str], dialect: Dialect) -> list[_Record]:
    """The records of these lines that aren't empty."""
    records, last = [], 0
    for cells, line in dialect.records(lines, strict=False):
        if any(map(str.strip, cells)):
            records.append(_Record(cells, last + 1, line))
        last = line
    return records


def _usual_width(records: list[_Record]) -> tuple[int, int]:
    """The most common number of cells, and how many records have it. A title has few, so wider wins a tie."""
    counts = Counter(len(record.cells) for record in records)
    return max(counts.items(), key=lambda item: (item[0] > 1, item[1], item[0]), default=(0, 0))


def _separator(head: list[str], quoted: bool, path: Place) -> str:
    """The one that gives the most records one width."""
    scores = {}
    for separator in _SEPARATORS:
        records = _records(head, Dialect(separator, quoted))
        width, count = _usual_width(records)
        # Once a table has begun, no line is a single cell; text with commas in one column gives such lines.
        first = next((at for at, record in enumerate(records) if len(record.cells) > 1), 0)
        if width > 1 and 2 * count >= len(records) - first and (count > 1 or not first):
            scores[separator] = count
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise DataError(
            f"The columns of {path} could be separated by {listing(best)}. Say which with --separator."
        )
    if best:
        return best[0]
    first_line = next(filter(str.strip, head), "")
    return max(_SEPARATORS, key=first_line.count)


def _header_among(records: list[_Record]) -> int:
    """Find the header below any titles and remarks, which fill the first cell and at most half of the columns."""
    width, _ = _usual_width(records)
    rows = [record.cells for record in records if len(record.cells) == width]
    used = sum(any(map(str.strip, column)) for column in zip(*rows, strict=True))
    for at, (cells, *_) in enumerate(records):
        filled = sum(bool(cell.strip()) for cell in cells)
        is_remark = cells[0].startswith("#") and len(cells) != width
        if not is_remark and not (used > 1 and cells[0].strip() and 2 * filled <= used):
            return at
    return 0


def _names_numbers(names: list[str], rows: list[_Record]) -> bool:
    """Whether a word stands above a column of numbers, as only a header's does."""
    columns = zip(names, *(row.cells for row in rows if len(row.cells) == len(names)), strict=True)
    for name, *cells in columns:
        filled = [cell for cell in map(str.strip, cells) if cell not in MISSING]
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in filled)
        if name.strip() not in MISSING and not _NUMBER.fullmatch(name.strip()) and 2 * numbers > len(filled):
            return True
    return False
