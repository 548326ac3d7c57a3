"""import_data: look at the sources, settle the schema, copy the rows, publish once."""

import json
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from objds.config.data import DataConfig, require_config
from objds.errors import ConfigError, DataError, NotFoundError, ObjdsWarning
from objds.format.digest import checked_bytes, digest_of
from objds.format.history import History
from objds.format.snapshot import Snapshot, snapshot_of
from objds.importers.copying import copy_files, copy_rows, require_distinct_logs, total_size
from objds.importers.merging import fit_stored, merge_meanings, merge_schemas
from objds.importers.options import (
    FORMATS,
    JOINS,
    LOG_UNITS,
    ROW_AXES,
    Options,
    Patterns,
    check_choice,
    flags,
    listing,
)
from objds.importers.sources import Source, survey_sources
from objds.importers.survey import METADATA_FILE, Survey, reading, row_bytes
from objds.schema import Schema
from objds.store import DEFAULT_TIMEOUT
from objds.write.saver import DataSaver

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class ImportReport:
    """What an import found, and what became of it."""

    format: str
    attributes: Schema
    rows: int
    size: int
    """Bytes of the values, uncompressed."""
    size_is_estimate: bool
    logs: int
    files: tuple[str, ...]
    """Kept with the dataset."""
    skipped: tuple[str, ...]
    """Stray files among the sources."""
    notes: tuple[str, ...]
    """The choices that were made for the user."""
    rows_before: int = 0
    """Rows that the dataset had already, and keeps."""
    published: bool = False


def import_data(
    sources: Source | Iterable[Source],
    config: DataConfig,
    *,
    format: str | None = None,
    group: str | None = None,
    select: Names = None,
    skip: Names = None,
    types: Mapping[str, str] | None = None,
    vary: Names = None,
    mask: Names = None,
    logs: bool | str = False,
    row_axis: str | None = None,
    join: str | None = None,
    dry_run: bool = False,
    refresh: bool = False,
    write_id: str | None = None,
    single_writer: bool = False,
    num_worker_threads: int = 4,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> ImportReport:
    """Append existing files to a dataset, or create it, in one commit. A dry run doesn't contact it."""
    require_config(config)
    check_choice("format", format, (None, *FORMATS))
    check_choice("logs", logs, (False, True, *LOG_UNITS))
    check_choice("row_axis", row_axis, (None, *ROW_AXES))
    check_choice("join", join, (None, *JOINS))
    if not isinstance(types, Mapping | None):
        raise ConfigError(f"types is a dict such as {{'label': 'int32'}}, not {types!r}.")
    if not isinstance(group, str | None):
        raise ConfigError(f"group is the path of one HDF5 group or table, not {group!r}.")
    options = Options(
        select=Patterns("--select", select),
        skip=Patterns("--skip", skip),
        vary=Patterns("--vary", vary),
        mask=Patterns("--mask", mask),
        types=dict(types or {}),
        group=(group or "").strip("/"),
        logs=logs,
        row_axis=row_axis,
        join=join,
    )
    stored = None
    if not dry_run:
        with suppress(NotFoundError):
            history = History(config.store(timeout)).update()
            if write_id in history.write_ids:
                dry_run = True
            elif history.described_by and not refresh:
                stored = snapshot_of(history)
    with ExitStack() as cleanup:
        survey = Survey(options, cleanup, partial(_stored_json, config, stored, timeout))
        kind = survey_sources(sources, format, config, timeout, survey)
        schema = merge_schemas(survey, None if config.attributes is None else tuple(config.attributes))
        for patterns in (options.select, options.skip, options.vary, options.mask):
            patterns.require_used(options.seen)
        if stored is not None and config.attributes is None:
            schema = fit_stored(schema, stored.schema, config.url)
        if stored is not None and kind != "images":  # their classes.json extends the stored one
            _require_same_files(survey, stored, config.url)
        require_distinct_logs(survey.parts)
        _keep_metadata(survey)
        report = _report(kind, schema, survey)
        if survey.skipped:
            message = f"Skipped {len(survey.skipped):,} stray files: {listing(survey.skipped, 5)}."
            warnings.warn(message, ObjdsWarning, stacklevel=2)
        if dry_run:
            return report
        with DataSaver(
            config.replace(attributes=schema),
            num_worker_threads=num_worker_threads,
            inmemory=True,
            refresh=refresh,
            write_id=write_id,
            single_writer=single_writer,
            timeout=timeout,
            progress=False,
        ) as saver:
            copy_rows(survey.parts, schema, saver, progress)
            copy_files(survey.files, saver)
    return replace(report, rows_before=stored.rows if stored else 0, published=True)


def _stored_json(config: DataConfig, stored: Snapshot | None, timeout: float, name: str, kind: type) -> Any:
    if stored is None or name not in stored.files:
        return kind()
    file = stored.files[name]
    with suppress(ValueError, RecursionError):
        value = json.loads(checked_bytes(config.store(timeout), file.key, file.size, file.digest))
        if isinstance(value, kind):
            return value
    raise DataError(f"{config.url} has a file {name!r} that no import wrote. Import to another dataset.")


def _require_same_files(survey: Survey, stored: Snapshot, where: str) -> None:
    """Stored rows may depend on a stored file, such as a vocabulary."""
    for name in survey.files.keys() & stored.files.keys():
        with reading(f"the file {name!r}"):
            if digest_of(survey.files[name]()) != stored.files[name].digest:
                raise DataError(
                    f"The file {name!r} differs from the one that {where} has. Import to another dataset, "
                    f"or keep the stored file with {flags('--skip', [name])}"
                )


def _keep_metadata(survey: Survey) -> None:
    if not survey.metadata and not any(part.meanings for part in survey.parts):
        return
    before = survey.stored_json(METADATA_FILE, dict)
    kept = {
        **before,
        "meanings": merge_meanings(survey.parts, before.get("meanings", {})),
        "sources": {**before.get("sources", {}), **survey.metadata},
    }
    survey.add_file(METADATA_FILE, "this import", lambda: [json.dumps(kept).encode()])
    survey.note(f"What the sources hold besides rows is kept in the file {METADATA_FILE}.")


def _report(kind: str, schema: Schema, survey: Survey) -> ImportReport:
    rows = sum(part.rows for part in survey.parts)
    fixed = row_bytes(schema)
    is_estimate = fixed is None and any(part.size is None for part in survey.parts)
    return ImportReport(
        format=kind,
        attributes=schema,
        rows=rows,
        size=total_size(survey.parts) if fixed is None else rows * fixed,
        size_is_estimate=is_estimate,
        logs=sum(len(part.logs) for part in survey.parts),
        files=tuple(survey.files),
        skipped=tuple(survey.skipped),
        notes=tuple(survey.notes),
    )
