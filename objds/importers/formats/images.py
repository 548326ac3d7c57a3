"""A folder of images or of sounds, each of which is a row."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from objds.datatypes.registry import kind_of
from objds.importers.copying.media_checks import Unread
from objds.importers.files.places import Place, SourceFile, file_size, read_whole
from objds.importers.formats.class_folders import ClassFolders
from objds.importers.formats.masks import paired_masks
from objds.importers.surveying.batches import BATCH_BYTES, RawBatch
from objds.importers.surveying.survey import Part, Survey
from objds.names import listing
from objds.schema import DataAttribute
from objds.views.classes import LABEL

_BATCH_ROWS = 1024


def survey_images(files: Sequence[SourceFile], survey: Survey) -> None:
    image = DataAttribute("image", "image")
    if (pairs := paired_masks(files, survey)) is None:
        folders = ClassFolders(files, survey, "image")
        _add_part(folders, {image: folders.files}, survey)
    else:
        folders = ClassFolders(list(pairs.images), survey, "image", looks_around=False)
        images = [pairs.images[file] for file in folders.files]
        _add_part(folders, {image: images, pairs.attribute: pairs.masks_of(images)}, survey)


def survey_sounds(files: Sequence[SourceFile], survey: Survey) -> None:
    folders = ClassFolders(files, survey, "sound")
    _add_part(folders, {DataAttribute("audio", "audio"): folders.files}, survey)


def _add_part(
    folders: ClassFolders, contents: Mapping[DataAttribute, list[SourceFile]], survey: Survey
) -> None:
    """`contents` has each attribute's file for every row. The first attribute's names the row."""
    schema, files = folders.schema(list(contents)), next(iter(contents.values()))
    rows = zip(*contents.values(), strict=True)
    sizes = [sum(file_size(file.path) for file in row if file.path.is_file()) for row in rows]

    def batch(run: slice) -> RawBatch:
        values: RawBatch = {LABEL: folders.labels[run], "path": [file.name for file in files[run]]}
        for attribute, its in contents.items():
            if attribute in schema:
                is_checked = kind_of(survey.expected_type(attribute.name) or attribute.type).is_media
                values[attribute.name] = (_read if is_checked else read_whole)(
                    [file.path for file in its[run]]
                )
        return {attribute.name: values[attribute.name] for attribute in schema}

    def read() -> Iterator[RawBatch]:
        start = pending = 0
        for stop, size in enumerate(sizes, 1):
            pending += size
            if pending >= BATCH_BYTES or stop - start == _BATCH_ROWS or stop == len(sizes):
                yield batch(slice(start, stop))
                start, pending = stop, 0

    part = Part(listing(map(str, survey.sources), 3), schema, len(files), sum(sizes), read, files=files)
    survey.parts.append(part)
    if folders.name_classes([part]) and survey.options.shuffle is None and len(folders.classes) > 1:
        survey.note("The rows are sorted by class. To train through a small cache, import with --shuffle.")


def _read(places: Sequence[Place]) -> list[bytes]:
    """The files' bytes, with a stand-in for each file that can't be read, which the checks then report."""
    if not all(isinstance(place, Path) for place in places):
        with suppress(FileNotFoundError):
            return read_whole(places)
    return list(map(_read_one, places))


def _read_one(place: Place) -> bytes:
    try:
        return read_whole([place])[0]
    except (FileNotFoundError, PermissionError) as error:
        return Unread.because(f"can't be read ({error.strerror or error})")
