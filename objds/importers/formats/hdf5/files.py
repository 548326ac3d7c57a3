"""Opening users' HDF5 files and walking them. Only h5py is used: PyTables would unpickle their attributes."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from objds.errors import DataError, import_extra
from objds.importers.files.places import Place
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.formats.hdf5.bit_fields import attribute, with_bit_fields
from objds.importers.surveying.survey import PartBuilder, Survey, Unreadable, reading
from objds.importers.variables.base import NotText
from objds.importers.variables.constants import MAX_METADATA_BYTES
from objds.schema import MAX_NAME_DEPTH

_MAX_OBJECTS = 100_000
_BOOKKEEPING = re.compile(
    r"CLASS|VERSION|FLAVOR|EXTDIM|NROWS|PSEUDOATOM|FILTERS|AUTO_INDEX|PYTABLES_FORMAT_VERSION"
    r"|FIELD_\d+_(NAME|FILL)|MATLAB_\w+|H5PATH|DIMENSION_LIST|REFERENCE_LIST|_Netcdf4\w+|_NCProperties"
)


def open_hdf5(path: Place, origin: object = None) -> Any:
    try:
        with reading(origin or path):
            return h5py.File(path if isinstance(path, Path) else path.open("rb"), "r")
    except DataError:
        refuse_lookalike(path)
        raise


def walk(
    group: Any, table: PartBuilder, survey: Survey, is_whole: Callable[[Any], bool]
) -> Iterator[tuple[str, Any]]:
    """The datasets below a group, by relative name. A MATLAB object counts as one, as does what `is_whole`."""
    visited = 0

    def below(parent: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal visited
        keys = list(members(parent, survey))
        table.options.offer([prefix + key for key in keys])
        for key in keys:
            name, node = prefix + key, None
            if (visited := visited + 1) > _MAX_OBJECTS or len(above) > MAX_NAME_DEPTH:
                raise DataError(
                    f"{table.origin} holds over {_MAX_OBJECTS:,} objects, or groups over {MAX_NAME_DEPTH} "
                    "deep. Choose a part of it with --group."
                )
            if name in table.options.skip:
                table.options.wants(name)
                continue
            with table.trying(name):
                node = follow(parent, key)
            if isinstance(node, h5py.Dataset) or (
                node is not None and (_is_matlab_object(node) or is_whole(node))
            ):
                yield name, node
            elif isinstance(node, h5py.Group) and node.id in above:
                survey.note(f"{name!r} links to a group above it, and was not followed.")
            elif isinstance(node, h5py.Group):
                keep_attributes(survey, table.origin, name, node)
                yield from below(node, f"{name}/", (*above, node.id))

    keep_attributes(survey, table.origin, "/", group)
    return below(group, "", (group.id,))


def members(group: Any, survey: Survey) -> Iterator[str]:
    for key in group:
        if isinstance(key, bytes):
            raise DataError(f"{group.file.filename} holds the name {key!r}, which is not UTF-8. Rename it.")
        if key.startswith("_i_") and key[3:] in group:
            survey.note("PyTables' search indexes were left out: they hold no data of their own.")
        elif key not in ("#refs#", "#subsystem#"):  # MATLAB's cells point into these
            yield key


def follow(group: Any, key: str) -> Any:
    link = group.get(key, getlink=True)
    if isinstance(link, h5py.HardLink):
        return with_bit_fields(group[key])
    if isinstance(link, h5py.ExternalLink):
        _find_beside(link.filename, group.file)
    try:
        node = group[key]
    except (KeyError, RuntimeError):
        raise Unreadable(f"is a link to {link.path!r}, which does not exist") from None
    _require_from_beside(node, group.file)
    return with_bit_fields(node)


def virtual_sources(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Each mapping of a virtual dataset with its source, which is open until the next."""
    file = dataset.file
    for mapping in dataset.virtual_sources():
        name, inner = mapping.file_name, mapping.dset_name
        with nullcontext(file) if name == "." else open_hdf5(_find_beside(name, file)) as other:
            source = other.get(inner)
            if not isinstance(source, h5py.Dataset) or source.is_virtual:
                raise Unreadable(f"is virtual, and its source {inner!r} in {name!r} is missing or virtual")
            _require_from_beside(source, other)
            yield mapping, source


def require_readable(dataset: Any) -> None:
    """Refuse what HDF5 would read from elsewhere, or would silently replace with fill values."""
    if dataset.external:
        raise Unreadable("keeps its values in raw files outside the HDF5 file")
    if dataset.is_virtual:
        for _, source in virtual_sources(dataset):
            require_readable(source)
    settings = dataset.id.get_create_plist()
    for index in range(settings.get_nfilters()):
        code, _, _, label = settings.get_filter(index)
        described = f"the HDF5 filter {code} {repr(label[:30]).removeprefix('b')}"
        if not h5py.h5z.filter_avail(code):
            import_extra("hdf5plugin", "hdf5plugin", f"Reading {dataset.name!r}, which uses {described},")
        if not h5py.h5z.filter_avail(code):
            raise Unreadable(f"uses {described}, which neither h5py nor hdf5plugin has: repack it with gzip")


def text_attribute(node: Any, name: str) -> str | None:
    value = attribute(node, name)
    if (
        isinstance(value, np.ndarray) and value.size == 1
    ):  # as netCDF stores an attribute of its type `string`
        value = value.item()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise NotText(
                f"The HDF5 attribute {name!r} of {node.name!r} is {bytes(value)!r:.60}, which is not UTF-8. "
                "Save it as UTF-8, or take the stored numbers with --raw"
            ) from None
    return value if isinstance(value, str) else None


def keep_attributes(survey: Survey, origin: str, name: str, node: Any) -> None:
    kept = {}
    for key in node.attrs:
        if _BOOKKEEPING.fullmatch(str(key)):
            continue
        try:
            value = attribute(node, key)
            if np.asarray(value).nbytes > MAX_METADATA_BYTES:
                raise ValueError(key)
            plain = plain_value(value)
        except (OSError, TypeError, ValueError, KeyError):
            survey.note(
                f"The HDF5 attribute {key!r} of {name!r} was left out: JSON can't hold it, or it is not UTF-8."
            )
            continue
        if key != "TITLE" or plain:
            kept[str(key)] = plain
    if kept:
        survey.metadata.setdefault(origin, {})[name] = kept


def plain_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, str | int | float):
        return value
    raise TypeError(type(value))


def _is_matlab_object(node: Any) -> bool:
    return isinstance(node, h5py.Group) and text_attribute(node, "MATLAB_class") not in (None, "struct")


def _require_from_beside(node: Any, file: Any) -> None:
    if node.id.fileno != file.id.fileno:
        _find_beside(os.path.join(os.getcwd(), node.file.filename), file)


def _find_beside(name: str, file: Any) -> Path:
    """The file that HDF5 opens for a name in `file`. It may be a symbolic link, as in a download cache."""
    if file.driver == "fileobj":
        raise Unreadable("points to another file, which HDF5 can follow only on disk: download the folder")
    opened = Path(file.filename).absolute()
    folder, real_folder = opened.parent, opened.resolve().parent
    # HDF5 looks beside the file, in the working folder, and then beside what the file links to.
    tried = [folder / name, Path.cwd() / name, real_folder / name]
    path = next((one for one in tried if one.is_file()), tried[0])
    # A stranger's file must not make the import upload other files of this machine.
    is_below = path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts
    if not is_below and not any(map(path.resolve().is_relative_to, (folder.resolve(), real_folder))):
        raise Unreadable(f"points to {name!r}, outside the folder of its file: import that file itself")
    if not path.is_file():
        raise Unreadable(f"points to the file {name!r}, which is missing")
    return path
