"""From stored bytes to the values that users get."""

import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from objds.errors import DataError, import_extra
from objds.format.arrays import Ragged
from objds.schema import DataAttribute

_ORIENTATION = 274
_UNDO_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def ragged_values(
    column: Ragged, attribute: DataAttribute, rows: np.ndarray, decode: bool = True
) -> list[Any]:
    """One value a row. Without `decode`, json and image values stay the bytes that were stored."""
    bounds = zip(column.starts.tolist(), column.stops.tolist(), strict=True)
    if column.shapes is not None:
        data, dtype = column.data, attribute.dtype
        return [
            np.ndarray(shape, dtype, data, start)
            for (start, _), shape in zip(bounds, column.shapes.tolist(), strict=True)
        ]
    convert = _DECODERS[attribute.type] if decode or attribute.type == "str" else bytes
    view, values = column.data.data, []
    try:
        for start, stop in bounds:
            values.append(convert(view[start:stop]))
    except (ValueError, OSError, SyntaxError, RecursionError) as error:
        raise DataError(
            f"Row {rows[len(values)]} of attribute {attribute.name!r} is as it was saved, but is no valid "
            f"{attribute.type}: {error}. Leave it out with select, or save it again."
        ) from error
    return values


def _decode_image(encoded: memoryview) -> np.ndarray:
    pillow = import_extra("PIL.Image", "image", "The type image")
    try:
        with pillow.open(io.BytesIO(encoded)) as opened:
            image = _as_stored(pillow, opened)
            if image.mode in ("P", "PA", "CMYK", "YCbCr"):
                return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
            pixels = np.array(image.convert("L") if image.mode == "1" else image)
    except pillow.DecompressionBombError as error:
        raise ValueError(error) from None
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _as_stored(pillow: Any, image: Any) -> Any:
    """Pillow applies the EXIF orientation of a TIFF, and of no other format."""
    undo = _UNDO_ORIENTATION.get(image.tag_v2.get(_ORIENTATION)) if image.format == "TIFF" else None
    return image if undo is None else image.transpose(pillow.Transpose[undo])


_DECODERS: dict[str, Callable[[memoryview], Any]] = {
    "str": lambda encoded: str(encoded, "utf-8"),
    "bytes": bytes,
    "json": lambda encoded: json.loads(str(encoded, "utf-8")),
    "image": _decode_image,
}
