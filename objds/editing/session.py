"""A dataset that is open to be changed: its versions to read from, and the one commit at the end."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from objds.cache.folder import CacheFolder
from objds.config import DataConfig
from objds.config.data import require_config
from objds.config.options import seconds
from objds.errors import ConflictError, IntegrityError
from objds.fetching.options import Options
from objds.fetching.storage import RowStorage
from objds.format import keys
from objds.format.commit import DATASET, Change, Commit
from objds.format.history import History
from objds.format.links.sources import Sources
from objds.format.publish import publish, require_writable
from objds.format.snapshot import Snapshot, require_declared, snapshot_of
from objds.store import Store
from objds.write.ingest.shards import Destination
from objds.write.probe import Probe
from objds.write.target import check_write_options, warn_already_published


class EditSession:
    def __init__(
        self,
        config: DataConfig,
        write_id: str | None,
        single_writer: bool,
        timeout: float,
        version: int | str | None = None,
    ) -> None:
        require_config(config)
        check_write_options(write_id, False, single_writer)
        self.config, self.write_id, self.attempt = config, write_id, keys.new_id()
        self.history = config.history(seconds("timeout", timeout))
        self.store = self.history.store
        self.store.single_writer = single_writer
        require_writable(self.history, DATASET)
        self.already_published = write_id in self.history.write_ids
        self._probe = Probe(self.store)
        if self.already_published:
            warn_already_published(self.history, write_id, None)
        elif not single_writer:  # It waits for the server, so it runs beside the work.
            self._probe.start()
        self._sources = config.sources(timeout)
        self.opened = self.open(snapshot_of(self.history, None if self.already_published else version))
        if config.attributes is not None:
            require_declared(tuple(config.attributes), self.history, self.opened.snapshot)

    def open(self, snapshot: Snapshot) -> RowStorage:
        return ranged_source(self.store, snapshot, self._sources)

    def latest(self) -> RowStorage:
        is_same = self.history.version == self.opened.snapshot.version
        return self.opened if is_same else self.open(snapshot_of(self.history))

    def since(self) -> list[Change]:
        """What others have published since it was opened."""
        return [commit.change for commit in self.history.commits[self.opened.snapshot.version :]]

    def destination(self, **changes: Any) -> Destination:
        snapshot, size = self.opened.snapshot, self.config.max_object_size
        return replace(
            Destination(self.store, snapshot.schema, snapshot.compressor, size, self.attempt), **changes
        )

    def change(self, op: str, **parts: Any) -> Change:
        snapshot = self.opened.snapshot
        return Change(
            op,
            attempt=self.attempt,
            write_id=self.write_id,
            name=snapshot.name,
            additional=snapshot.additional,
            compressor=snapshot.compressor,
            **parts,
        )

    def require_safe_store(self) -> None:
        self._probe.require_passed()

    def publish(self, propose: Callable[[RowStorage], Change | None]) -> Commit | None:
        """Commit the change that `propose` makes of the latest version. It is called again after each lost race."""

        def checked(history: History) -> Change | None:
            if self._published():
                return None
            latest = self.latest()
            if change := propose(latest):
                latest.snapshot.contents.after(change)  # What readers would refuse must not be stored.
            return change

        try:
            publish(self.history, checked, self.require_safe_store)
        except (IntegrityError, ConflictError) as error:
            self.history.update()
            if not self._published():
                self.explain(error)
                raise
        finally:
            self.close()
        if not self.already_published:
            warn_already_published(self.history, self.write_id, self.attempt)
        return self._published()

    def explain(self, error: Exception) -> None:
        """Raise a clearer error if an object is missing because `gc` has retired the version meanwhile."""
        version = self.opened.snapshot.version
        if isinstance(error, IntegrityError) and self.history.update().is_retired(version):
            raise self.conflict(f"`objds gc` has removed version {version}") from error

    def conflict(self, cause: str) -> ConflictError:
        return ConflictError(
            f"Since version {self.opened.snapshot.version} of {self.store.url()} was opened, {cause}, so nothing "
            "was published. Do it again, on the latest version."
        )

    def close(self) -> None:
        self._probe.finish()

    def _published(self) -> Commit | None:
        return self.history.attempts.get(self.attempt) or self.history.write_ids.get(self.write_id or "")


def ranged_source(store: Store, snapshot: Snapshot, sources: Sources) -> RowStorage:
    """A version's storage that reads only the bytes asked for, and keeps none on disk."""
    timeout = store.timeout
    return RowStorage(
        store,
        snapshot,
        Options(True, False, 4, timeout, False, CacheFolder(None, timeout), None, True),
        sources,
    )
