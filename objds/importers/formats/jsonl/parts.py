"""JSON Lines files and JSON arrays as parts.

pyarrow parses blocks of lines side by side. The standard library parses the blocks that pyarrow can't read
exactly, and so finds the types, the bad lines, NaN and the values that stay JSON.
"""

import base64
import codecs
import json
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import pyarrow as pa

from objds.config.options import distinct_keys
from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.importers.files.places import Place, SourceFile, decompressed, split_ending
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.formats.jsonl.blocks import BASE64, Types, parsed
from objds.importers.formats.jsonl.documents import refuse_document, values_in
from objds.importers.formats.jsonl.types import JSON, merged, type_of, wider
from objds.importers.options import flags
from objds.importers.surveying.batches import read_ahead
from objds.importers.surveying.survey import Misfit, Survey, reading
from objds.importers.tabular import text
from objds.importers.tabular.partitions import constants_of
from objds.importers.tabular.table import ArrowSource, add_sources
from objds.schema import MAX_ATTRIBUTES

_START_LETTERS = 64
_SAMPLE_BYTES = 2**17
_BLOCK_BYTES = 2**22
_MOST_THREADS = 8
_DOCUMENT = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")
_DECODE = json.JSONDecoder(object_pairs_hook=distinct_keys).decode
_ENCODE = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class _Block(NamedTuple):
    number: int
    data: bytes
    lines: Sequence[int] = ()
    """Where each row begins in the file, if that isn't a line for each row."""


def survey_jsonl(files: Sequence[SourceFile], survey: Survey) -> None:
    add_sources(jsonl_sources(files, survey), survey)


def jsonl_sources(files: Sequence[SourceFile], survey: Survey) -> list[ArrowSource]:
    opened = [_JsonLines(file.path, survey) for file in files]
    types: Types = {}
    for file in opened:
        refuse_lookalike(file.path)
        with reading(file.path):
            types = file.widen(types)
    survey.options.offer(types)
    for name, kind in types.items():
        expected = survey.expected_type(name) or ""
        is_empty_record = pa.types.is_struct(kind) and not kind.num_fields
        if kind == JSON and expected != "json" and survey.options.wants(name):
            survey.note(f"{name!r} stays JSON: its values differ in type, or are lists of objects.")
        if expected == "json" or is_empty_record:
            types[name] = JSON
        elif expected.startswith(("float", "bfloat")):
            types[name] = _with_floats(kind)
        elif kind_of(expected).is_binary and kind == pa.string():
            survey.note(f"The text in {name!r} is decoded as base64.")
            types[name] = BASE64
    if not types:
        raise DataError(f"{opened[0].path} holds no values, so there is nothing to import.")
    schema = pa.schema(types)
    sources = [
        ArrowSource(
            str(file.path),
            schema,
            file.rows,
            partial(file.batches, types),
            partial(file.sample, types),
            constants,
            locate=file.locate,
            json_columns=[name for name, kind in types.items() if kind == JSON],
        )
        for file, constants in zip(opened, constants_of(files, survey), strict=True)
    ]
    return sources


def _with_floats(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return pa.list_(_with_floats(kind.value_type))
    return pa.float64() if kind in (pa.int64(), pa.null()) else kind


class _JsonLines:
    def __init__(self, path: Place, survey: Survey) -> None:
        self.path, self._survey = path, survey
        self.rows: int | None = None

    def widen(self, types: Types) -> Types:
        """Types that also hold this file's first block, or in a thorough survey all of it."""
        rows, first = 0, list[dict[str, Any]]()
        with closing(self._blocks()) as blocks:
            for block in blocks:
                if rows > 1 and types and not self._survey.thorough:
                    self._survey.sampled = True
                    return types
                if rows > 1 and (table := parsed(block.data, types, list(types))) is not None:
                    rows += table.num_rows
                    continue
                records = self._records(block)
                rows, first = rows + len(records), first or records[:1]
                names = dict.fromkeys(name for record in records for name in record)
                if len(names.keys() | types.keys()) > MAX_ATTRIBUTES:
                    raise DataError(f"The lines of {self.path} have over {MAX_ATTRIBUTES:,} different keys.")
                types = merged(types, {name: type_of([one.get(name) for one in records]) for name in names})
        self.rows = rows
        if rows == 1 and self._survey.options.format != "jsonl" and self.path.name != "metadata.jsonl":
            refuse_document(first[0], self.path, split_ending(self.path.name)[0] == ".json")
        return types

    def sample(self, types: Types, name: str) -> Any:
        with closing(self._blocks()) as blocks:
            return self._table(types, [name], next(blocks, _Block(0, b""))).column(name).combine_chunks()

    def batches(self, types: Types, names: list[str]) -> Iterator[Any]:
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        with closing(read_ahead(self._blocks(), partial(self._table, types, names), threads)) as tables:
            for table in tables:
                yield from table.to_batches()

    def locate(self, row: int) -> str:
        with closing(self._blocks()) as blocks:
            for block in blocks:
                if row < (rows := sum(1 for _ in filter(bytes.strip, block.data.splitlines()))):
                    return f"line {self._line(block, row):,}"
                row -= rows
        return "its end"

    def _table(self, types: Types, names: list[str], block: _Block) -> Any:
        if (table := parsed(block.data, types, names)) is not None:
            return table
        records = self._records(block)
        if any(not record.keys() <= types.keys() for record in records):
            raise Misfit(self.path)
        return pa.table({name: self._column(name, types[name], records, block) for name in names})

    def _column(self, name: str, kind: Any, records: list[dict[str, Any]], block: _Block) -> Any:
        values = [record.get(name) for record in records]
        if kind == JSON:
            values = list(map(_ENCODE, values))
        elif kind == BASE64:
            return pa.array(
                [self._decoded(name, value, block, row) for row, value in enumerate(values)], kind
            )
        elif wider(kind, type_of(values)) != kind:
            raise Misfit(self.path)
        with suppress(ValueError, OverflowError):
            return pa.array(values, kind)
        for row, value in enumerate(values):
            try:
                pa.array([value], kind)
            except UnicodeError:
                cause = f"{name!r} holds half of a surrogate pair, which is no text. Correct it, or pass "
                raise text.bad_line(
                    self.path, self._line(block, row), cause + flags("--skip", [name])
                ) from None
            except (ValueError, OverflowError):
                cause = f"{name!r} holds {value!r:.60}, which its type {kind} would change."
                advice = f"To keep it as it is, pass {flags('--type', [f'{name}=json'])}"
                raise text.bad_line(self.path, self._line(block, row), f"{cause} {advice}") from None
        raise Misfit(self.path)

    def _decoded(self, name: str, value: Any, block: _Block, row: int) -> bytes | None:
        try:
            return None if value is None else base64.b64decode(value, validate=True)
        except (ValueError, TypeError):
            cause = f"{name!r} holds {value!r:.60}, and bytes must be in base64."
            advice = f"To keep it as text, pass {flags('--type', [f'{name}=str'])}"
            raise text.bad_line(self.path, self._line(block, row), f"{cause} {advice}") from None

    def _records(self, block: _Block) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = []
        for line in filter(bytes.strip, block.data.splitlines()):
            try:
                record = _DECODE(line.decode())
                if isinstance(record, dict):
                    records.append(record)
                    continue
                cause = f"it holds a JSON {type(record).__name__}, and a row must be an object."
            except UnicodeError:
                cause = "it is not UTF-8 text. Name the file's encoding with --encoding."
            except RecursionError:
                cause = "it is nested too deep."
            except json.JSONDecodeError as error:
                cause = f"it is not one whole JSON object ({error.msg} at column {error.colno})."
            except ValueError as error:
                cause = f"{error}."
            raise text.bad_line(self.path, self._line(block, len(records)), cause)
        return records

    def _line(self, block: _Block, row: int) -> int:
        """Counting lines takes time, so the file is read again for an error."""
        if block.lines:
            return block.lines[row]
        with closing(self._blocks()) as blocks:
            before = sum(len(earlier.data.splitlines()) for earlier in islice(blocks, block.number))
        lines = (at for at, line in enumerate(block.data.splitlines(), 1) if line.strip())
        return before + next(islice(lines, row, None))

    def _blocks(self) -> Generator[_Block, None, None]:
        """Whole lines in UTF-8. The first block is small, as the sample."""
        encoding = self._survey.options.encoding
        with text.opened_text(self.path, encoding) as file:
            if _DOCUMENT.match(start := file.read(_START_LETTERS)):
                yield from _as_lines(values_in(file, start, self.path))
                return
        # pyarrow takes UTF-8 as it is, and decoding it on the way would cost a third of the speed.
        with text.opened_text(self.path, encoding) if encoding else decompressed(self.path) as file:
            for number in count():
                if not (
                    lines := text.whole_lines(file, _BLOCK_BYTES if number else _SAMPLE_BYTES, self.path)
                ):
                    return
                data = lines.encode() if encoding else lines
                yield _Block(number, data if number else data.removeprefix(codecs.BOM_UTF8))


def _as_lines(values: Iterator[tuple[int, str]]) -> Iterator[_Block]:
    for number in count():
        lines, texts, room = [], [], _BLOCK_BYTES if number else _SAMPLE_BYTES
        for line, value in values:
            lines.append(line)
            texts.append(value)
            if (room := room - len(value)) <= 0:
                break
        if not lines:
            return
        yield _Block(number, "\n".join(texts).encode(), lines)
