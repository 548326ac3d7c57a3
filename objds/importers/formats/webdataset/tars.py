"""A tar's files, grouped into rows."""

import io
import re
import tarfile
from collections.abc import Callable, Generator
from typing import Self, TypeVar

from objds.errors import DataError
from objds.importers.files.places import Place, decompressed
from objds.importers.finding.search import is_hidden

LEFT_OUT = "Files in the tars that are hidden or have no extension were left out."
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_MAX_MEMBER_BYTES = 2**32

Taken = TypeVar("Taken")
Take = Callable[[str, tarfile.TarInfo, Callable[[], bytes]], Taken]
"""Gets a member's extension, its header, and what reads it."""


class _StrictInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile takes a header that is damaged or cut short for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(
                f"it is no tar file, or is cut short or damaged at byte {archive.offset:,}"
            ) from None


def is_compressed(path: Place) -> bool:
    with decompressed(path) as file:
        return not _can_skip(file)


def rows_in(
    path: Place, take: Take[Taken], note: Callable[[str], None]
) -> Generator[tuple[str, dict[str, Taken]], None, None]:
    """Each row's key, and by extension what `take` makes of its files."""
    key, contents = "", dict[str, Taken]()
    with (
        decompressed(path) as file,
        tarfile.open(
            fileobj=file, mode="r:" if _can_skip(file) else "r|", tarinfo=_StrictInfo, bufsize=2**16
        ) as archive,
    ):

        def read() -> bytes:
            assert member is not None
            if member.issparse():
                return archive.extractfile(member).read()  # type: ignore[union-attr]
            archive.fileobj.seek(member.offset_data)
            if len(data := archive.fileobj.read(member.size)) < member.size:
                raise ValueError(f"it is cut short in {member.name!r}")
            return data

        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            name = member.name.removeprefix("./")
            if member.isdir():
                continue
            if is_hidden(name) or not (match := _MEMBER.fullmatch(name)):
                note(LEFT_OUT)
                continue
            if not member.isfile() or member.size > _MAX_MEMBER_BYTES:
                raise DataError(
                    f"{path}: {name!r} is a link, or has over {_MAX_MEMBER_BYTES:,} bytes. For links, pack the "
                    "files again with `tar --dereference --hard-dereference`."
                )
            if match[1] != key:
                yield from [(key, contents)] if contents else []
                key, contents = match[1], {}
            if (ending := match[2].lower()) in contents:
                raise DataError(f"{path} holds {name!r} twice. Give each row a key of its own.")
            contents[ending] = take(ending, member, read)
        # Reading to the end also checks a compressor's checksum.
        while piece := archive.fileobj.read(2**16):
            if piece.strip(b"\0"):
                raise ValueError("more follows the end of the archive, as when tars are joined with cat")
    yield from [(key, contents)] if contents else []


def _can_skip(file: object) -> bool:
    return isinstance(file, io.BufferedReader) and file.seekable()
