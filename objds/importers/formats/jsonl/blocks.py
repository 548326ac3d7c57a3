"""pyarrow's reading of a block of JSON Lines, where that is safe and exact."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pa_json

from objds.importers.formats.jsonl import types as json_types
from objds.importers.formats.jsonl.types import JSON
from objds.importers.tabular.columns import leaves

BASE64 = pa.binary()
Types = dict[str, Any]

_PIECE_BYTES = 2**18
_DEEPEST = 2000


def parsed(block: bytes, types: Types, names: list[str]) -> Any:
    """pyarrow's reading of these columns, or None unless it is sure to be exact."""
    if any(types[name] in (JSON, BASE64) for name in names) or not _is_safe(block):
        return None
    schema = pa.schema([(name, types[name]) for name in names])
    options = pa_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="infer")
    # Pieces that fit the processor's cache parse a quarter faster, but a line must fit a piece.
    for size in (_PIECE_BYTES, len(block) + 1):
        with suppress(pa.ArrowException):
            pieces = pa_json.ReadOptions(use_threads=False, block_size=size)
            table = pa_json.read_json(pa.BufferReader(block), pieces, options)
            break
    else:
        return None
    if not set(table.column_names) <= types.keys() or table.select(names).schema != schema:
        return None
    table = table.select(names).combine_chunks()
    for values in (leaf for column in table.columns for chunk in column.chunks for leaf in leaves(chunk)):
        if values.type == pa.float64():  # An integer among them may have been rounded.
            bounds = pc.min_max(values).as_py()
            if max(bounds["max"] or 0, -(bounds["min"] or 0)) >= json_types.EXACT_IN_FLOAT64:
                return None
    return table


def _is_safe(block: bytes) -> bool:
    """Before version 27, pyarrow takes any bytes for text, and crashes on deep nesting and on a line `null`."""
    try:
        bounds = pa.py_buffer(np.array([0, len(block)], np.int64))
        pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, pa.py_buffer(block)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    codes = np.frombuffer(block, np.uint8)
    firsts = np.append(codes[:1], codes[np.flatnonzero(codes[:-1] < ord(" ")) + 1])
    if np.any((firsts >= ord(" ")) & (firsts != ord("{"))):
        return False
    folded = codes | 0x20  # Square brackets become curly ones.
    opens, closes = np.flatnonzero(folded == ord("{")), np.flatnonzero(folded == ord("}"))
    depths = np.arange(len(opens)) - closes.searchsorted(opens)
    # Brackets in strings count too, so the depth is taken from its lowest point so far.
    return bool((depths - np.minimum.accumulate(depths)).max(initial=0) < _DEEPEST)
