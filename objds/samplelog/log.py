"""SampleLog: saves a value for every sample, and reads them back by epoch, batch or step."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from objds.config import DataConfig
from objds.config.options import seconds
from objds.errors import ClosedError, ConfigError, DataError, NotFoundError, ObjdsWarning, UnknownNameError
from objds.format.history import History
from objds.process import PerProcess
from objds.samplelog.catalog import Catalog
from objds.samplelog.loaders import measure
from objds.samplelog.outbox import import_hdf5
from objds.samplelog.publisher import create_log
from objds.samplelog.ranks import checked_ranks
from objds.samplelog.records import Records
from objds.samplelog.saves import EVAL, TRAIN, Column, Save, SaveOrigin, own_copies
from objds.samplelog.session import LogSession
from objds.samplelog.share import Share, find_share
from objds.samplelog.stored import is_index
from objds.store import DEFAULT_TIMEOUT

Names = str | Iterable[str]


class SampleLog:
    """A log in a folder or a bucket, which all ranks and threads may write at once.

    Args:
        location: a folder, a bucket's URL or a `DataConfig`.
        data_loader: the training loader. It gives a new log its sizes, and must agree with an existing one.
        index_names: the columns that tell which sample a row is, in order of preference.
        rank, world_size: by default those of the loader's sampler, else of the job.
        flush_interval: the seconds after which a save is sent in the background at the latest.
        single_writer: allow a store that can't keep racing writers apart.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | DataConfig,
        data_loader: Any = None,
        *,
        index_names: Names = ("trajectory_sample_index", "dataset_sample_index"),
        rank: int | None = None,
        world_size: int | None = None,
        flush_interval: float = 60.0,
        single_writer: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if not isinstance(location, str | os.PathLike | DataConfig):
            raise ConfigError(
                f"location is a folder, a bucket's URL or a DataConfig, not a {type(location).__name__}."
            )
        self.config = location if isinstance(location, DataConfig) else DataConfig.from_url(location)
        self.index_names = tuple(_names("index_names", index_names))
        self._ranks = None if rank is None and world_size is None else checked_ranks(rank, world_size)
        self._interval = seconds("flush_interval", flush_interval)
        self._trust_store, self._timeout = single_writer, timeout
        self._measured = None if data_loader is None else measure(data_loader, self._ranks)
        self._closed = False
        self._sessions: PerProcess[LogSession] = PerProcess()
        self._shares: PerProcess[Share] = PerProcess()
        catalog = self._open_or_create()
        self._epoch_sizes = catalog.epoch_sizes
        if self._measured is not None:
            self._epoch_sizes.require_same(
                self._measured.epoch_sizes, self._measured.ranks.world_size, self.config.url
            )
            import_hdf5()  # Now, rather than in the first step of training.
        self._sessions.value = LogSession(self.config, catalog, self._interval, self._trust_store)

    @property
    def batch_size(self) -> int:
        """The number of samples in a full batch, over all ranks."""
        return self._epoch_sizes.batch_size

    @property
    def n_samples_per_epoch(self) -> int:
        """The number of samples that the loaders of all ranks give in an epoch."""
        return self._epoch_sizes.n_samples_per_epoch

    @property
    def n_batches_per_epoch(self) -> int:
        return self._epoch_sizes.n_batches_per_epoch

    def save_train_tensors(
        self,
        tensors: Mapping[str, Any],
        step_idx: int | None = None,
        epoch_idx: int | None = None,
        batch_idx: int | None = None,
    ) -> None:
        """Save this rank's part of a batch, or with `epoch_idx` alone of a whole epoch."""
        steps = self._epoch_sizes.steps(step_idx, epoch_idx, batch_idx)
        columns, values, rows = own_copies(tensors)
        source = SaveOrigin(TRAIN, self._share.ranks, columns)
        if step_idx is None and batch_idx is None:
            saves = [
                Save(source, step, cut.stop - cut.start, {name: array[cut] for name, array in values.items()})
                for step, cut in zip(steps, self._share.cut_epoch(rows), strict=True)
            ]
        else:
            self._share.require_fit(rows, steps.start)
            saves = [Save(source, steps.start, rows, values)]
        self._add(saves)

    def save_eval_tensors(
        self,
        tensors: Mapping[str, Any],
        step_idx: int | None = None,
        epoch_idx: int | None = None,
        batch_idx: int | None = None,
        update: bool = False,
    ) -> None:
        """Append to a step's records. With `update`, a row replaces those that have its sample index."""
        if step_idx is None and (epoch_idx is None or batch_idx is None):
            raise ConfigError(
                "Evaluation records belong to one step: pass step_idx, or epoch_idx and batch_idx."
            )
        step = self._epoch_sizes.steps(step_idx, epoch_idx, batch_idx).start
        columns, values, rows = own_copies(tensors)
        index = next((name for name in self.index_names if name in values), "")
        if update and not is_index(columns, index):
            raise DataError(
                f"update=True needs a column with one index a sample, named one of {list(self.index_names)}. "
                "Add it, or name yours with index_names=. Nothing was saved."
            )
        self._add(
            [
                Save(
                    SaveOrigin(EVAL, self._share.ranks, columns, index if update else None),
                    step,
                    rows,
                    values,
                )
            ]
        )

    def read_train_tensors(
        self,
        names: Names | None = None,
        step_idx: int | None = None,
        epoch_idx: int | None = None,
        batch_idx: int | None = None,
        remove_nans: bool | str = False,
        as_numpy: bool = False,
    ) -> dict[str, Any]:
        """The rows of a batch, an epoch or the log that have all these columns, by batch and then by rank."""
        steps = self._epoch_sizes.steps_to_read(step_idx, epoch_idx, batch_idx)
        return self._read(TRAIN, names, steps, remove_nans, None, as_numpy)

    def read_eval_tensors(
        self,
        names: Names | None = None,
        step_idx: int | None = None,
        epoch_idx: int | None = None,
        batch_idx: int | None = None,
        remove_nans: bool | str = False,
        as_numpy: bool = False,
        sort_by: str | None = None,
    ) -> dict[str, Any]:
        """The records of a step, an epoch or the log, in position order or by the column `sort_by`."""
        steps = self._epoch_sizes.steps_to_read(step_idx, epoch_idx, batch_idx)
        return self._read(EVAL, names, steps, remove_nans, sort_by, as_numpy)

    def flush(self) -> None:
        """Return once every earlier save is durable. After a failure it can be called again."""
        if (session := self._sessions.value) is not None:
            session.outbox.flush()

    def close(self) -> None:
        """Flush, and refuse further saves. Reading still works."""
        self._closed = True
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"SampleLog({self.config.url!r}, {self._epoch_sizes})"

    def _open_or_create(self) -> Catalog:
        history = History(self.config.store(self._timeout))
        with suppress(NotFoundError):  # The bucket may be yet to make.
            history.update()
        if history.described_by is None:
            if self._measured is None:
                raise ConfigError(
                    f"There is no sample log at {history.store.url()}. Check the location, or pass data_loader "
                    "to start a new one."
                )
            create_log(self.config, history, self._measured.epoch_sizes, self._trust_store)
            self._trust_store = True
        return Catalog(history)

    @property
    def _session(self) -> LogSession:
        """This process's session. A forked or unpickled log starts its own, without the parent's unsent saves."""
        return self._sessions.get(
            lambda: LogSession(
                self.config, Catalog.of(self.config, self._timeout), self._interval, self._trust_store
            )
        )

    @property
    def _share(self) -> Share:
        """This rank's share of each batch. It is found at the first save, since a process group may start late."""
        return self._shares.get(lambda: find_share(self._epoch_sizes, self._measured, self._ranks))

    def _add(self, saves: Sequence[Save]) -> None:
        if self._closed:
            raise ClosedError(f"The log at {self.config.url} was closed. Open it again to save more.")
        if self.index_names and saves[0].values.keys().isdisjoint(self.index_names):
            warnings.warn(
                f"None of the index columns {list(self.index_names)} is among {list(saves[0].values)}, so these "
                "values may not be traced to their samples. Dataset(with_index=True) gives an index; "
                "index_names= names your own.",
                ObjdsWarning,
                stacklevel=3,
            )
        self._session.add(saves)

    def _read(
        self, part: str, names: Names | None, steps: range, remove_nans: Any, sort_by: Any, as_numpy: bool
    ) -> dict[str, Any]:
        if not isinstance(remove_nans, bool | np.bool_ | str):
            raise ConfigError(f"remove_nans is True, False or a column's name, not {remove_nans!r:.60}.")
        session = self._session
        records = Records(part, session.saves(part, steps), session.catalog.load)
        known = session.columns(part)
        asked = records.names if names is None else _names("names", names)
        nan_names = [remove_nans] if isinstance(remove_nans, str) else records.names if remove_nans else []
        needed = asked if sort_by is None else [*asked, sort_by]
        self._require_known([*needed, *nan_names], known, part)
        if sort_by is not None and not is_index([known[sort_by]], sort_by):
            raise ConfigError(f"sort_by needs one number a sample, and {sort_by!r} holds {known[sort_by]}.")
        rows = records.having(needed)
        if names is None and len(rows) < len(records.order):
            raise _incomplete_rows(records, len(records.order) - len(rows))
        records.load(needed, nan_names)
        if nan_names:
            rows = records.without_nans(rows, nan_names)
        if sort_by is not None:
            keys = records.values(known[sort_by], rows).reshape(-1)
            rows = rows[
                np.argsort(keys.astype(np.float32) if keys.dtype.kind == "V" else keys, kind="stable")
            ]
        arrays = {name: records.values(known[name], rows) for name in asked}
        return arrays if as_numpy else {name: _tensor(array) for name, array in arrays.items()}

    def _require_known(self, names: Sequence[Any], known: dict[str, Column], part: str) -> None:
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise UnknownNameError(
                    f"The log at {self.config.url} has no {part} column {name!r:.80}. It has {sorted(known)}."
                )


def _names(option: str, given: Any) -> list[str]:
    is_single = isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0
    names = [given] if is_single else list(given)
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{option} is a column's name or a list of them, not {given!r:.80}.")
    return names


def _incomplete_rows(records: Records, left_out: int) -> ConfigError:
    partial = [name for name in records.names if len(records.having([name])) < len(records.order)]
    return ConfigError(
        f"{left_out} rows lack some of {partial}. Choose columns with names=, which gives the rows that have "
        "all of them."
    )


def _tensor(array: np.ndarray) -> Any:
    import torch

    is_bfloat16 = array.dtype.kind == "V"
    return (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if is_bfloat16
        else torch.from_numpy(array)
    )
