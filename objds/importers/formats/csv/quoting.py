"""Whether a file's quotes enclose cells or are text. Tab-separated files are commonly written either way."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from objds.errors import DataError
from objds.importers.files.places import Place, split_ending
from objds.importers.formats.csv.layout import CsvLayout
from objds.importers.surveying.survey import Survey
from objds.importers.tabular import text

_BLOCK_LETTERS = 2**20


def has_quoted_cells(path: Place, layout: CsvLayout, survey: Survey) -> bool:
    """Whether quotes enclose cells, in a file where some cell begins with one. Raises if both readings fit."""
    dialect, width = layout.dialect, len(layout.names)
    by_tabs = dialect.separator == "\t" or (width == 1 and split_ending(path.name)[0] in (".tsv", ".tab"))
    if width == 1 and not by_tabs:
        return True
    with _rows(path, layout, survey) as file:
        if any(line.count(dialect.separator) != width - 1 and line.strip() for line in file):
            return True
    example = None
    with _rows(path, layout, survey) as file:
        while block := text.whole_lines(file, _BLOCK_LETTERS, path):
            block, sound = dialect.whole_records(block, file)
            for cell in dialect.quoted_cells(block[:sound]):
                if '""' in cell:
                    return True
                if example is None and (by_tabs or "\n" in cell or "\r" in cell):
                    example = cell
            if sound < len(block):
                if by_tabs:
                    survey.tally("have quotes that enclose no cell, so all are text", str(path), "files")
                return not by_tabs
    if example is None:
        return True
    quoted = f'"{example[:60]}"'
    raise DataError(
        f"{path} holds {quoted!r}, and can be read in two ways. If its quotes are part of the text, and each line "
        "is a row, pass --quote none. If they enclose cells, pass --quote double"
    )


@contextmanager
def _rows(path: Place, layout: CsvLayout, survey: Survey) -> Iterator[Any]:
    with text.opened_text(path, survey.options.encoding) as file:
        for _ in islice(file, layout.lines_before):
            pass
        yield file
