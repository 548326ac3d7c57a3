"""The dataset that a write goes to: checked before the first upload, and published to after the last."""

import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from objds.config.data import DataConfig, require_config
from objds.errors import ConfigError, ConflictError, NotFoundError, ObjdsWarning, SchemaError
from objds.format.commit import APPEND, DATASET, REPLACE, Change
from objds.format.entries import Shard, StoredFile
from objds.format.history import History
from objds.format.publish import publish, require_writable
from objds.schema import Schema, require_same_schema
from objds.store import Store
from objds.write.probe import Probe

_MAX_WRITE_ID = 512


class Target:
    def __init__(
        self, config: DataConfig, *, refresh: bool, write_id: str | None, single_writer: bool, timeout: float
    ) -> None:
        require_config(config)
        check_write_options(write_id, refresh, single_writer)
        self.config, self._refresh, self.write_id = config, refresh, write_id
        self.store = config.store(timeout)
        self.store.single_writer = single_writer
        self.history = _history_to_write_to(self.store)
        require_writable(self.history, DATASET)
        self._name, self._additional = config.identity(self.history)
        self.already_published = write_id in self.history.write_ids
        self.schema = self._choose_schema()
        self._opened_at = self.history.version
        self.probe = Probe(self.store)
        if self.already_published:
            warn_already_published(self.history, write_id, None)
        elif not single_writer:
            self.probe.run()

    def publish(
        self,
        attempt: str,
        shards: Sequence[Shard],
        files: Sequence[StoredFile] = (),
        tables: Sequence[StoredFile] = (),
        check: Callable[[History], None] | None = None,
        extra: dict[str, Any] | None = None,
    ) -> None:
        """Commit the write.

        `check` is called with each history that the commit might follow, and raises to refuse it.
        """
        change = Change(
            op=REPLACE if self._refresh else APPEND,
            attempt=attempt,
            write_id=self.write_id,
            name=self._name,
            additional=self._additional,
            schema=self.schema,
            compressor=self.config.compressor,
            shards=tuple(shards),
            files=tuple(files),
            tables=tuple(tables),
            extra=extra or {},
        )

        def propose(history: History) -> Change | None:
            if attempt in history.attempts or self.write_id in history.write_ids:
                return None
            if history.described_by and not (shards or files or tables or self._refresh):
                return None
            if not self._refresh:
                self._require_same_attributes()
            if check is not None:
                check(history)
            return change

        try:
            publish(self.history, propose)
        finally:
            self.probe.finish()
        if not self.already_published:
            warn_already_published(self.history, self.write_id, attempt)

    def _require_same_attributes(self) -> None:
        """Raise if the attributes changed meanwhile.

        Equal schemas aren't enough: columns may have been swapped or replaced.
        """
        for commit in self.history.commits[self._opened_at :]:
            edit, schema = commit.change.edit, commit.change.schema
            if edit and (set(schema) != set(self.schema) or edit.was != tuple(one.name for one in schema)):
                raise ConflictError(
                    f"Version {commit.version} of {self.store.url()} has added, renamed or dropped an attribute "
                    "meanwhile, so nothing of this write was published. Write it again with the present ones."
                )

    def _choose_schema(self) -> Schema:
        declared, stored = self.config.attributes, self.history.described_by
        if declared is None:
            if stored is None:
                raise SchemaError(f"{self.store.url()} doesn't exist yet, so its config needs attributes=.")
            return stored.schema
        if stored is not None and not self._refresh and not self.already_published:
            require_same_schema(tuple(declared), stored.schema, self.store.url())
        return tuple(declared)


def check_write_options(write_id: str | None, refresh: bool, single_writer: bool) -> None:
    if write_id is not None and not (isinstance(write_id, str) and 0 < len(write_id) <= _MAX_WRITE_ID):
        raise ConfigError(f"write_id is text of 1 to {_MAX_WRITE_ID} letters, not {write_id!r:.80}.")
    if refresh not in (True, False) or single_writer not in (True, False):  # "false" would count as true.
        raise ConfigError(
            f"refresh and single_writer are True or False, not {refresh!r} and {single_writer!r}."
        )


def warn_if_dropped(writer: object, url: str, publishing_method: str) -> "weakref.finalize[[], object]":
    """A finalizer that warns in this process, and not in its forks. Detach it once the writer has ended."""
    kind, pid = type(writer).__name__, os.getpid()
    message = (
        f"A {kind} for {url} was dropped and published nothing. Use `with`, or call {publishing_method}()."
    )

    def warn() -> None:
        if os.getpid() == pid:
            warnings.warn(message, ObjdsWarning, stacklevel=1)

    return weakref.finalize(writer, warn)


def warn_already_published(history: History, write_id: str | None, attempt: str | None) -> None:
    """Warn that this `write_id` is already published, unless this very attempt published it."""
    commit = history.write_ids.get(write_id) if write_id else None
    if commit and commit.change.attempt != attempt:
        warnings.warn(
            f"write_id {write_id!r} is already published, as version {commit.version} of "
            f"{history.store.url()}, so this write adds nothing. For new rows, use a new write_id.",
            ObjdsWarning,
            stacklevel=4,
        )


def history_of(config: DataConfig, timeout: float) -> History:
    """The dataset's history, which is empty if the bucket doesn't exist yet."""
    history = History(config.store(timeout))
    with suppress(NotFoundError):
        history.update()
    return history


def _history_to_write_to(store: Store) -> History:
    if not store.in_place:
        with suppress(NotFoundError):  # The bucket is nearly always there, so it is asked for only if not.
            return History(store).update()
    store.prepare()
    return History(store).update()
