"""WebDataset tars as parts."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from objds.importers.files.places import Place, SourceFile
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.formats.webdataset.linked import survey_linked
from objds.importers.formats.webdataset.members import Members
from objds.importers.formats.webdataset.tars import rows_in
from objds.importers.surveying.batches import BATCH_BYTES, RawBatch
from objds.importers.surveying.nulls import MASK_ENDING
from objds.importers.surveying.survey import Misfit, Part, Survey, reading

_SAMPLE_ROWS = 64
_BATCH_ROWS = 1024


def survey_webdataset(files: Sequence[SourceFile], survey: Survey) -> None:
    paths = [file.path for file in files]
    if survey.is_link:
        survey_linked(paths, survey)
        return
    members = Members(survey, partial(_listed, paths, survey))
    counts: dict[Place, int | None] = {}
    for path in paths:
        if counts and members.found and not survey.thorough:
            break
        refuse_lookalike(path)
        rows = 0
        with reading(path), closing(_samples(path, survey)) as samples:
            for key, contents in islice(samples, None if survey.thorough else _SAMPLE_ROWS):
                survey.options.offer(contents)
                members.require_whole_row(contents)
                for name, data in contents.items():
                    members.add(name, data, len(data), f"{path}: {key}.{name}")
                rows += 1
        counts[path] = rows if survey.thorough or rows < _SAMPLE_ROWS else None
    survey.sampled = any(counts.get(path) is None for path in paths)
    members.choose(paths[0])
    for path in paths:
        survey.parts.append(
            Part(str(path), members.schema, counts.get(path), None, partial(_batches, members, path))
        )


def _samples(path: Place, survey: Survey) -> Any:
    return rows_in(path, lambda ending, member, read: read(), survey.note)


def _listed(paths: Sequence[Place], survey: Survey) -> Iterator[tuple[Place, str, frozenset[str]]]:
    for path in paths:
        with reading(path), closing(rows_in(path, lambda *_: None, survey.note)) as rows:
            yield from ((path, key, frozenset(contents)) for key, contents in rows)


def _batches(members: Members, path: Place) -> Iterator[RawBatch]:
    rows: list[dict[str, Any]] = []
    size = 0
    with closing(_samples(path, members.survey)) as samples:
        for key, contents in samples:
            if not contents.keys() <= members.found.keys():
                raise Misfit(path)
            members.require_whole_row(contents)
            members.require_present(contents, path, key)
            row = {name: members.value(name, contents.get(name), path, key) for name in members.wanted}
            rows.append(row | {name + MASK_ENDING: members.holds(contents, name) for name in members.masked})
            size += sum(map(len, contents.values()))
            if size >= BATCH_BYTES or len(rows) == _BATCH_ROWS:
                yield {name: [row[name] for row in rows] for name in rows[0]}
                rows, size = [], 0
    if rows:
        yield {name: [row[name] for row in rows] for name in rows[0]}
