"""Which format a file has, by its name and by its first bytes."""

from collections import Counter
from collections.abc import Sequence

from objds.errors import ConfigError, DataError, NotFoundError
from objds.importers.files.endings import KIND_OF
from objds.importers.files.places import Place, SourceFile, file_size, split_ending
from objds.importers.registry import FORMAT_OF, FORMATS
from objds.importers.surveying.survey import reading

_STREAMED = [name for name, entry in FORMATS.items() if entry.streamed]
_COMPANIONS = [name for name, entry in FORMATS.items() if entry.companion]
_RECORDINGS = ("audio", "video")
_MAGIC = {magic: entry.name for entry in FORMATS.values() for magic in entry.magic}
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_NAMES_BYTES = 2**20
_LOOKALIKES = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "netCDF-3, not netCDF-4. Convert it: nccopy -k nc4 OLD.nc NEW.nc",
    (b"\x0e\x03\x13\x01",): "HDF4, not HDF5. Convert it with h4toh5.",
    (b"MATLAB",): "an older MATLAB file. Save it again with the option -v7.3.",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Fetch that with `git lfs pull`.",
    (b"<!DOCTYPE html", b"<!doctype html", b"<html"): "a web page, not the data. Download it again.",
    (b"\xd0\xcf\x11\xe0",): "an Excel workbook, or another Office file. Save it as CSV.",
}


def format_in_folder(path: Place, wanted: str | None) -> str | None:
    """The format of a file in a folder, by its name alone, or a backup such as run.h5.bak would be imported too."""
    if not path.suffix:
        is_data = wanted not in ("images", *_RECORDINGS) and path.is_file() and not path.name.startswith("_")
        return _sniff(path) if is_data else None
    ending, is_compressed = split_ending(path.name)
    if _is_token_file(path):
        return "megatron"
    if ending == ".json" and wanted == "jsonl":
        return wanted
    if ending == ".arrow" and path.name.startswith("cache-"):  # Hugging Face's map() leaves its results here
        return None
    kind = FORMAT_OF.get(ending)
    return kind if kind in _STREAMED or not is_compressed else None


def media_tables(found: Sequence[tuple[SourceFile, str | None]]) -> list[SourceFile]:
    """The `metadata.*` files with a column of file names, if what lies beside them is media."""
    tables = [file for file, kind in found if kind and file.path.name in _METADATA]
    others = [(file, kind) for file, kind in found if file.path.name not in _METADATA] if tables else []
    if any(kind not in (None, "images", *_RECORDINGS, *_COMPANIONS) for _, kind in others):
        return []
    if not any(split_ending(file.name)[0] in KIND_OF for file, _ in others):
        return []
    return [file for file in tables if _names_files(file.path)]


def _names_files(table: Place) -> bool:
    """Columns are named at the start of text, and at the end of Parquet."""
    with reading(table), table.open("rb") as file:
        if table.suffix == ".parquet":
            file.seek(max(0, file_size(table) - _NAMES_BYTES))
        return b"file_name" in file.read(_NAMES_BYTES)


def format_of_named(path: Place, wanted: str | None) -> str:
    if not path.exists():
        raise NotFoundError(f"The source {path} does not exist.")
    if not path.is_file():
        raise DataError(f"The source {path} is not an ordinary file or folder. Save it to a file first.")
    ending, is_compressed = split_ending(path.name)
    by_name = "jsonl" if ending == ".json" else "megatron" if _is_token_file(path) else FORMAT_OF.get(ending)
    kind = _sniff(path) or (wanted if wanted in _STREAMED else by_name or wanted)
    if kind is None:
        refuse_lookalike(path)
        raise DataError(
            f"Neither the name nor the contents of {path} tell its format. If it is one of "
            f"{', '.join(_COMPANIONS)}, say which with --from. Else save its rows with DataSaver."
        )
    if is_compressed and kind not in _STREAMED and not _sniff(path):
        raise DataError(f"{path} is compressed as a whole, and {kind} is read in place. Unpack it first.")
    if wanted and kind != wanted:
        raise DataError(f"{path} is a file of the format {kind}, not {wanted}. Leave --from out.")
    return kind


def refuse_lookalike(path: Place) -> None:
    """Names what a file is, where its reader would only call it damaged."""
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    for magics, what in _LOOKALIKES.items():
        if start.startswith(magics) and not start.startswith(b"MATLAB 7.3"):
            raise DataError(f"{path} is {what}")


def choose_format(found: Sequence[tuple[str, str | None]], where: str) -> str:
    """The format of a folder's data, from each file's name and format."""
    counts = Counter(kind for _, kind in found if kind)
    if not counts:
        raise DataError(
            f"Found nothing to import among the {len(found):,} files in {where}. The formats are "
            f"{', '.join(FORMATS)}. Name a file with another extension by itself, or pass --from json for "
            ".json files."
        )
    companions = Counter({kind: counts.pop(kind) for kind in _COMPANIONS if kind in counts})
    recordings = Counter({kind: counts.pop(kind) for kind in _RECORDINGS if kind in counts})
    in_subfolders = sum(kind == "images" and "/" in name for name, kind in found)
    if in_subfolders < counts.total() - counts["images"]:
        del counts["images"]  # plots and previews beside the data
    # Beside other data, recordings are mostly demonstrations.
    counts = counts or (recordings if recordings.total() > companions.total() else companions)
    if len(counts) > 1:
        mix = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
        raise ConfigError(f"{where} holds files of several formats ({mix}). Choose one with --from.")
    return next(iter(counts))


def _is_token_file(path: Place) -> bool:
    """Other formats use Megatron's two extensions too, but seldom both."""
    other = {".bin": ".idx", ".idx": ".bin"}.get(path.suffix)
    return other is not None and (path.parent / (path.stem + other)).is_file()


def _sniff(path: Place) -> str | None:
    with reading(path), path.open("rb") as file:
        start = file.read(8)
        if known := next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None):
            return known
        # These may hold an HDF5 file just where a user block would end.
        is_container = FORMAT_OF.get(split_ending(path.name)[0]) in ("arrow", "webdataset")
        offset, size = 256, 0 if is_container else file_size(path)
        while start != _HDF5_MAGIC and (offset := 2 * offset) < size:  # after a user block
            file.seek(offset)
            start = file.read(8)
        return "hdf5" if start == _HDF5_MAGIC else None
