"""Finds the images, masks and sounds that are damaged, and those that readers would get only a part of."""

import io
from collections.abc import Iterator
from typing import Any, Self

from objds.datatypes.casts import Refused
from objds.datatypes.image import ORIENTATION
from objds.errors import DataError, import_extra
from objds.importers.options import flags
from objds.importers.surveying.survey import Part, Survey
from objds.schema import DataAttribute

_SHOWN = 1000
_BITS_PER_SAMPLE = 258
_SLOW_TO_DECODE = ("WEBP", "AVIF", "JPEG2000")


class Unread(bytes):
    """Stands for a file that couldn't be read."""

    cause: str

    @classmethod
    def because(cls, cause: str) -> Self:
        unread = cls()
        unread.cause = cause
        return unread


class MediaChecks:
    """Collects every bad image of an import, so that one run names them all."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._options = survey, survey.options
        self._skips: list[str] = []
        self._can_skip, self._noun = True, "image"
        self._other_type = ""

    @property
    def refusing(self) -> bool:
        return bool(self._survey.left_out) and not (self._options.on_error == "skip" and self._can_skip)

    def bad_rows(
        self, images: list[bytes], attribute: DataAttribute, part: Part, first_row: int
    ) -> Iterator[int]:
        name, datatype = attribute.name, attribute.datatype
        pillow = import_extra("PIL.Image", "image", "Importing images") if datatype.has_pixels else None
        for at, encoded in enumerate(images):
            file = part.files[first_row + at] if part.files else None
            try:
                losses = _losses(pillow, datatype, encoded, self._options.check)
            except ImportError:
                raise
            except Exception as error:  # Pillow's plugins raise many kinds
                self._noun = "image" if pillow else "sound"
                if isinstance(error, Refused):
                    self._other_type = flags("--type", [f"{name}={'image' if pillow else 'bytes'}"])
                where = file.path if file else f"{name!r} in {part.origin}, {part.locate(first_row + at)},"
                self._survey.left_out.append(f"{where} {_cause(pillow, encoded, error)}")
                self._skips += [file.name] if file else []
                self._can_skip &= not part.logs
                yield at
                continue
            for loss in losses:
                text = loss.format(keep=flags("--type", [f"{name}=bytes"]))
                self._survey.tally(text, file.name if file else f"{part.origin}, row {first_row + at}")

    def require_none(self) -> None:
        if not self.refusing:
            return
        bad = self._survey.left_out
        lines = "".join(f"\n{line}." for line in bad[:_SHOWN])
        more = f"\n... and {len(bad) - _SHOWN:,} more." if len(bad) > _SHOWN else ""
        ways = ["--on-error skip"] * self._can_skip + [flags("--skip", self._skips)] * (
            0 < len(self._skips) <= 20
        )
        raise DataError(
            f"{len(bad):,} {self._noun}{' is' if len(bad) == 1 else 's are'} bad:{lines}{more}\nReplace them"
            + (f", or leave them out with {' or with '.join(ways)}" if ways else ".")
            + f"\nTo keep files of another kind as they are, pass {self._other_type}" * bool(self._other_type)
        )


def _cause(pillow: Any, encoded: bytes, error: Exception) -> str:
    if isinstance(encoded, Unread):
        return encoded.cause
    if isinstance(error, Refused):
        return error.cause.removeprefix("it ")
    if pillow is None:
        return f"is damaged ({error})"
    if isinstance(error, pillow.DecompressionBombError):
        return f"is too large for Pillow ({error})"
    return "is not an image" if isinstance(error, pillow.UnidentifiedImageError) else f"is damaged ({error})"


def _losses(pillow: Any, datatype: Any, encoded: bytes, decode: bool) -> list[str]:
    losses = _inspect(pillow, encoded, decode) if pillow else []
    if datatype.holds_classes or not pillow:
        datatype.require_valid(encoded, "it")
    if decode and not pillow:
        datatype.decode(encoded)
    return losses


def _inspect(pillow: Any, encoded: bytes, decode: bool) -> list[str]:
    """What a reader would lose. Raises if the image is damaged."""
    losses = []
    with pillow.open(io.BytesIO(encoded)) as image:
        if _loses_bits(image, encoded):
            losses.append("have 16 bits a channel, and read as 8. With {keep} you can decode them yourself")
        if _is_turned(pillow, image):
            losses.append("have an EXIF orientation, which reading doesn't apply")
        # A phone's JPEG keeps a preview or a depth map as further frames.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            losses.append(
                "have several pages or frames, and read as the first. With {keep} you can decode all"
            )
        if image.format == "PNG" and not decode:
            image.verify()
        elif decode or not _looks_whole(image, encoded):
            image.load()
    return losses


def _looks_whole(image: Any, encoded: bytes) -> bool:
    if image.format in ("JPEG", "MPO"):
        return encoded.endswith(b"\xff\xd9")
    return image.format in _SLOW_TO_DECODE


def _loses_bits(image: Any, encoded: bytes) -> bool:
    if image.mode.startswith(("I", "F")):
        return False
    if image.format == "PNG":
        return encoded[24] == 16
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(_BITS_PER_SAMPLE, (1,))) > 8)
    if image.format == "PPM":
        arguments = image.tile[0][3]
        return isinstance(arguments, tuple) and isinstance(arguments[-1], int) and arguments[-1] > 255
    return False


def _is_turned(pillow: Any, image: Any) -> bool:
    if image.format == "TIFF":
        return image.tag_v2.get(ORIENTATION, 1) in range(2, 9)
    if "exif" not in image.info:
        return False
    try:
        (tags := pillow.Exif()).load(image.info["exif"])
        return tags.get(ORIENTATION, 1) in range(2, 9)
    except Exception:  # Broken tags harm no pixel.
        return False
