"""Stream: endless batches of one shape, with a mask and a small exact state."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import repeat, starmap
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np

from objds.checks import whole_number
from objds.errors import ClosedError, ConfigError, ObjdsWarning
from objds.fetching.planner import Planner, smallest_cache_limit
from objds.loading.batchers.batcher import MOST_ROWS, Batcher
from objds.loading.epochs import Progress
from objds.loading.executor import Executor
from objds.loading.iterator import Pass
from objds.loading.source import Source
from objds.loading.stages.context import Context
from objds.loading.stages.functions import checked_function
from objds.prefetch import checked_threads
from objds.process import PerProcess
from objds.ranks import Cluster
from objds.sampling.cursor import Block, Cursor, Tail
from objds.sampling.shuffles import Wishes
from objds.sampling.state import State, shuffle_mode

Mode: TypeAlias = Literal["random", "shuffle", "epochs", "ordered"]
Convert: TypeAlias = Callable[[Any, np.ndarray], Any]


def tail_of(mode: Mode) -> Tail:
    if mode not in get_args(Mode):
        raise ConfigError(f"mode is one of {get_args(Mode)}, not {mode!r:.80}.")
    return "short" if mode in ("epochs", "ordered") else "wrap"


class Stream:
    """An endless iterator of `(batch, mask)`. A source's `batches` makes one."""

    convert: Convert | None = None
    """A framework's last step, on the loop's thread. A batch counts as taken only if that succeeds."""

    def __init__(
        self,
        source: Source,
        batcher: Batcher,
        mode: Mode,
        superbatch: int | None,
        cluster: Cluster,
        batch_transform: Callable[..., Any] | None,
        num_threads: int | None,
        **order: Any,
    ) -> None:
        if not len(source):
            raise ConfigError(f"{source!r} has no rows to draw batches from.")
        if superbatch is not None and batcher.full_size is None:
            raise ConfigError("max_tokens makes batches of several shapes, so it takes no superbatch.")
        if mode == "ordered" and batcher.weights is not None:
            raise ConfigError('weights draws rows at random, so it doesn\'t go with mode="ordered".')
        self.mode, self.rows, self.batch_size, self.cluster = mode, len(source), batcher.batch_size, cluster
        most = MOST_ROWS // self.batch_size
        self.superbatch = None if superbatch is None else whole_number("superbatch", superbatch, 1, most)
        self._source, self._batcher = source, batcher
        self._transform = checked_function("batch_transform", batch_transform, "one batch")
        self._threads = None if (threads := checked_threads(num_threads)) is None else max(1, threads)
        self._cursor = batcher.cursor(source.make_sampler(batcher))
        self._cursor.cluster = cluster
        self._progress = Progress(source, self._cursor, _first_state(source, self._cursor, mode, **order))
        self._pass: PerProcess[_Pass] = PerProcess()
        self._closed = False

    @property
    def steps_per_epoch(self) -> int:
        """How many batches it takes all ranks together to draw as many rows as there are."""
        return self._cursor.count(self._cursor.sampler.length, self._cursor.stride)

    @property
    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        """The shape of one row of each attribute."""
        return {one.name: one.shape for one in self._source.output_attributes}

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        """The NumPy type of each attribute."""
        return {one.name: one.dtype for one in self._source.output_attributes}

    @property
    def stats(self) -> dict[str, float]:
        """Where the loop's time has gone, as for `objds.torch.DataLoader`."""
        return self._progress.timings.shares()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, Any]:
        if self._closed:
            raise ClosedError("This stream was closed. Make a new one.")
        if self._pass.value is None:
            executor = _Executor(self._source, self.cluster, self._transform, self._threads)
            executor.stack(self.superbatch, self.batch_size)
            self._pass.value = _Pass(self._progress, executor, self._batcher.full_size, self.convert)
        # Python checks for Ctrl-C after the built-in `next` returns, when the batch has been counted.
        return self._pass.value.__next__()

    def state_dict(self) -> dict[str, Any]:
        """The stream's position, as a small JSON-compatible dict. It is the same on every rank."""
        return {"mode": self.mode, **self._cursor.sampler.saved(self._cursor.after(self._progress.state, 0))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state, with its seed and order."""
        marked = isinstance(state_dict, Mapping) and "order_version" in state_dict
        if marked and state_dict.get("mode") != self.mode:
            theirs = f"a stream with mode={state_dict['mode']!r:.80}" if "mode" in state_dict else "a loader"
            raise ConfigError(f"The state is from {theirs}, and this stream has mode={self.mode!r}.")
        saved = self._cursor.sampler.loaded(state_dict, self._progress.upcoming)
        if (saved.shuffle == "none") != (self.mode == "ordered"):
            raise ConfigError(f"The state's shuffle, {saved.shuffle!r}, doesn't go with mode={self.mode!r}.")
        self._stop()
        self._progress.jump_to(saved)

    def branch(self, steps: int) -> Self:
        """An independent stream that starts `steps` batches further on."""
        other = object.__new__(type(self))
        progress = Progress(self._source, self._cursor, self._cursor.after(self._progress.state, steps))
        vars(other).update(vars(self), _progress=progress, _pass=PerProcess(), _closed=False)
        return other

    def close(self) -> None:
        """Stop reading ahead, and let the cache evict its shards. Dropping the stream does the same."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self.branch(0)

    def __repr__(self) -> str:
        return f"<Stream of {self._batcher} a batch, mode {self.mode!r}, from {self._source!r}>"

    def _stop(self) -> None:
        running, self._pass.value = self._pass.value, None
        if running is not None:
            running.close()


class _Executor(Executor):
    masked = True

    def __init__(
        self, source: Source, cluster: Cluster, transform: Callable[..., Any] | None, threads: int | None
    ) -> None:
        super().__init__(source, cluster, None, transform, threads, seeded=False, runs_ahead=True)
        if not (source.decodes or source.changes_rows or transform is not None):
            self.parting_seconds = 0

    def stack(self, superbatch: int | None, batch_size: int) -> None:
        self.superbatch, self._size = superbatch or 1, superbatch and batch_size

    def _collated(self, read: Any, context: Context) -> Any:
        batch = super()._collated(read, context)
        if not self._size:
            return batch
        if isinstance(batch, dict):
            return {name: _stacked(column, self._size) for name, column in batch.items()}
        is_columns = isinstance(batch, list) and all(
            len(one) == self._size * self.superbatch for one in batch
        )
        return [_stacked(one, self._size) for one in batch] if is_columns else _stacked(batch, self._size)

    def _delivered(self, batch: Any, context: Context) -> Any:
        return batch, _stacked(context.mask, self._size) if self._size else context.mask


class _Pass(Pass[tuple[Any, Any]]):
    def __init__(
        self, progress: Progress, executor: Executor, size: int | None, convert: Convert | None
    ) -> None:
        self._executor, self._size, self._convert = executor, size, convert
        self._steps_at_once, self._lag, self._is_keyed = executor.superbatch, executor.lag, executor.is_keyed
        super().__init__(progress)

    def _open(
        self, first: State, blocks: Iterator[Block], planner: Planner, cleanup: ExitStack
    ) -> Iterator[Any]:
        if self._size is not None:
            blocks = map(Block.padded_to, blocks, repeat(self._size))
        batches = self._executor.batches(
            blocks, planner, self._progress.cursor.stride, self._progress.timings, cleanup
        )
        return batches if self._convert is None else starmap(self._convert, batches)


def _stacked(column: Any, size: int) -> Any:
    if isinstance(column, list):
        return [column[at : at + size] for at in range(0, len(column), size)]
    return column.reshape(len(column) // size, size, *column.shape[1:])


def _first_state(
    source: Source,
    cursor: Cursor,
    mode: Mode,
    seed: int,
    shuffle: object,
    lanes: int | None,
    shuffle_shards: int | None,
) -> State:
    wishes = Wishes.checked(seed, lanes, shuffle_shards)
    if shuffle_mode(shuffle) == "none":
        raise ConfigError('A stream\'s shuffle is True or "global". For index order, pass mode="ordered".')
    state = cursor.sampler.first_state("none" if mode == "ordered" else shuffle_mode(shuffle), wishes)
    if advice := cursor.review(state, smallest_cache_limit(source.storages)):
        warnings.warn(advice, ObjdsWarning, stacklevel=4)
    return state
