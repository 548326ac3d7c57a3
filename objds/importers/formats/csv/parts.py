"""CSV files as parts. Each is read twice: for its types, then for its rows.

pyarrow would let a stray quote swallow rows, so it splits only the blocks whose quotes are sound. `records` splits
the others, and those with empty or uneven rows, and names the bad lines.
"""

import io
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from objds.errors import DataError
from objds.importers.files.places import Place, SourceFile
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.formats.csv.layout import CsvLayout, find_layout
from objds.importers.formats.csv.quoting import has_quoted_cells
from objds.importers.formats.csv.records import BadQuote
from objds.importers.formats.csv.types import CellType, Evidence, choose_types
from objds.importers.surveying.batches import read_ahead
from objds.importers.surveying.survey import Survey, reading
from objds.importers.tabular import text
from objds.importers.tabular.partitions import constants_of
from objds.importers.tabular.table import ArrowSource, add_sources

_BLOCK_LETTERS = 2**21


def survey_csv(files: Sequence[SourceFile], survey: Survey) -> None:
    add_sources(csv_sources(files, survey), survey)


def csv_sources(files: Sequence[SourceFile], survey: Survey) -> list[ArrowSource]:
    evidence: dict[str, Evidence] = {}
    opened = []
    for file, constants in zip(files, constants_of(files, survey), strict=True):
        refuse_lookalike(file.path)
        with reading(file.path):
            if layout := find_layout(file.path, survey):
                opened.append((_CsvFile(file.path, layout, survey), constants))
                opened[-1][0].look(evidence)
            else:
                survey.tally("are empty", str(file.path), "files")
    if not opened:
        raise DataError(f"{files[0].path} is empty, so there is nothing to import.")
    survey.options.offer(evidence)
    types = dict(zip(evidence, choose_types(list(evidence.values()), survey), strict=True))
    sources = []
    for one, constants in opened:
        # Spreadsheets add columns that have no name and hold nothing.
        names = [
            name
            for name, given in zip(one.names, one.layout.names, strict=True)
            if given or evidence[name].filled
        ]
        schema = pa.schema([(name, types[name].arrow) for name in names])
        batches = partial(one.batches, types)
        sources.append(
            ArrowSource(
                str(one.path), schema, one.rows, batches, lambda _: None, constants, locate=one.locate
            )
        )
    return sources


class _CsvFile:
    def __init__(self, path: Place, layout: CsvLayout, survey: Survey) -> None:
        self.path, self.layout, self._survey = path, layout, survey
        self.names = [name or f"column_{number}" for number, name in enumerate(layout.names, 1)]
        self.rows = 0

    def look(self, evidence: dict[str, Evidence]) -> None:
        """Counts the rows, and adds what their cells are."""
        for name in self.names:
            evidence.setdefault(name, Evidence(name))
        with closing(read_ahead(self._blocks())) as blocks:
            for columns in blocks:
                for name, cells in zip(self.names, columns, strict=True):
                    evidence[name].add(cells, self.layout.dialect.separator, partial(self._where, self.rows))
                self.rows += len(columns[0])

    def batches(self, types: dict[str, CellType], names: list[str]) -> Iterator[Any]:
        with closing(read_ahead(self._blocks())) as blocks:
            for columns in blocks:
                cells = dict(zip(self.names, columns, strict=True))
                yield pa.RecordBatch.from_pydict({name: types[name].convert(cells[name]) for name in names})

    def locate(self, row: int) -> str:
        with text.opened_text(self.path, self._survey.options.encoding) as file:
            lines = islice(file, self.layout.lines_before, None)
            numbered = self._records(lines, self.layout.lines_before)
            with closing(numbered):
                return f"line {next(islice(numbered, row, None), (0,))[0]:,}"

    def _where(self, first_row: int, row: int) -> Callable[[], str]:
        return lambda: f"{self.path}, {self.locate(first_row + row)}"

    def _blocks(self) -> Generator[list[Any], None, None]:
        """The cells of some rows, as an array of text for each column. Empty rows are no rows."""
        with text.opened_text(self.path, self._survey.options.encoding) as file:
            line = sum(1 for _ in islice(file, self.layout.lines_before))
            while block := text.whole_lines(file, _BLOCK_LETTERS, self.path):
                if not self.layout.quoting_is_known and self.layout.dialect.opens_a_cell(block):
                    dialect = replace(
                        self.layout.dialect, quoted=has_quoted_cells(self.path, self.layout, self._survey)
                    )
                    self.layout = self.layout._replace(dialect=dialect, quoting_is_known=True)
                block, sound = self.layout.dialect.whole_records(block, file)
                if sound == len(block) and (columns := self._split(block)) is not None:
                    yield columns
                elif rows := [cells for _, cells in self._records(io.StringIO(block, newline=""), line)]:
                    yield [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
                line += block.count("\n") + ("\r" in block and block.count("\r") - block.count("\r\n"))

    def _split(self, block: str) -> list[Any] | None:
        if (dialect := self.layout.dialect).spaced:
            return None
        encoded, names = block.encode(), list(map(str, range(len(self.names))))
        with suppress(pa.ArrowInvalid):
            table = pa_csv.read_csv(
                pa.BufferReader(encoded),
                pa_csv.ReadOptions(use_threads=False, block_size=len(encoded) + 1, column_names=names),
                pa_csv.ParseOptions(
                    delimiter=dialect.separator,
                    quote_char=dialect.quoted and '"',
                    newlines_in_values=dialect.quoted,
                ),
                pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
            columns = [column.combine_chunks() for column in table.columns]
            is_empty = pa.repeat(True, table.num_rows)
            for column in columns:
                is_empty = pc.and_(is_empty, pc.equal(pc.utf8_trim_whitespace(column), ""))
                if not is_empty.true_count:
                    break
            if is_empty.true_count or (len(names) == 1 and block.count("\n") > table.num_rows):
                return None
            return columns
        return None

    def _records(self, lines: Iterator[str], before: int) -> Any:
        """Each row's line and cells."""
        width, start = len(self.names), before + 1
        try:
            for cells, count in self.layout.dialect.records(lines):
                if any(map(str.strip, cells)) or (width == 1 and cells == [""]):
                    if len(cells) < width or any(map(str.strip, cells[width:])):
                        raise text.bad_line(self.path, start, self._other_width(len(cells)))
                    yield start, cells[:width]
                elif cells or width == 1:
                    self._survey.note("Empty rows were left out.")
                start = before + count + 1
        except BadQuote:
            cause = (
                "a quote doesn't end with its cell. Put the cell in quotes, and double those in it. If all quotes "
                "in the file are part of the text, pass --quote none"
            )
            raise text.bad_line(self.path, start, cause) from None

    def _other_width(self, cells: int) -> str:
        return (
            f"it has {cells} cells, and the header on line {self.layout.lines_before} has {len(self.names)}, "
            f"separated by {self.layout.dialect.separator!r}. Correct the line, or pass --separator, --header or "
            "--quote."
        )
