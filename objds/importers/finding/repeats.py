"""A source that the dataset has already is skipped, and one that has changed since is refused."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from objds.errors import DataError
from objds.format.digest import digest_of
from objds.importers.files.places import Place, SourceFile, state_of
from objds.importers.finding.splits import ALL
from objds.importers.options import flags
from objds.importers.registry import Format
from objds.importers.surveying.batches import RawBatch, length
from objds.importers.surveying.record import address_of
from objds.importers.surveying.survey import Part, Survey, reading
from objds.names import listing


def new_sources(found: Sequence[SourceFile], entry: Format, survey: Survey) -> list[SourceFile]:
    """The files or folders that are to be imported now. They are noted in `survey.taken`."""
    new = list(compress(found, _are_new(found, survey, entry.state_of if entry.folder_state else None)))
    for folder, listed in survey.tables.items():
        _require_only_grown(folder, listed, survey)
    return new


def _require_only_grown(folder: Place, listed: Sequence[Place], survey: Survey) -> None:
    """A manifest that has dropped a file may hold its rows again in a new one, as after Delta's OPTIMIZE."""
    known = {} if survey.options.again else survey.stored.past.imported.files
    real_folders: dict[Path, str] = {}
    addresses = {address_of(_real(place, real_folders), "") for place in listed}
    counter = address_of(_real(folder, real_folders), "files taken")
    still_listed = len(addresses & known.keys())
    if still_listed < int(known.get(counter, 0)):
        raise DataError(
            f"{folder} was rewritten after {survey.stored.url} took its rows, so its new files may hold those "
            "again. To replace all rows, give all sources and --refresh"
        )
    survey.taken.files[counter] = str(still_listed + len(addresses & survey.taken.files.keys()))


def drop_known_rows(survey: Survey) -> None:
    """Drop the files that were imported before, where each row is a file.

    This comes last, since it takes all files to tell their classes and splits.
    """
    for part in survey.parts:
        if not all(is_new := _are_new(part.files, survey)):
            _keep_rows(part, np.array(is_new))
    survey.parts[:] = [part for part in survey.parts if part.rows or not survey.taken.known]


def _are_new(
    found: Sequence[SourceFile], survey: Survey, own_state: Callable[[Place], str] | None = None
) -> list[bool]:
    options, taken = survey.options, survey.taken
    past = survey.stored.past
    known = {} if options.again else past.imported.files or past.unlisted_links
    real_folders: dict[Path, str] = {}
    are_new, changed = [], []
    for file in found:
        with reading(file.path):
            is_folder = own_state is None and not file.path.is_file() and file.path.is_dir()
            state = (own_state or (_folder_state if is_folder else _file_state))(file.path)
        inside = (options.split or "") if is_folder or file.split == ALL else options.group
        address = address_of(_real(file.path, real_folders), inside + _spelled(options.sel))
        are_new.append(address not in known)
        if address not in known:
            taken.files[address], taken.sources[str(file.path)] = state, (file.name, address)
        elif state == known[address] or (known[address].endswith(":") and state.startswith(known[address])):
            taken.known.append(file.path)
            survey.tally(
                "are in the dataset already, and were skipped (--again adds them)", file.name, "sources"
            )
        else:
            changed.append(file)
    if changed:
        raise DataError(
            f"{listing((str(file.path) for file in changed), 3)} changed after {survey.stored.url} took its rows. "
            "To replace all rows, give all sources and --refresh. To add these beside their earlier rows, give only "
            f"these and --again. To keep the earlier rows, pass {flags('--skip', [one.name for one in changed], 200)}"
        )
    return are_new


def _spelled(sel: Mapping[str, Any]) -> str:
    """Other parts of a file are other sources. The command gives as text what Python gives as numbers."""
    return "".join(
        f"\0{name}={list(map(str, (one.start, one.stop, one.step) if isinstance(one, slice) else np.ravel(one)))}"
        for name, one in sorted(sel.items())
    )


def _real(place: Place, real_folders: dict[Path, str]) -> str:
    if not isinstance(place, Path):
        return str(place)
    if place.is_symlink() or place.name in ("", ".."):
        return os.path.realpath(place)
    if place.parent not in real_folders:
        real_folders[place.parent] = os.path.realpath(place.parent)
    return os.path.join(real_folders[place.parent], place.name)


def _file_state(place: Place) -> str:
    """A missing image is reported with the other bad ones."""
    return "{}:{}".format(*state_of(place)) if place.is_file() else "missing"


def _folder_state(folder: Place) -> str:
    def below(parent: Place) -> Iterator[str]:
        for entry in sorted(list[Place](parent.iterdir()), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            yield entry.name
            is_followed = entry.is_dir() and not (isinstance(entry, Path) and entry.is_symlink())
            yield from below(entry) if is_followed else [_file_state(entry)]

    return digest_of(os.fsencode(f"{text}\0") for text in below(folder))


def _keep_rows(part: Part, kept: np.ndarray) -> None:
    read, locate, rows = part.read, part.locate, np.flatnonzero(kept)

    def read_kept() -> Iterator[RawBatch]:
        start = 0
        for batch in read():
            own = kept[start : start + length(batch)]
            start += len(own)
            if own.any():
                yield {
                    name: values[own] if isinstance(values, np.ndarray) else list(compress(values, own))
                    for name, values in batch.items()
                }

    part.read, part.locate = read_kept, lambda row: locate(int(rows[row]))
    part.files, part.rows, part.size = list(compress(part.files, kept)), len(rows), None
