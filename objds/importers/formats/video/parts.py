"""Video files, each of which is a log: in class folders, or named by a table."""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from objds.errors import AccessError, DataError
from objds.importers.files.places import Place, SourceFile, read_whole
from objds.importers.finding.repeats import new_sources
from objds.importers.formats.class_folders import ClassFolders
from objds.importers.formats.video.files import BadVideo, VideoFile, constant_array, leave_out, log_part
from objds.importers.registry import FORMATS
from objds.importers.surveying.batches import length
from objds.importers.surveying.survey import Part, Survey
from objds.schema import DataAttribute
from objds.views.classes import LABEL


def survey_videos(files: Sequence[SourceFile], survey: Survey) -> None:
    folders, video, bad = ClassFolders(files, survey, "video"), DataAttribute("video", "video"), []
    schema, new = folders.schema([video]), set(new_sources(folders.files, FORMATS["video"], survey))
    others = tuple(one for one in schema if one != video)
    for at, file in enumerate(folders.files):
        if file not in new:
            continue
        try:
            frames = VideoFile(file.path, survey).array(video.name)
        except BadVideo as error:
            bad.append(str(error))
            del survey.taken.files[survey.taken.sources[str(file.path)][1]]  # Once it is mended, it is new.
            continue
        values = {LABEL: folders.labels[at : at + 1], "path": [file.name]}
        constants = constant_array(others, {one.name: values[one.name] for one in others}, frames.rows or 0)
        survey.parts.append(
            log_part(str(file.path), _log_name(file), [frames] * (video in schema) + [constants])
        )
    leave_out(bad, "videos", survey)
    folders.name_classes(survey.parts)


def add_listed_videos(
    table: Part, names: Sequence[str], find: Callable[[str], SourceFile | None], survey: Survey
) -> list[str]:
    """A log for each row of a table whose attributes `names` hold the names of videos. Returns the bad ones."""
    others, bad = tuple(one for one in table.schema if one.name not in names), []
    rows = (
        {name: values[at : at + 1] for name, values in batch.items()}
        for batch in table.read()
        for at in range(length(batch))
    )
    first_rows: dict[SourceFile, int] = {}
    for number, row in enumerate(rows):
        files: list[Any] = [find(next(iter(row.pop(name))).decode()) for name in names]
        if files[0] and (first := first_rows.setdefault(files[0], number)) != number:
            raise DataError(
                f"{table.origin} names {files[0].name} in {table.locate(first)} and in {table.locate(number)}, and a "
                "video is one log. Give it one row; in a metadata.jsonl, that can hold a list of captions."
            )
        try:
            if None in files:
                raise BadVideo(f"{table.origin}, {table.locate(number)} names no video among the sources")
            cameras = [
                VideoFile(file.path, survey).array(name) for name, file in zip(names, files, strict=True)
            ]
            if len(counts := {one.rows for one in cameras}) > 1:
                raise BadVideo(f"{files[0].path} and the videos beside it differ in their frames: {counts}")
        except BadVideo as error:
            bad.append(str(error))
            continue
        part = log_part(
            str(files[0].path),
            _log_name(files[0]),
            [*cameras, constant_array(others, row, cameras[0].rows or 0)],
        )
        survey.parts.append(replace(part, meanings=table.meanings, classes=table.classes))
    return bad


def _log_name(file: SourceFile) -> str:
    return posixpath.splitext(file.name)[0]


def is_lerobot(folder: Place) -> bool:
    """Here, since its surveyor needs pyarrow."""
    with suppress(AccessError):
        info = folder / "meta/info.json"
        return folder.is_dir() and info.is_file() and b"codebase_version" in read_whole([info])[0]
    return False
