"""DataSaver: takes batches, and publishes them all at once or not at all."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

from objds.config import DataConfig
from objds.config.options import byte_count
from objds.errors import ClosedError, ConfigError, DataError
from objds.format.entries import Shard, StoredFile
from objds.progress import progress_bar
from objds.schema import MAX_NAME_LENGTH
from objds.store import DEFAULT_TIMEOUT
from objds.store.transfers import checked_workers
from objds.write.batch import CheckedBatch, convert_batch, require_names
from objds.write.logs import LogWriter, batches_of, parse_anchors, require_inside
from objds.write.packer import FilledShard, Packer
from objds.write.target import Target, warn_if_dropped
from objds.write.uploader import Uploader

_PART_SIZES = 5 * 2**20, 5 * 2**30  # S3's bounds


class DataSaver:
    """Saves rows to a dataset. `disconnect()`, or a clean exit from `with`, publishes them.

    Args:
        config: the dataset. A new one needs its `attributes`.
        num_worker_threads: shards uploaded at a time. By default as many as help, within 256 MiB.
        inmemory: build shards in memory, not in the temporary folder.
        refresh: replace the dataset's rows, files and attributes, rather than append.
        multipart_upload_size: larger objects are uploaded in parts. By default 64 MiB.
        cast: "safe" refuses a value that its type can't hold, and "unsafe" casts as NumPy does.
        write_id: names the write, so that running it again adds nothing.
        single_writer: allow a store that ignores create-if-absent.
        timeout: seconds without progress before an error.
        progress: show bars. By default only for long transfers on a terminal or in a notebook, on rank 0.

    Example:
        >>> with DataSaver(config) as saver:
        ...     saver({"image": images, "label": labels})
    """

    def __init__(
        self,
        config: DataConfig,
        *,
        num_worker_threads: int | None = None,
        inmemory: bool = False,
        refresh: bool = False,
        multipart_upload_size: int | str | None = None,
        cast: Literal["safe", "unsafe"] = "safe",
        write_id: str | None = None,
        single_writer: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        progress: bool | None = None,
    ) -> None:
        if cast not in ("safe", "unsafe"):
            raise ConfigError(f'cast is "safe" or "unsafe", not {cast!r}.')
        workers = checked_workers(num_worker_threads)
        part_size = multipart_upload_size
        part_size = (
            None if part_size is None else byte_count("multipart_upload_size", part_size, *_PART_SIZES)
        )
        self.config = config
        self._unsafe = cast == "unsafe"
        self._target = Target(
            config, refresh=refresh, write_id=write_id, single_writer=single_writer, timeout=timeout
        )
        self._packer = Packer(self._target.schema, config.max_object_size)
        self._bar = progress_bar(f"Saving {config.dataset_name}", None, progress)
        self._uploader = Uploader(
            self._target.store,
            config.compressor,
            workers=workers,
            inmemory=inmemory,
            part_size=part_size,
            bar=self._bar,
        )
        self._files: dict[str, StoredFile] = {}
        self._logs = LogWriter(
            self._target.history, self._uploader, refresh or self._target.already_published
        )
        self._rows = 0
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._uploaded: tuple[Sequence[Shard], Sequence[StoredFile]] | None = None
        self._published = False
        self._ended_because: str | None = None
        self._dropped = warn_if_dropped(self, self._target.store.url(), "disconnect")

    def __call__(self, batch: Mapping[str, Any], filetype: bool = False) -> None:
        """Save a batch: each attribute's values, one a row. With `filetype=True`, whole files by name."""
        self._require_open()
        if filetype:
            self._save_files(batch)
        else:
            self._add(convert_batch(batch, self._target.schema, self._unsafe))

    def append(self, row: Mapping[str, Any]) -> None:
        """Save one row."""
        require_names(row, self._target.schema)
        self({name: [value] for name, value in row.items()})

    def append_log(
        self,
        name: str,
        data: Mapping[str, Any] | Iterable[Mapping[str, Any]],
        anchors: Mapping[str, Any] | None = None,
    ) -> None:
        """Save a batch, or an iterable of them, as one named log. Anchors count from the log's first row."""
        self._require_open()
        with self._lock:
            self._logs.require_free(name)
            batches, sets = batches_of(name, data), parse_anchors(name, anchors)
            start = stop = self._rows
            try:
                for given in batches:
                    batch = convert_batch(given, self._target.schema, self._unsafe)
                    if isinstance(data, Mapping):
                        require_inside(name, sets, batch.rows)
                    self._add(batch)
                    stop += batch.rows
                if stop != self._rows:
                    raise DataError(f"Other rows were saved in the middle of log {name!r:.200}.")
                require_inside(name, sets, stop - start)
            except BaseException as error:
                if self._rows > start:
                    self._end(f"log {name!r:.200} broke off, and nothing was published ({error!r})")
                raise
            if not self._target.already_published:
                with self._writing():
                    self._logs.add(name, start, stop, sets)

    def disconnect(self) -> None:
        """Finish the uploads and publish. If only the publishing failed, it can be called again."""
        self._require_own_process()
        with self._lock:
            if self._published:
                return
            if self._uploaded is None:
                with self._writing():
                    self._upload(self._packer.flush())
                    self._uploaded = self._uploader.finish(), self._logs.finish()
                # No more rows, even if publishing fails: its commit may have arrived all the same.
                self._end("disconnect() was called")
            shards, tables = self._uploaded
            files = list(self._files.values())
            self._target.publish(self._uploader.attempt, shards, files, tables, self._logs.check)
            self._published = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.disconnect()
        else:
            self._end(f"its `with` block raised {kind.__name__}, and nothing was published")
            self._target.probe.finish()

    def __reduce__(self) -> Any:
        raise ConfigError(
            "A DataSaver can't be sent to another process. Send the config, and make one there."
        )

    def _add(self, batch: CheckedBatch) -> None:
        with self._writing():
            self._uploader.raise_errors()
            if not self._target.already_published:
                self._upload(self._packer.add(batch))
            self._rows += batch.rows

    def _upload(self, full_shards: Iterable[FilledShard]) -> None:
        for packed in full_shards:
            self._uploader.submit(self._packer.arrays, packed)

    def _save_files(self, files: Mapping[str, Any]) -> None:
        if not isinstance(files, Mapping):
            raise DataError(
                f"With filetype=True, pass a dict from names to paths, not a {type(files).__name__}."
            )
        for name in files:
            if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
                raise DataError(f"A file's name is text of 1 to {MAX_NAME_LENGTH} letters, not {name!r:.80}.")
        if not self._target.already_published:
            with self._lock:
                self._require_open()
                self._files.update(
                    {name: self._uploader.put_file(name, path) for name, path in files.items()}
                )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Guards a write. A failure inside may have lost rows that were accepted, so it closes the saver."""
        self._require_open()
        with self._lock:
            self._require_open()
            try:
                yield
            except BaseException as error:
                self._end(f"it failed, and nothing was published ({type(error).__name__}: {error})")
                raise

    def _require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise ClosedError("This DataSaver belongs to the process that made it. Make one in each process.")

    def _require_open(self) -> None:
        self._require_own_process()
        if self._ended_because:
            raise ClosedError(f"This DataSaver has ended: {self._ended_because}. Make a new one.")

    def _end(self, because: str) -> None:
        self._ended_because = self._ended_because or because
        self._dropped.detach()
        self._bar.close()
