"""Megatron's token files as parts: a `.bin` holds all sequences end to end, and its `.idx` their lengths."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from objds.errors import DataError
from objds.format.arrays import Ragged
from objds.format.links.segments import Encoding
from objds.importers.files.places import Place, SourceFile, file_size, state_of
from objds.importers.linking.ragged import ArraySlices, RaggedAddress
from objds.importers.surveying.addresses import ROWS_CHECKED_TOGETHER, Address
from objds.importers.surveying.batches import BATCH_BYTES, RaggedColumn, RawBatch, even_reads
from objds.importers.surveying.survey import Array, PartBuilder, Survey, reading
from objds.schema import DataAttribute

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_TOKENS, _DOCUMENT, _MODE = "tokens", "document", "mode"
_READ_ROWS = 2**18


class _Corpus(NamedTuple):
    idx: Place
    tokens: Place
    dtype: np.dtype[Any]
    rows: int
    borders: int
    """The number of document boundaries, which is one more than the documents."""
    has_modes: bool

    def numbers(self, offset: int, dtype: str, count: int) -> np.ndarray:
        with self.idx.open("rb") as file:
            file.seek(_HEADER.size + offset)
            return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype, count)

    def bounds(self, start: int, stop: int) -> np.ndarray:
        """Where these sequences start among the tokens, and where the last ends."""
        lengths = self.numbers(4 * start, "<i4", stop - start).astype(np.int64)
        starts = self.numbers(4 * self.rows + 8 * start, "<i8", min(stop + 1, self.rows) - start)
        bounds = np.append(starts, [file_size(self.tokens)] if stop == self.rows else starts[:0])
        if (
            (lengths < 0).any()
            or (np.diff(bounds) != lengths * self.dtype.itemsize).any()
            or (not start and bounds[0])
        ):
            raise DataError(
                f"The sequences that {self.idx} lists don't add up to {self.tokens}. Check that both are whole, "
                "and were written together."
            )
        return np.asarray(bounds // self.dtype.itemsize)

    def document_starts(self) -> np.ndarray:
        starts = self.numbers(12 * self.rows, "<i8", self.borders)
        if not len(starts) or starts[0] or (np.diff(starts) < 0).any() or starts[-1] > self.rows:
            raise ValueError("its documents are not runs of its sequences")
        return starts


def index_files(files: Sequence[SourceFile], survey: Survey) -> list[SourceFile]:
    """Either file of a pair stands for both."""
    indexes = {str(file.path): file for file in files if file.path.suffix == ".idx"}
    pairs = (
        indexes.get(
            str(path := _beside(file.path, ".idx")), file._replace(path=path, name=f"{file.name[:-4]}.idx")
        )
        for file in files
    )
    return list({str(file.path): file for file in pairs}.values())


def survey_megatron(files: Sequence[SourceFile], survey: Survey) -> None:
    corpora, has_sentences = [], _DOCUMENT in survey.stored.types
    for file in files:
        with reading(file.path):
            corpora.append(corpus := _opened(file.path))
            survey.states[corpus.tokens] = state_of(corpus.tokens)
            has_sentences |= bool((np.diff(corpus.document_starts()) > 1).any())
    if has_sentences:
        survey.note(f"Some documents are several rows. {_DOCUMENT!r} numbers them within their file.")
    for corpus in corpora:
        table = PartBuilder(str(corpus.idx), survey.options, corpus.idx)
        arrays = [
            _tokens(corpus),
            *([_column(corpus, _DOCUMENT, "int64")] if has_sentences else []),
            *([_column(corpus, _MODE, "int8")] if corpus.has_modes else []),
        ]
        table.arrays += [array for array in arrays if survey.options.wants(array.name)]
        survey.parts.append(table.part())


def _beside(path: Place, ending: str) -> Place:
    return path.parent / (path.stem + ending)


def _opened(index: Place) -> _Corpus:
    with index.open("rb") as file:
        magic, version, code, rows, borders = _HEADER.unpack(file.read(_HEADER.size))
    if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
        raise DataError(f"{index} is not of version 1 of Megatron's index, or has an unknown type of token.")
    rest = file_size(index) - _HEADER.size - 12 * rows - 8 * borders
    if rest not in (0, rows):
        raise ValueError(f"its size is not that of {rows:,} sequences in {borders - 1:,} documents")
    if not (tokens := _beside(index, ".bin")).is_file():
        raise DataError(f"{index} lists the sequences of {tokens}, which is missing.")
    return _Corpus(index, tokens, np.dtype(_DTYPES[code]), rows, borders, rest > 0)


def _tokens(corpus: _Corpus) -> Array:
    attribute, itemsize = DataAttribute(_TOKENS, corpus.dtype.name, (None,)), corpus.dtype.itemsize

    def read(share: float) -> Iterator[RawBatch]:
        with corpus.tokens.open("rb") as file:
            for start in range(0, corpus.rows, _READ_ROWS):
                bounds = corpus.bounds(start, min(start + _READ_ROWS, corpus.rows)) * itemsize
                while len(bounds) > 1:
                    count = max(1, int(bounds.searchsorted(bounds[0] + BATCH_BYTES * share, "right")) - 1)
                    ends = bounds[: count + 1] - bounds[0]
                    data = np.frombuffer(file.read(ends[-1]), np.uint8, ends[-1])
                    shapes = np.diff(ends)[:, None] // itemsize
                    yield {_TOKENS: RaggedColumn(attribute, Ragged(data, ends[:-1], ends[1:], shapes))}
                    bounds = bounds[count:]

    def slices() -> ArraySlices:
        bounds = corpus.bounds(0, corpus.rows)
        shape = (max(1, int(bounds[-1])),)
        encoding = Encoding(
            (ROWS_CHECKED_TOGETHER // itemsize,), (), True, itemsize, 0, corpus.dtype, (), (0,)
        )
        return ArraySlices(Address.contiguous(_TOKENS, encoding, shape, 0), bounds)

    array = Array(_TOKENS, (attribute,), corpus.rows, file_size(corpus.tokens), read, place=corpus.tokens)
    array.addresses = {_TOKENS: RaggedAddress(slices, converts=True)}
    return array


def _column(corpus: _Corpus, name: str, type_name: str) -> Array:
    attribute = DataAttribute(name, type_name)

    def values(starts: np.ndarray, start: int, stop: int) -> RawBatch:
        if name == _DOCUMENT:
            return {name: starts.searchsorted(np.arange(start, stop), "right") - 1}
        return {name: corpus.numbers(12 * corpus.rows + 8 * corpus.borders + start, "i1", stop - start)}

    def read(share: float) -> Iterator[RawBatch]:
        return even_reads(
            partial(values, corpus.document_starts()), corpus.rows, attribute.dtype.itemsize, share
        )

    return Array(name, (attribute,), corpus.rows, corpus.rows * attribute.dtype.itemsize, read)
