"""From stored bytes to the values that users get."""

import io
import json
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from objds.errors import DataError, import_extra
from objds.format.arrays import Ragged
from objds.prefetch import wanted
from objds.schema import DataAttribute

ORIENTATION = 274
_UNDO_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


class DecodeError(DataError):
    """Values are as they were saved, and can't be decoded."""

    causes: dict[int, str]
    """For each place in the batch that failed."""


def ragged_values(
    column: Ragged, attribute: DataAttribute, rows: np.ndarray, decode: bool = True
) -> list[Any]:
    """One value a row. Without `decode`, json and image values stay the bytes that were stored."""
    if column.shapes is not None:
        data, dtype = column.data, attribute.dtype
        return [
            np.ndarray(shape, dtype, data, start)
            for start, shape in zip(column.starts.tolist(), column.shapes.tolist(), strict=True)
        ]
    return each_value(
        _DECODERS[attribute.type if decode or attribute.type == "str" else "bytes"], column, attribute, rows
    )


def each_value(
    convert: Callable[[memoryview, int], Any], column: Ragged, attribute: DataAttribute, rows: np.ndarray
) -> list[Any]:
    """`convert(bytes, place)` for each row. The error names the first row that failed, and knows all."""
    view, values, causes = column.data.data, [], dict[int, str]()
    first: Exception | None = None
    is_wanted = wanted()
    for place, (start, stop) in enumerate(zip(column.starts.tolist(), column.stops.tolist(), strict=True)):
        if not is_wanted:
            raise CancelledError
        try:
            values.append(convert(view[start:stop], place))
        except (MemoryError, ImportError):  # No fault of the row's.
            raise
        except Exception as error:
            first = first or error
            causes[place] = (
                f"Row {rows[place]} of attribute {attribute.name!r} is as it was saved, but can't be decoded: "
                f"{type(error).__name__}: {str(error).strip().rstrip('.'):.300}"
            )
    if not causes:
        return values
    failure = DecodeError(f'{causes[min(causes)]}. Leave it out with select, or pass on_error="substitute".')
    failure.causes = causes
    raise failure from first


def _decode_image(encoded: memoryview) -> np.ndarray:
    pillow = import_extra("PIL.Image", "image", "The type image")
    with pillow.open(io.BytesIO(encoded)) as opened:
        image = _as_stored(pillow, opened)
        if image.mode in ("P", "PA", "CMYK", "YCbCr"):
            return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        pixels = np.array(image.convert("L") if image.mode == "1" else image)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _as_stored(pillow: Any, image: Any) -> Any:
    """Pillow applies the EXIF orientation of a TIFF, and of no other format."""
    undo = _UNDO_ORIENTATION.get(image.tag_v2.get(ORIENTATION)) if image.format == "TIFF" else None
    return image if undo is None else image.transpose(pillow.Transpose[undo])


_DECODERS: dict[str, Callable[[memoryview, int], Any]] = {
    "str": lambda encoded, _: str(encoded, "utf-8"),
    "bytes": lambda encoded, _: bytes(encoded),
    "json": lambda encoded, _: json.loads(str(encoded, "utf-8")),
    "image": lambda encoded, _: _decode_image(encoded),
}
