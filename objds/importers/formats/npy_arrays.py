"""The .npy format, read a range of rows at a time. Arrays of objects are pickles, and are refused."""

import ast
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BufferedReader, FileIO
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from objds.importers.surveying.batches import ReadRows
from objds.importers.surveying.survey import Unreadable

Open = Callable[[], AbstractContextManager[IO[bytes]]]

_MAX_HEADER_BYTES = 2**19
_WINDOW_BYTES = 32 * 2**20


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


def read_header(stream: IO[bytes], size: int | None = None) -> Header:
    """Leaves the stream at the first value. `size` is that of the whole stream, to check."""
    major, _ = npy_format.read_magic(stream)
    if major < 3:
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        header = Header(*read(stream, max_header_size=_MAX_HEADER_BYTES))
    else:  # NumPy has no public reader for version 3, whose field names are UTF-8
        length = min(int.from_bytes(stream.read(4), "little"), _MAX_HEADER_BYTES)
        fields = ast.literal_eval(stream.read(length).decode())
        header = Header(fields["shape"], fields["fortran_order"], npy_format.descr_to_dtype(fields["descr"]))
    if header.dtype.hasobject:
        raise Unreadable("holds pickled objects, which are never loaded: save numbers or text instead")
    expected = stream.tell() + math.prod(header.shape) * header.dtype.itemsize
    if size is not None and size != expected:
        cause = "it was cut short" if size < expected else "it may hold several arrays, one after another"
        raise ValueError(f"it has {size:,} bytes, but its header describes {expected:,}: {cause}")
    return header


@contextmanager
def opened_rows(open_stream: Open, header: Header) -> Iterator[ReadRows]:
    with open_stream() as stream:
        if read_header(stream) != header:
            raise ValueError("it changed during the import")
        if not header.fortran or len(header.shape) < 2:
            yield lambda start, stop: _read_next(stream, header, stop - start)
        elif isinstance(stream, BufferedReader) and isinstance(stream.raw, FileIO):
            offset = stream.tell()
            yield lambda start, stop: _read_across(stream, offset, header, start, stop)
        else:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(stream, unpacked)
                unpacked.flush()
                yield lambda start, stop: _read_across(unpacked, 0, header, start, stop)


def _read_next(stream: IO[bytes], header: Header, rows: int) -> np.ndarray:
    shape = (rows, *header.shape[1:])
    return np.frombuffer(stream.read(math.prod(shape) * header.dtype.itemsize), header.dtype).reshape(shape)


def _read_across(file: IO[bytes], offset: int, header: Header, start: int, stop: int) -> np.ndarray:
    """In Fortran order a row is spread over the file. Mapped pages count as memory, so map a window."""
    rows, columns = header.shape[0], math.prod(header.shape[1:])
    column_bytes = rows * header.dtype.itemsize
    step = max(1, _WINDOW_BYTES // column_bytes)
    block = np.empty((columns, stop - start), header.dtype)
    for first in range(0, columns, step):
        count = min(step, columns - first)
        window = np.memmap(file, header.dtype, "r", offset + first * column_bytes, (count, rows))
        block[first : first + count] = window[:, start:stop]
    return block.reshape(*header.shape[:0:-1], stop - start).T
