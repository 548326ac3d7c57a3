"""The bytes that stand for text, JSON and images."""

import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from objds.errors import import_extra
from objds.format.casts import Refused
from objds.format.commit import check_depth
from objds.write.sizes import require_storable

_MAX_JSON_DEPTH = 100
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def encode_text(value: Any) -> bytes:
    try:
        if isinstance(value, str):
            require_storable(len(value))
            return value.encode()
        if isinstance(value, bytes):
            require_storable(len(value))
            value.decode()
            return bytes(value)
    except UnicodeError as error:
        raise Refused(f"it is not valid UTF-8 text ({error.reason})") from None  # type: ignore[attr-defined]
    raise Refused(f"expected text, got {type(value).__name__}")


def _encode_bytes(value: Any) -> bytes:
    if type(value) is bytes:  # Nothing is copied, so its size is checked with the batch's.
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        require_storable(value.nbytes if isinstance(value, memoryview) else len(value))
        return bytes(value)
    raise Refused(f"expected bytes, got {type(value).__name__}")


def _encode_json(value: Any) -> bytes:
    try:
        check_depth(value, _MAX_JSON_DEPTH)
    except ValueError:
        raise Refused(f"it is nested more than {_MAX_JSON_DEPTH} deep") from None
    try:
        _require_text_keys(value)
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise Refused(f"it can't be stored as JSON: {error}") from None


def _require_text_keys(value: Any) -> None:
    """JSON would silently turn the key 1 into "1"."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r:.40} is not text")
            _require_text_keys(item)
    elif isinstance(value, list | tuple):
        for item in value:
            _require_text_keys(item)


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        require_storable(2 * value.size)  # A digit and a comma each.
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _encode_image(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        value = _from_pixels(value)
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(value, pillow.Image):
        encoded = io.BytesIO()
        try:
            value.save(encoded, "PNG" if value.mode in _PNG_MODES else "TIFF")  # Both are lossless.
        except (OSError, ValueError) as error:
            raise Refused(f"Pillow can't encode it: {error}") from None
        return encoded.getvalue()
    if isinstance(value, str | os.PathLike):
        try:
            with open(value, "rb") as file:
                require_storable(os.fstat(file.fileno()).st_size)
                return _checked_image(file.read(), repr(os.fspath(value)))
        except (OSError, ValueError) as error:
            raise Refused(f"the image can't be read: {error}") from None
    if isinstance(value, bytes | bytearray | memoryview):
        return _checked_image(_encode_bytes(value), "it")
    raise Refused(f"expected a path, encoded bytes, a PIL image or its pixels, got {type(value).__name__}")


def _from_pixels(pixels: np.ndarray) -> Any:
    """Takes what reading an image gives."""
    is_gray = pixels.ndim == 2 and pixels.dtype in ("uint8", "uint16", "int32", "float32")
    has_channels = pixels.ndim == 3 and pixels.dtype == "uint8" and pixels.shape[2] in (2, 3, 4)
    if not (is_gray or has_channels) or not pixels.size:
        raise Refused(
            "an image's pixels are uint8 of shape (height, width, 2 to 4 channels), or (height, width) of uint8, "
            f"uint16, int32 or float32, not {pixels.dtype} of shape {pixels.shape}"
        )
    return import_extra("PIL.Image", "image", "The type image").fromarray(pixels)


def _checked_image(encoded: bytes, what: str) -> bytes:
    pillow = import_extra("PIL.Image", "image", "The type image")
    try:
        pillow.open(io.BytesIO(encoded)).close()  # Reads the header only.
    except (OSError, ValueError, pillow.DecompressionBombError):
        raise Refused(f"{what} is not an image that Pillow can open") from None
    return encoded


ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "str": encode_text,
    "bytes": _encode_bytes,
    "json": _encode_json,
    "image": _encode_image,
}
