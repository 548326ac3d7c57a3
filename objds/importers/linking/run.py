"""link: survey the sources as an import does, index their chunks, and publish the index once."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from objds.amounts import size_text
from objds.config.data import DataConfig, require_config
from objds.config.options import whole_number
from objds.config.sources import parent_of
from objds.errors import ConfigError, ConflictError, DataError, IntegrityError
from objds.format import keys
from objds.format.entries import Shard, StoredFile
from objds.format.links.segments import PinnedFile
from objds.format.links.sources import LOOKS_AT_ONCE, Sources, pinned, require_unchanged
from objds.importers.copying.column_logs import with_log_by
from objds.importers.copying.neighbours import Neighbours
from objds.importers.copying.rows import anchors_by_log, converted_batch
from objds.importers.files.places import BucketPath, Place, SourceFile
from objds.importers.finding.repeats import new_sources
from objds.importers.finding.sources import GivenSource, recognise, resolve_sources
from objds.importers.linking.cutting import Cutter, LinkedPart
from objds.importers.linking.jobs import index_all
from objds.importers.linking.metadata import Scout
from objds.importers.linking.scans import FileScans
from objds.importers.linking.tasks import Indexer
from objds.importers.options import JOINS, Patterns, check_choice
from objds.importers.registry import FORMATS, Format
from objds.importers.run import (
    Counted,
    ImportReport,
    Names,
    parse_options,
    report_of,
    require_states_unchanged,
    settle,
    warn_of,
)
from objds.importers.settling.classes import GivenClasses, parse_given
from objds.importers.surveying.stored import StoredDataset
from objds.importers.surveying.survey import Survey, reading
from objds.importers.variables.selection import parse_sel
from objds.names import listing
from objds.prefetch import PARTING_SECONDS, Prefetch
from objds.progress import progress_bar
from objds.ranks import usable_cores
from objds.schema import Schema
from objds.store import DEFAULT_TIMEOUT, FolderStore, Store
from objds.threads import DaemonPool
from objds.views.classes import CLASSES_FILE, LABEL
from objds.write.batch import CheckedBatch
from objds.write.ingest import records
from objds.write.ingest.run import check_engine, require_present, start_engine, tidy
from objds.write.ingest.shards import Destination
from objds.write.ingest.tasks import IngestJob
from objds.write.logs import LogWriter
from objds.write.target import Target, history_of
from objds.write.uploader import Uploader

_UPLOADS_AT_ONCE = 8
_MOST_WORKERS = 32


def link(
    sources: GivenSource | Iterable[GivenSource],
    config: DataConfig,
    *,
    quick: bool = False,
    format: str | None = None,
    group: str | None = None,
    select: Names = None,
    skip: Names = None,
    sel: Mapping[str, Any] | None = None,
    types: Mapping[str, str] | None = None,
    vary: Names = None,
    mask: Names = None,
    logs: bool | str = False,
    log_by: str | None = None,
    row_axis: str | None = None,
    join: str | None = None,
    raw: bool = False,
    split: str | None = None,
    subset: str | None = None,
    classes: GivenClasses = None,
    dry_run: bool = False,
    again: bool = False,
    refresh: bool = False,
    write_id: str | None = None,
    workers: int | None = None,
    engine: Literal["processes", "spawn", "ray"] = "processes",
    ray_options: Mapping[str, Any] | None = None,
    single_writer: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> ImportReport:
    """Append the rows of HDF5, Zarr, tar, .npy or Megatron files to a dataset, and leave them where they lie.

    If it is interrupted, the same call goes on from there. The sources are only read.

    Args:
        sources: Files, folders, globs, bucket URLs or web addresses.
        config: The dataset, which gets an index of the sources' chunks.
        quick: Read only metadata. Files are then pinned by size and ETag, and no chunk is checked.
        format, group, select, skip, sel, types, vary, mask, logs, log_by, row_axis, join, raw, split, classes,
            dry_run, again, refresh, write_id, single_writer, timeout, progress: As for `import_data`.
        subset: As for `import_data`.
        workers, engine, ray_options: As for `ingest`, but with two local workers a core, up to 32.

    Returns:
        The attributes, the number of rows, and the choices that were made for the caller.

    Example:
        >>> link("s3://lab/runs/*.hdf5", DataConfig.from_url("s3://lab/train"), logs="axis")
    """
    require_config(config)
    check_choice(
        "format", format, (None, *(name for name, one in FORMATS.items() if one.links and name == one.name))
    )
    check_choice("join", join, (None, *JOINS))
    check_choice("quick", quick, (False, True))
    check_engine(engine, ray_options)
    if workers is not None:
        workers = whole_number("workers", workers, 1)
    elif engine != "ray":
        workers = min(2 * usable_cores(), _MOST_WORKERS)  # Each waits for the store about half of its time.
    options = parse_options(config, group, select, skip, types, vary, logs, row_axis, raw, split)
    options.sel = parse_sel(sel)
    options = with_log_by(
        replace(
            options, format=format, join=join, subset=subset, mask=Patterns("--mask", mask), again=bool(again)
        ),
        log_by,
    )
    given_classes, places = parse_given(classes), resolve_sources(sources, config, timeout)
    history = None if dry_run else history_of(config, timeout)
    dry_run = history is None or write_id in history.write_ids
    with ExitStack() as cleanup:
        survey = Survey(options, cleanup, StoredDataset(config, None if refresh or dry_run else history))
        survey.is_link = True
        entry, found = _find(places, survey)
        files = _Files(config, timeout)
        survey.scan = scans = FileScans(
            None if dry_run else history,
            files.pins,
            quick,
            (engine, workers, ray_options or {}),
            timeout,
            progress,
            cleanup,
        )
        if entry.row_per_file:  # Its surveyor chooses the split, and then the new files.
            entry.survey(found, survey)
        elif found := new_sources(found, entry, survey):
            if not entry.folder_test:
                files.pin(file.path for file in found)
            entry.survey(found if entry.folder_test else _scouted(found), survey)
        if not survey.parts:
            return report_of(entry.name, survey.stored.schema, survey, Counted(0, 0))
        files.pin(array.place for part in survey.parts for array in part.arrays if array.place)
        require_states_unchanged(survey)
        parts = [LinkedPart(part, survey) for part in survey.parts]
        schema = settle(survey, config, given_classes)
        for part in parts:
            part.settle(schema, files.pins, [LABEL])
        cutter = Cutter(schema, config.max_object_size)
        if dry_run:
            _note_neighbours(survey, schema, None)
            size = sum(plan.size for plan in cutter.plans(parts))
        else:
            target = Target(
                config.replace(attributes=schema),
                refresh=refresh,
                write_id=write_id,
                single_writer=single_writer,
                timeout=timeout,
            )
            job = _Job(target, config, survey, parts, files, quick, write_id)
            size = job.run(cutter, engine, workers, ray_options or {}, progress)
        scans.remove()
        _note_copies(survey, parts, cutter)
        _note_access(survey, config, files.pins.values(), quick)
        rows = sum(part.rows or 0 for part in survey.parts)
        report = report_of(entry.name, schema, survey, Counted(rows, size), not dry_run)
    warn_of(report)
    return report


def _find(places: list[Any], survey: Survey) -> tuple[Format, list[SourceFile]]:
    entry, files = recognise(places, survey)
    if not entry.links:
        found = entry.name if isinstance(places[0], Place) else "tables in memory"
        kinds = ", ".join(dict.fromkeys(one.name for one in FORMATS.values() if one.links))
        raise ConfigError(f"Only {kinds} can be linked, and the sources are {found}. Import them.")
    return entry, files


def _scouted(files: Sequence[SourceFile]) -> list[SourceFile]:
    scout = Scout()
    return [
        file._replace(path=scout.path_for(file.path)) if isinstance(file.path, BucketPath) else file
        for file in files
    ]


class _Files(Sources):
    """The files that the user has named, and the chunks beside a Zarr array's metadata."""

    def __init__(self, config: DataConfig, timeout: float) -> None:
        self._own, self._timeout = config.store(timeout), timeout
        self._places: dict[str, tuple[Store, str]] = {}
        self._folders: dict[str, tuple[Store, str]] = {}
        self.pins: dict[Place | None, PinnedFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_places": self._places, "_folders": self._folders}

    def pin(self, places: Iterable[Place]) -> None:
        urls = {place: self._add(place, self._timeout) for place in places if place not in self.pins}
        for url in urls.values():
            store, key = self._places[url]
            self._folders[parent_of(url)] = store, key[: key.rfind("/") + 1]
            if f"{store.identity}/{key}".startswith(
                tuple(f"{self._own.identity}/{one}/" for one in (keys.SHARDS, keys.FILES))
            ):
                raise ConfigError(f"{url} is one of the dataset's own objects, which `objds gc` may delete.")
        found = DaemonPool(LOOKS_AT_ONCE, "sources").map(
            lambda url: pinned(url, *self.open(url)), urls.values()
        )
        self.pins.update(zip(urls, found, strict=True))

    def open(self, url: str) -> tuple[Store, str]:
        if url in self._places:
            return self._places[url]
        folder = parent_of(url)
        while folder not in self._folders and folder != parent_of(folder):
            folder = parent_of(folder)
        store, lead = self._folders[folder]
        return store, lead + url[len(folder) + 1 :]

    def _add(self, place: Place, timeout: float) -> str:
        if isinstance(place, Path):
            real = Path(os.path.realpath(place))
            url, found = str(real), (FolderStore(real.parent, timeout), real.name)
        else:
            url, found = str(place), (place.store, place.key)  # type: ignore[assignment]
        if (known := self._places.setdefault(url, found))[0].identity != found[0].identity:
            raise ConfigError(
                f"Two sources are {url}, on {known[0].identity} and {found[0].identity}. Link one."
            )
        return url


class _Job:
    def __init__(
        self,
        target: Target,
        config: DataConfig,
        survey: Survey,
        parts: list[LinkedPart],
        files: _Files,
        quick: bool,
        write_id: str | None,
    ) -> None:
        self._target, self._survey, self._parts, self._files = target, survey, parts, files
        self._quick, self._write_id = quick, write_id
        if quick and (loose := [pin.url for pin in files.pins.values() if not pin.tag]):
            raise DataError(
                f"The server gives {listing(loose, 3)} no ETag or time to pin. Link without --quick."
            )
        self._fingerprint = _fingerprint(
            parts, files, target.schema, config, quick, b"".join(survey.files.get(CLASSES_FILE, list)())
        )
        # Without an id, a job is the same for as long as it has the same work and nothing else is published.
        self._name = write_id or f"link {self._fingerprint} {target.history.version}"
        attempt = records.attempt_for(self._name, target.history)
        self._to = Destination(
            target.store, target.schema, config.compressor, config.max_object_size, attempt
        )
        # Under an attempt of their own, since the job's records are tidied away with all beside them.
        self._uploader = Uploader(target.store, config.compressor)
        self._logs = LogWriter(target.history, self._uploader, not survey.stored.exists)

    def run(
        self,
        cutter: Cutter,
        engine: str,
        workers: int | None,
        ray_options: Mapping[str, Any],
        progress: bool | None,
    ) -> int:
        """Returns the bytes of the values."""
        target, to, parts = self._target, self._to, self._parts
        job = IngestJob(Indexer(to, self._files, self._quick), to, None, False, self._fingerprint)
        for part in parts:
            part.borders(to.max_object_size)
            for log in part.part.logs:
                self._logs.require_free(log.name)
        _note_neighbours(self._survey, target.schema, self._logs)
        finished = records.finished_records(to.store, to.attempt, self._fingerprint, sys.maxsize, self._name)
        shards: list[Shard] = []
        try:
            with (
                closing(start_engine(engine, job, workers, ray_options)) as running,
                progress_bar("Linking", sum(part.part.rows or 0 for part in parts), progress, " rows") as bar,
            ):
                shards = index_all(cutter.plans(parts), finished, running, bar)
            files, tables = self._upload_files(), self._upload_logs()
            self._require_unchanged()
            require_present(shards, to)
            target.publish(to.attempt, shards, files, tables, self._logs.check)
        except (IntegrityError, ConflictError):
            # Another run of the same job may have published first, and tidied this one's shards away.
            if to.attempt not in target.history.update().attempts:
                raise
        finally:
            target.probe.finish()
        tidy(target, to.attempt, self._write_id)
        return sum(shard.values_size for shard in shards)

    def _upload_files(self) -> list[StoredFile]:
        def uploads() -> Iterator[Callable[[], StoredFile]]:
            for name, contents in self._survey.files.items():
                with reading(f"the file {name!r}"):
                    data = b"".join(contents())
                yield partial(self._uploader.put_bytes, name, data)

        ahead = Prefetch(uploads(), _UPLOADS_AT_ONCE, _UPLOADS_AT_ONCE, "link")
        try:
            return list(ahead)
        finally:
            ahead.stop(PARTING_SECONDS)

    def _upload_logs(self) -> list[StoredFile]:
        first = 0
        for part in self._survey.parts:
            for log, anchors in anchors_by_log(part):
                self._logs.add(log.name, first + log.start, first + log.stop, anchors)
            first += part.rows or 0
        return self._logs.finish()

    def _require_unchanged(self) -> None:
        try:
            require_unchanged(self._files.pins.values(), self._files)
        except IntegrityError as error:
            cause = str(error).partition(". ")[0].replace("since it was", "while it was")
            raise DataError(f"{cause}. Link it when nothing is writing it.") from None
        self._survey.require_files_unchanged()


def _fingerprint(
    parts: list[LinkedPart], files: _Files, schema: Schema, config: DataConfig, quick: bool, classes: bytes
) -> str:
    """A digest of everything that decides what the shards hold."""
    taken = [
        (
            part.part.origin,
            part.part.rows,
            part.copied,
            [one.described() for one in part.linked.values()],
            list(part.ragged),
        )
        for part in parts
    ]
    meanings = json.dumps([part.part.meanings for part in parts])  # Such as the epoch of copied times.
    settings = repr(schema), meanings, config.max_object_size, config.compressor, quick, classes
    return records.fingerprint_of([*map(tuple, files.pins.values()), *taken], settings)


def _note_neighbours(survey: Survey, schema: Schema, writer: LogWriter | None) -> None:
    """It reads no values but those of --log-by."""
    neighbours = Neighbours(survey, schema, writer)
    wanted = tuple(one for one in schema if one.name == survey.options.log_by)
    for part in survey.parts:
        if not wanted:
            neighbours.add(part, CheckedBatch(part.rows or 0, {}))
            continue
        array = next(
            array for array in part.arrays if any(one.name == wanted[0].name for one in array.schema)
        )
        with reading(part.origin):
            done = 0
            for batch in array.read(1):
                neighbours.add(part, columns := converted_batch(batch, wanted, part, done))
                done += columns.rows
    neighbours.finish()


def _note_copies(survey: Survey, parts: list[LinkedPart], cutter: Cutter) -> None:
    reasons = {name: reason for part in parts if part.part.rows for name, reason in part.copied.items()}
    for name, reason in reasons.items():
        survey.note(
            f"{name!r} has no address to link to ({reason}), so {size_text(cutter.copied_bytes[name])} are copied."
        )


def _note_access(survey: Survey, config: DataConfig, pins: Iterable[PinnedFile], quick: bool) -> None:
    if outside := config.replace(allow_sources=None).sources().outside(parent_of(pin.url) for pin in pins):
        survey.note(
            f"The sources lie outside the dataset's store, so readers need allow_sources={outside!r}."
        )
    if survey.constant_bytes:
        survey.note(f"{size_text(survey.constant_bytes)} of coordinates and constants are copied.")
    if quick:
        survey.note(
            "No chunk was read, so none is checked: each file is pinned by its size and ETag or time."
        )
