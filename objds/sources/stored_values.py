"""A view's stored values on their way to other tools, with stand-ins for the types that Arrow and JSON lack."""

import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from objds.errors import DataError
from objds.fetching.columns import Plan
from objds.format.arrays import Column
from objds.schema import DataAttribute
from objds.views.view import View

Piece = tuple[np.ndarray, list[Column]]
"""Some global rows, and their columns."""


def stored_pieces(view: View, attributes: Sequence[DataAttribute]) -> Iterator[Piece]:
    """All rows in their order, in pieces of bounded size. Only these attributes are fetched, and none is cached."""
    return view.scan(Plan(view.storage.shards, attributes))


def portable_numbers(values: np.ndarray) -> np.ndarray:
    """bfloat16 as float32, which holds it exactly, and complex numbers as a last dimension of two."""
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag], axis=-1)
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def as_text(values: np.ndarray, name: str) -> np.ndarray:
    """The values of a `string` attribute, as an array of `str` objects."""
    try:
        texts: np.ndarray = np.frompyfunc(bytes.decode, 1, 1)(values)
    except UnicodeDecodeError as error:
        raise DataError(
            f"{name!r} holds {error.object!r:.60}, which is not UTF-8 text. Leave it out of the columns, or export "
            f"it as bytes with --binary {shlex.quote(name)}"
        ) from None
    return texts
