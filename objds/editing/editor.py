"""DataEditor: changes columns and rows without rewriting the rest, in one commit or not at all."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Self

import numpy as np

from objds.config import DataConfig
from objds.config.options import whole_number
from objds.editing.columns import given_values, write_columns
from objds.editing.draft import Draft, DraftColumn
from objds.editing.functions import Computation, compute_columns, default_batch_size
from objds.editing.races import rebased
from objds.editing.session import EditSession
from objds.errors import (
    ClosedError,
    ConfigError,
    DataError,
    RowIndexError,
    SchemaError,
    StoreError,
    UnknownNameError,
)
from objds.fetching.storage import RowStorage
from objds.format.columns import taken
from objds.format.commit import Change
from objds.format.edits import renamed
from objds.names import chosen
from objds.progress import progress_bar
from objds.schema import parse_schema
from objds.store import DEFAULT_TIMEOUT
from objds.views.indices import as_indices, is_one_index
from objds.write.batch import convert_batch
from objds.write.ingest.records import remove_leftovers
from objds.write.ingest.run import EngineName, Workers
from objds.write.target import warn_if_dropped


class DataEditor:
    """Edits a dataset. `commit()`, or a clean exit from `with`, publishes the edit.

    Rows are always those of the version that it opened, whatever it has deleted since. Names are as its
    earlier calls have left them. A call that raises changes nothing.

    Args:
        config: The dataset.
        version: The version or tag that the rows were chosen in, if not the latest. The edit is published on
            top of the latest all the same, like one that has lost a race.
        write_id: Names the edit, so that running it again publishes nothing twice, and functions resume.
        cast, single_writer, timeout, progress: As for `DataSaver`.

    Example:
        >>> with DataEditor(config) as edit:
        ...     edit.update([3, 14], {"label": [1, 5]})
        ...     edit.delete([92])
    """

    def __init__(
        self,
        config: DataConfig,
        *,
        version: int | str | None = None,
        write_id: str | None = None,
        cast: Literal["safe", "unsafe"] = "safe",
        single_writer: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        progress: bool | None = None,
    ) -> None:
        if cast not in ("safe", "unsafe"):
            raise ConfigError(f'cast is "safe" or "unsafe", not {cast!r}.')
        self.config, self._unsafe, self._progress = config, cast == "unsafe", progress
        self._session = EditSession(config, write_id, single_writer, timeout, version)
        self._draft = Draft.of(self._session.opened)
        self._deleted: list[np.ndarray] = []
        self._job_attempts: list[str] = []
        self._pid = os.getpid()
        self._ended_because: str | None = None
        self._may_commit = True
        self._published: int | None = None
        self._dropped = warn_if_dropped(self, self._session.store.url(), "commit")

    def __len__(self) -> int:
        return self._session.opened.snapshot.rows

    @property
    def version(self) -> int:
        """The version that the editor opened, which row indices refer to."""
        return self._session.opened.snapshot.version

    def add_column(
        self,
        attribute: Any,
        values: Any,
        *,
        columns: Sequence[str] | None = None,
        batched: bool = True,
        batch_size: int | None = None,
        workers: int | None = None,
        engine: EngineName = "processes",
        retries: int = 2,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Add an attribute, with a value for every row. Only its own bytes are uploaded.

        Args:
            attribute: A `DataAttribute`, or `(name, type, shape)`; or a list of them, to add in one pass.
            values: An array, a list, an iterator of batches, or a function. A function is given a dict of
                columns, and returns a value for each of their rows. For a list of attributes, the values, each
                batch or each result is a dict by name.
            columns: The attributes that the function reads; by default all.
            batched: With False, the function is given one row and returns one value.
            batch_size: The most rows that it is given at once; by default 1,024, or fewer if they are large.
            workers, engine, retries, ray_options: As for `ingest`.

        Example:
            >>> edit.add_column(("length", "int32", ()), lambda b: [len(t) for t in b["text"]], columns=["text"])
        """
        if self._is_done():
            return
        session, draft = self._session, self._draft
        is_named = (
            isinstance(attribute, list | tuple) and bool(attribute) and not isinstance(attribute[0], str)
        )
        held = [one.attribute for one in draft.columns]
        new = parse_schema([*held, *(attribute if is_named else [attribute])])[len(held) :]
        videos = [one.name for one in new if one.datatype.needs_earlier_rows]
        if videos and draft.source.mask.count:
            raise ConfigError(
                f"Rows have been deleted, and {videos[0]!r} is a video. Run objds.compact first."
            )
        if not callable(values):
            options = columns, batch_size, workers, ray_options
            if any(one is not None for one in options) or not batched or engine != "processes":
                raise ConfigError(
                    "columns, batched, batch_size, workers and engine are for a function, not for values."
                )
            given = given_values(values, new, is_named, draft.source.mask, self._unsafe)
            with progress_bar(f"Adding {', '.join(one.name for one in new)}", None, self._progress) as bar:
                files = write_columns(given, draft.source.snapshot.shards, session.destination(), bar)
        else:
            crew = Workers.of(workers, engine, retries, ray_options, self._progress)
            present = {one.attribute.name: one for one in draft.columns}
            names = present if columns is None else [columns] if isinstance(columns, str) else columns
            inputs = [present[name] for name in chosen("columns", names, present)]
            if not inputs:
                raise ConfigError("columns must name at least one attribute for the function to read.")
            session.require_safe_store()
            source = draft.preview(session, inputs)
            size = (
                default_batch_size(source) if batch_size is None else whole_number("batch_size", batch_size)
            )
            job = Computation(values, source, new, is_named, bool(batched), size, self._unsafe)
            files, attempt = compute_columns(session, job, crew, len(self._job_attempts))
            self._job_attempts.append(attempt)
            draft.inputs.update(one.identity for one in inputs if one.identity is not None)
        draft.columns += (DraftColumn(one, None, its) for one, its in zip(new, files, strict=True))

    def update(self, rows: Any, values: Mapping[str, Any]) -> None:
        """Give some rows new values. Where a row is given twice, its last value counts.

        Args:
            rows: Indices, a slice or a mask.
            values: For some attributes, a value for each of those rows. For a single index, its values.

        Example:
            >>> edit.update(wrong, {"label": predicted[wrong]})
        """
        if self._is_done():
            return
        stored = self._stored(rows)
        if not isinstance(values, Mapping) or not values:
            raise DataError(f"update takes a dict such as {{'label': labels}}, not {values!r:.80}.")
        columns = [self._column(name) for name in values]
        if videos := [one.attribute.name for one in columns if one.attribute.datatype.needs_earlier_rows]:
            raise ConfigError(
                f"The frames of {videos[0]!r} depend on each other, so they can't be updated. Delete those rows and "
                "append new ones, or add a whole new column."
            )
        given = {name: [value] for name, value in values.items()} if is_one_index(rows) else values
        batch = convert_batch(given, tuple(one.attribute for one in columns), self._unsafe)
        if batch.rows != len(stored):
            raise DataError(
                f"update was given {len(stored):,} rows, and {batch.rows:,} values for {list(values)}."
            )
        for column in columns if batch.rows else ():
            # A copy, since the caller may go on to change its array.
            column.updates.append(
                (stored, taken(batch.columns[column.attribute.name], np.arange(batch.rows)))
            )

    def delete(self, rows: Any) -> None:
        """Delete some rows. Their bytes stay until `compact` and `objds gc`.

        Args:
            rows: Indices, a slice or a mask.

        Example:
            >>> edit.delete(scores < 0.1)
        """
        if not self._is_done():
            self._deleted.append(self._stored(rows))

    def rename_column(self, name: str, new_name: str) -> None:
        """Rename an attribute. No values are touched.

        Args:
            name: As this editor's earlier calls have left it.
            new_name: A name that no other attribute has.

        Example:
            >>> edit.rename_column("y", "label")
        """
        if not self._is_done():
            column = self._column(name)
            attribute = renamed(column.attribute, new_name)
            parse_schema([attribute if one is column else one.attribute for one in self._draft.columns])
            column.attribute = attribute

    def drop_column(self, name: str) -> None:
        """Drop an attribute. Its bytes stay until `compact` and `objds gc`.

        Args:
            name: As this editor's earlier calls have left it.

        Example:
            >>> edit.drop_column("email")
        """
        if not self._is_done():
            self._draft.columns.remove(self._column(name))

    def commit(self) -> int:
        """Publish the edit, and give its version. If only the publishing failed, it can be called again.

        Example:
            >>> edited = Reader(config, version=edit.commit())
        """
        if self._published is not None:
            return self._published
        if not self._may_commit or os.getpid() != self._pid:
            self._is_done()
        session, draft = self._session, self._draft
        if draft.source.snapshot.schema and not draft.columns:
            raise SchemaError("The edit would leave no attribute. To remove the dataset, use `objds rm`.")
        self._end("commit() was called")
        draft.deleted = np.unique(np.concatenate([draft.deleted, *self._deleted]))

        def propose(latest: RowStorage) -> Change | None:
            merged = None if draft.is_empty else rebased(draft, latest, session)
            return None if merged is None or merged.is_empty else merged.change(session)

        commit = session.publish(propose)
        self._published = commit.version if commit else session.history.version
        for attempt in self._job_attempts:
            with suppress(StoreError):  # A writer need not have the right to delete.
                remove_leftovers(session.store, attempt, commit.change.shards if commit else ())
        return self._published

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.commit()
        else:
            self._may_commit = self._ended_because is not None
            self._end(f"its `with` block raised {kind.__name__}, and nothing was published")
            self._session.close()

    def __reduce__(self) -> Any:
        raise ConfigError(
            "A DataEditor can't be sent to another process. Send the config, and make one there."
        )

    def _column(self, name: object) -> DraftColumn:
        for column in self._draft.columns:
            if column.attribute.name == name:
                return column
        names = [one.attribute.name for one in self._draft.columns]
        raise UnknownNameError(f"{self._session.store.url()} has no attribute {name!r:.200}, only {names}.")

    def _stored(self, rows: Any) -> np.ndarray:
        indices = as_indices(rows, len(self))
        if not isinstance(rows, slice) and np.any(np.asarray(rows) < 0):
            raise RowIndexError(
                "An edit takes no negative index, which may stand for a row that is missing. Count from 0."
            )
        if len(indices) == len(self) > 2 and indices.max() <= 1:
            raise RowIndexError(
                f"rows is {len(self):,} zeros and ones, which as indices would name only rows 0 and 1. If it is a "
                "mask, pass it as booleans."
            )
        return self._draft.source.mask.stored(indices).copy()

    def _is_done(self) -> bool:
        """Whether an earlier run has published this edit, so that there is nothing to do."""
        if os.getpid() != self._pid:
            raise ClosedError(
                "This DataEditor belongs to the process that made it. Make one in each process."
            )
        if self._ended_because:
            raise ClosedError(f"This DataEditor has ended: {self._ended_because}. Make a new one.")
        return self._session.already_published

    def _end(self, because: str) -> None:
        self._ended_because = self._ended_because or because
        self._dropped.detach()
