"""`Checkpoints`, and the thread that saves in the background."""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, TypeVar

from objds.checks import whole_number
from objds.config import DataConfig
from objds.config.options import seconds
from objds.errors import ConfigError, IntegrityError, NotFoundError
from objds.format.checkpoints.manifest import read_manifest
from objds.format.checkpoints.series import Series
from objds.format.entries import StoredFile
from objds.format.history import History
from objds.format.publish import require_create_if_absent
from objds.maintain.checkpoints import describe_run
from objds.process import PerProcess
from objds.store import DEFAULT_TIMEOUT
from objds.store.transfers import checked_workers
from objds.threads import DaemonPool
from objds.torch.checkpoints.group import RankGroup
from objds.torch.checkpoints.optimizers import Models

if TYPE_CHECKING:
    from objds.torch.checkpoints.loading import Load

T = TypeVar("T")

_LOADS = 3


class Checkpoints:
    """The checkpoints of one run. Each appears whole or not at all, and none holds a pickle.

    In a process group, every rank calls `save`, `load` and `read`.

    Args:
        location: a folder, a bucket's URL, or a `DataConfig` for a server that needs settings.
        keep: keep the newest `keep` checkpoints, and free the others after each save. By default all stay.
        distributed: `False` if only this process uses them, although it is in a process group.
        num_worker_threads: objects that each rank moves at a time. By default as many as help.
        single_writer: allow a store that ignores create-if-absent.
        timeout: seconds without progress before an error.

    Example:
        >>> checkpoints = Checkpoints("s3://bucket/runs/a", keep=3)
        >>> state = {"model": model, "optimizer": optimizer, "loader": loader}
        >>> step = checkpoints.load(state) or 0
        >>> checkpoints.save(step + 100, state)
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | DataConfig,
        keep: int | None = None,
        *,
        distributed: bool = True,
        num_worker_threads: int | None = None,
        single_writer: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.config = location if isinstance(location, DataConfig) else DataConfig.from_url(location)
        self.keep = None if keep is None else whole_number("keep", keep)
        self._threads = checked_workers(num_worker_threads)
        if distributed not in (True, False) or single_writer not in (True, False):
            raise ConfigError(
                f"distributed and single_writer are True or False, not {distributed!r} and {single_writer!r}."
            )
        self._distributed, self._single_writer = distributed, single_writer
        self._timeout = seconds("timeout", timeout)
        self._written: PerProcess[Series] = PerProcess()
        self._models: PerProcess[Models] = PerProcess()
        self._pending: PerProcess[tuple[Future[None], Any]] = PerProcess()

    @property
    def steps(self) -> list[int]:
        """The steps that can be loaded now, in the order that they were saved."""
        return [saved.step for saved in self._series().update()]

    def save(self, step: int, state: Mapping[str, Any], *, blocking: bool = True) -> None:
        """Store a state and each rank's random generators, in place of any checkpoint of this step.

        Args:
            step: a whole number from 0 up, the same on every rank.
            state: a dict of objects with `state_dict()`, tensors and plain values.
            blocking: `False` returns once the tensors are copied. A failure is then raised by the next `save`,
                `load`, `read` or `wait`.

        Example:
            >>> checkpoints.save(step, {"model": model, "optimizer": optimizer}, blocking=False)
        """
        step = whole_number("step", step, least=0)
        self._save(str(step), step, state, blocking)

    def load(
        self, state: MutableMapping[str, Any], step: int | None = None, *, rank: int | None = None
    ) -> int | None:
        """Load a checkpoint in place, and give its step; or `None`, if there is none at all.

        Args:
            state: as for `save`. A key may be a dotted name, and only what the keys name is fetched. If they
                name all that was saved, the random generators are restored too.
            step: by default the one that was saved last.
            rank: take what this rank saved, where the ranks differed.

        Example:
            >>> checkpoints.load({"model.encoder": encoder}, step=2000)
        """
        if not isinstance(state, Mapping) or not state:
            raise ConfigError(f"state is a dict such as {{'model': model}}, not {state!r:.60}.")
        models = self._models.get(Models)  # An optimizer may be loaded after its model.
        found = self._with_checkpoint(_name_of(step), lambda load: load.into(state, models), rank)
        return None if found is None else found[0]

    def read(self, name: str | None = None, step: int | None = None, *, rank: int | None = None) -> Any:
        """A saved value by its dotted name, or the whole state. Its tensors are whole, and on the CPU.

        Args:
            name: an entry, a submodule or one tensor. Only that is fetched.
            step: by default the one that was saved last.
            rank: give what this rank saved, rather than the parts of all ranks put together.

        Example:
            >>> weight = checkpoints.read("model.head.weight")
        """
        return self._use(_name_of(step), lambda load: load.values([name])[0], rank)

    def describe(self, step: int | None = None) -> dict[str, Any]:
        """A checkpoint's time, tensors, bytes uploaded and dataset versions, without fetching any tensor.

        Args:
            step: by default the one that was saved last.

        Example:
            >>> checkpoints.describe()["datasets"][0]["version"]
        """
        if (described := describe_run(self._series().history, _name_of(step))["checkpoint"]) is None:
            raise self._nothing_saved()
        return dict(described)

    def wait(self) -> None:
        """Return once the background save, if there is one, is published; or raise what stopped it.

        Example:
            >>> checkpoints.save(step, state, blocking=False)
            >>> checkpoints.wait()
        """
        if self._pending.value is None:
            return
        future, at_exit = self._pending.value
        while not wait([future], 0.5).done:
            pass  # Each of its waits has a deadline. Short ones here let Ctrl-C through on Windows.
        self._pending.value = None
        at_exit.cancel()
        atexit.unregister(at_exit)
        future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self.wait()

    def __repr__(self) -> str:
        return f"Checkpoints({self.config.url!r}, keep={self.keep})"

    def _series(self) -> Series:
        store = self.config.store(self._timeout)
        store.single_writer = self._single_writer
        return Series(History(store))

    def _series_to_write(self, group: RankGroup) -> Series:
        def make() -> Series:
            series = self._series()
            if group.rank == 0:
                if not series.update():
                    series.store.prepare()
                if not self._single_writer:
                    require_create_if_absent(series.store)
            return series

        return self._written.get(make)

    def _save(
        self,
        name: str,
        step: int,
        state: Mapping[str, Any],
        blocking: bool,
        models: Mapping[str, Any] | None = None,
    ) -> None:
        """Save a state. `models` are further models, beyond those in the state, that name optimizers' parameters."""
        from objds.torch.checkpoints.saving import (
            CheckpointSave,  # torch.distributed.checkpoint is slow to import.
        )

        self.wait()
        group = RankGroup(self._distributed)
        save = CheckpointSave(group, name, step, self._threads)
        group.agree(lambda: save.capture(state, models or {}, copy=not blocking))

        def publish() -> None:
            try:
                save.publish(lambda: self._series_to_write(group), self.keep)
            except BaseException as error:
                self._written.value = None
                error.add_note(f"While saving checkpoint {name} to {self.config.url}.")
                raise

        if blocking:
            return publish()
        # A multiprocessing child runs finalizers, but not `atexit`.
        at_exit = multiprocessing.util.Finalize(None, self.wait, exitpriority=10)
        atexit.register(at_exit)
        self._pending.value = DaemonPool(1, "checkpoint").submit(publish), at_exit

    def _use(self, name: str | None, use: Callable[["Load"], T], rank: int | None = None) -> T:
        if (found := self._with_checkpoint(name, use, rank)) is None:
            raise self._nothing_saved()
        return found[1]

    def _with_checkpoint(
        self, name: str | None, use: Callable[["Load"], T], rank: int | None
    ) -> tuple[int, T] | None:
        """Call `use` on a checkpoint that rank 0 picks and holds for all. If it is freed meanwhile, pick again."""
        from objds.torch.checkpoints.loading import Load

        rank = None if rank is None else whole_number("rank", rank, least=0)
        self.wait()
        group, series = RankGroup(self._distributed), self._series()
        tried: list[StoredFile] = []
        failure: Exception | None = None

        def pick(asked: list[Any]) -> list[Any]:
            if len(set(asked)) > 1:
                raise ConfigError(f"The ranks ask for different checkpoints: {sorted(set(map(str, asked)))}.")
            saved = held.enter_context(series.holding(name))
            return [saved and saved.file.to_dict()] * len(asked)

        def begin(file: StoredFile) -> Load:
            where, manifests = f"Checkpoint {file.name} of {series.store.url()}", []
            group.agree(lambda: manifests.append(read_manifest(series.store, file)))
            return Load(series.store, manifests[0], where, group, self._threads, rank)

        while True:
            with ExitStack() as held:
                picked = group.exchange(lambda: name, pick)
                file = picked and StoredFile.from_dict(picked)
                if failure and (not file or file in tried or len(tried) == _LOADS):
                    raise failure
                if not file:
                    return None
                tried.append(file)
                try:
                    return picked["step"], use(begin(file))
                except IntegrityError as error:
                    error.add_note("Tensors may be partly loaded. Load an earlier one of `steps` with step=.")
                    failure = error

    def _nothing_saved(self) -> NotFoundError:
        return NotFoundError(f"{self.config.url} has no checkpoint.")


def _name_of(step: int | None) -> str | None:
    return None if step is None else str(whole_number("step", step, least=0))
