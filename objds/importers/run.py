"""import_data: look at the sources, settle the schema, copy the rows, publish once."""

import codecs
import json
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from objds.config.data import DataConfig, require_config
from objds.config.options import whole_number
from objds.datatypes.frames.groups import MAX_PACKETS
from objds.errors import ConfigError, DataError, ObjdsWarning, SchemaError
from objds.format.digest import digest_of
from objds.importers.copying.column_logs import with_log_by
from objds.importers.copying.neighbours import ImportSaver
from objds.importers.copying.rows import RowCopy, copy_files, require_distinct_logs, total_size
from objds.importers.files.places import state_of
from objds.importers.finding.sources import GivenSource, resolve_sources, survey_sources
from objds.importers.options import (
    JOINS,
    LOG_UNITS,
    ROW_AXES,
    ImportOptions,
    Patterns,
    TypeOverrides,
    check_choice,
)
from objds.importers.registry import FORMATS
from objds.importers.settling.classes import GivenClasses, number_classes, parse_given
from objds.importers.settling.schemas import fit_stored, merge_meanings, merge_schemas
from objds.importers.surveying.stored import StoredDataset
from objds.importers.surveying.survey import Misfit, Survey, other_file_advice, reading, row_bytes
from objds.importers.variables.selection import parse_sel
from objds.names import listing
from objds.schema import Schema
from objds.store import DEFAULT_TIMEOUT
from objds.views.coordinates import METADATA_FILE
from objds.write.target import history_of

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class ImportReport:
    """What `import_data` or `link` found, and what became of it.

    Attributes:
        format, attributes: What the sources are, and the attributes that they give.
        rows, logs: How many of each they hold.
        size_is_estimate: Whether `size` goes by the first rows only.
        published: False after a dry run, or if the `write_id` or all of the sources were there already.

    Example:
        >>> report = import_data("scans.h5", config, dry_run=True)
        >>> print(report.rows, report.size, *report.notes)
    """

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
    left_out: tuple[str, ...] = ()
    """The bad images that `on_error="skip"` left out, each with its cause."""


class Counted(NamedTuple):
    rows: int
    size: int


def import_data(
    sources: GivenSource | Iterable[GivenSource],
    config: DataConfig,
    *,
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
    shuffle: bool | int = False,
    check: bool = False,
    gop: int | None = None,
    on_error: str = "refuse",
    separator: str | None = None,
    quote: str | None = None,
    header: int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    dry_run: bool = False,
    again: bool = False,
    refresh: bool = False,
    write_id: str | None = None,
    single_writer: bool = False,
    num_worker_threads: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> ImportReport:
    """Append existing files to a dataset, or create it, in one commit.

    Args:
        sources: Files, folders, globs or bucket URLs, or tables in memory: Arrow's, pandas' or Hugging Face's.
        config: The dataset. A dry run doesn't contact it.
        format: What the sources are, such as "hdf5" or "csv", where their names don't tell.
        group: The HDF5 group or table to import.
        select, skip: Names, groups or globs of the attributes to take, or to leave out.
        sel: By dimension, the coordinates to take: one, a list, or a slice with both its ends.
        types: Another type for some attributes, by name.
        vary: Attributes whose shape may differ between sources.
        mask: Attributes whose nulls are filled, each with a bool attribute `NAME_valid` beside it.
        logs: Import HDF5 as logs: one for each "file", "group" or trajectory ("axis"), or True to find out.
        log_by: An attribute whose runs of equal values become logs, such as an episode's number.
        row_axis: "first" or "last": the dimension that counts rows in MATLAB's arrays.
        join: "rows" joins `.npy` files end to end, and "columns" makes each an attribute.
        raw: Take values and files as they are stored, without the conventions of CF, pandas and the like.
        split: The split to take, such as "train", or "all".
        subset: Which of the configs that a Hugging Face card declares. By default the card's default.
        classes: The names of the labels in their order, or a file of them.
        shuffle: Write the rows in random order. A number is the seed.
        check: Decode every image, sound and frame.
        gop: Encode videos anew as H.264, with at most this many frames from one keyframe to the next.
        on_error: "skip" leaves out bad images, sounds, videos and episodes.
        separator, quote, header, decimal, encoding: How to read CSV, where that is ambiguous. `quote` is
            "double" or "none". `header` is a line's number, or 0 for none.
        dry_run: Only report.
        again: Add files that the dataset has already. Otherwise they are skipped, or refused if they have changed.
        refresh, write_id, single_writer, num_worker_threads, timeout, progress: As for `DataSaver`.

    Returns:
        The attributes, the number of rows, and the choices that were made for the caller.

    Example:
        >>> report = import_data("photos", DataConfig.from_url("./train"), split="train", shuffle=True)
    """
    require_config(config)
    check_choice("format", format, (None, *FORMATS))
    check_choice("join", join, (None, *JOINS))
    check_choice("on_error", on_error, ("refuse", "skip"))
    check_choice("quote", quote, (None, "double", "none"))
    check_choice("decimal", decimal, (None, ".", ","))
    options = replace(
        parse_options(config, group, select, skip, types, vary, logs, row_axis, raw, split),
        mask=Patterns("--mask", mask),
        join=join,
        format=format,
        subset=subset,
        shuffle=_seed(shuffle),
        check=bool(check),
        gop=None if gop is None else whole_number("gop", gop, 1, MAX_PACKETS),
        on_error=on_error,
        separator=_separator(separator),
        quote=quote,
        header=None if header is None else whole_number("header", header, 0),
        decimal=decimal,
        encoding=_encoding(encoding),
        again=bool(again),
        sel=parse_sel(sel),
    )
    options = with_log_by(options, log_by)
    given_classes, places = parse_given(classes), resolve_sources(sources, config, timeout)
    history = None if dry_run else history_of(config, timeout)
    dry_run = history is None or write_id in history.write_ids
    stored = StoredDataset(config, None if refresh or dry_run else history)
    new_saver = partial(
        ImportSaver,
        num_worker_threads=num_worker_threads,
        refresh=refresh,
        write_id=write_id,
        single_writer=single_writer,
        timeout=timeout,
        progress=False,
    )

    def attempt(thorough: bool) -> ImportReport:
        with ExitStack() as cleanup:
            survey = Survey(options, cleanup, stored, thorough)
            try:
                kind = survey_sources(places, survey)
                if not survey.parts:
                    return report_of(kind, stored.schema, survey, None)
                schema = settle(survey, config, given_classes)
            except (ConfigError, SchemaError):
                if survey.sampled:  # What the user named may be in later rows.
                    raise Misfit from None
                raise
            if not dry_run:
                # Plain shards of varying rows are each laid out anew, which a sparse file does in less memory.
                inmemory = row_bytes(schema) is not None or config.compressor["complevel"] > 0
                with new_saver(config.replace(attributes=schema), inmemory=inmemory) as saver:
                    (copied := RowCopy(survey, schema, saver)).run(progress)
                    copy_files(survey.files, saver)
                    require_states_unchanged(survey)
                return report_of(kind, schema, survey, copied, published=True)
            if check or log_by or any(part.rows is None for part in survey.parts):
                (copied := RowCopy(survey, schema, None)).run(progress)
                return report_of(kind, schema, survey, copied)
            return report_of(kind, schema, survey, None)

    try:
        report = attempt(thorough=dry_run)
    except Misfit:
        try:
            report = attempt(thorough=True)
        except Misfit as misfit:
            raise DataError(
                f"{misfit} changed during the import. Import it when nothing is writing it."
            ) from None
    warn_of(report)
    return report


def parse_options(
    config: DataConfig,
    group: str | None,
    select: Names,
    skip: Names,
    types: Mapping[str, str] | None,
    vary: Names,
    logs: bool | str,
    row_axis: str | None,
    raw: bool,
    split: str | None,
) -> ImportOptions:
    """Check the options that an import and a link share."""
    check_choice("logs", logs, (False, True, *LOG_UNITS))
    check_choice("row_axis", row_axis, (None, *ROW_AXES))
    check_choice("raw", raw, (False, True))
    if split is not None and not (isinstance(split, str) and split):
        raise ConfigError(f"split is the name of one split, not {split!r}.")
    if not isinstance(types, Mapping | None):
        raise ConfigError(f"types is a dict such as {{'label': 'int32'}}, not {types!r}.")
    if not isinstance(group, str | None):
        raise ConfigError(f"group is the path of one HDF5 group or table, not {group!r}.")
    return ImportOptions(
        select=Patterns("--select", select),
        skip=Patterns("--skip", skip),
        vary=Patterns("--vary", vary),
        mask=Patterns("--mask", None),
        types=TypeOverrides(types or {}),
        group=(group or "").strip("/"),
        logs=logs,
        row_axis=row_axis,
        join=None,
        declared={attribute.name: attribute.type for attribute in config.attributes or ()},
        raw=raw,
        split=split,
    )


def warn_of(report: ImportReport) -> None:
    for names, what in (
        (report.skipped, "Skipped {:,} stray files"),
        (report.left_out, "Left out {:,} bad images"),
    ):
        if names:
            warnings.warn(f"{what.format(len(names))}: {listing(names, 5)}.", ObjdsWarning, stacklevel=3)


def _seed(shuffle: Any) -> int | None:
    if shuffle is None or shuffle is False:
        return None
    return 0 if shuffle is True else whole_number("shuffle", shuffle, 0)


def _separator(given: Any) -> str | None:
    separator = "\t" if given in ("tab", "\\t") else given
    if separator is not None and not (
        isinstance(separator, str) and len(separator.encode()) == 1 and separator not in '"\r\n\0'
    ):
        raise ConfigError(f"separator is one ASCII character, or 'tab', not {given!r}.")
    return separator


def _encoding(given: Any) -> str | None:
    try:
        "".encode(name := "utf-8" if given is None else codecs.lookup(given).name)
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"encoding is the name of one, such as 'cp1252' or 'utf-16', not {given!r}."
        ) from None
    return None if name.startswith("utf-8") else name


def settle(survey: Survey, config: DataConfig, classes: list[str] | None) -> Schema:
    """The dataset's attributes, once the parts are known to agree with each other and with its rows."""
    options, stored = survey.options, survey.stored
    number_classes(survey, classes)
    schema = merge_schemas(survey, None if config.attributes is None else tuple(config.attributes))
    for patterns in (options.select, options.skip, options.vary, options.mask):
        patterns.require_used(options.seen)
    if stored.exists and config.attributes is None:
        schema = fit_stored(schema, stored.schema, config.url)
    # Stored rows may depend on a stored file, such as a vocabulary.
    for name in (survey.files.keys() & stored.files.keys()) - survey.extended:
        with reading(f"the file {name!r}"):
            if digest_of(survey.files[name]()) != stored.files[name].digest:
                raise DataError(
                    f"The file {name!r} differs from that of {config.url}. {other_file_advice(name)}"
                )
    require_distinct_logs(survey.parts)
    is_video = any(one.datatype.needs_earlier_rows for one in schema)
    if options.shuffle is not None and (is_video or any(part.logs for part in survey.parts)):
        raise ConfigError(
            "--shuffle would tear the logs apart. Leave it out: a loader shuffles their windows."
        )
    _keep_metadata(survey)
    return schema


def require_states_unchanged(survey: Survey) -> None:
    for place, state in survey.states.items():
        with reading(place):
            if state_of(place, fresh=True) != state:
                raise DataError(f"{place} changed during the import. Import it when nothing is writing it.")
    survey.require_files_unchanged()


def _keep_metadata(survey: Survey) -> None:
    if not survey.metadata and not any(part.meanings for part in survey.parts):
        return
    before = survey.stored.json(METADATA_FILE, dict)
    kept = {
        **before,
        "meanings": merge_meanings(survey.parts, survey.stored.meanings, survey.options.raw),
        "sources": {**before.get("sources", {}), **survey.metadata},
    }
    survey.add_file(METADATA_FILE, "this import", lambda: [json.dumps(kept).encode()])
    survey.note(f"What the sources hold besides rows is kept in the file {METADATA_FILE}.")


def report_of(
    kind: str, schema: Schema, survey: Survey, copied: RowCopy | Counted | None, published: bool = False
) -> ImportReport:
    rows = copied.rows if copied else sum(part.rows or 0 for part in survey.parts)
    fixed = row_bytes(schema)
    return ImportReport(
        format=kind,
        attributes=schema,
        rows=rows,
        size=copied.size if copied else total_size(survey.parts) if fixed is None else rows * fixed,
        size_is_estimate=not copied and fixed is None and any(part.size is None for part in survey.parts),
        logs=sum(len(part.logs) for part in survey.parts) + survey.taken.logs,
        files=tuple(survey.files),
        skipped=tuple(survey.skipped),
        notes=survey.all_notes(),
        rows_before=survey.stored.rows,
        published=published,
        left_out=tuple(survey.left_out),
    )
