"""Whether a folder is a Zarr store. It needs no package, since every source is asked."""

from pathlib import Path

from objds.importers.files.places import Place

METADATA_FILES = ("zarr.json", ".zmetadata", ".zgroup", ".zarray")


def is_store(folder: Place) -> bool:
    """A web server shows no folders, so there the name must tell."""
    if folder.suffix.lower() == ".zarr" or isinstance(folder, Path):
        return any((folder / name).is_file() for name in METADATA_FILES)
    return folder.is_dir() and any(entry.name in METADATA_FILES for entry in folder.iterdir())
