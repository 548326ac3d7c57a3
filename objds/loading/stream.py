"""Stream: endless batches of one shape, with a mask and a small exact state."""

import copy
import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np

from objds.checks import whole_number
from objds.errors import ClosedError, ConfigError, ObjdsWarning
from objds.loading.budget_cursor import Budget, BudgetCursor
from objds.loading.cursor import Cursor, Tail
from objds.loading.cursors import cursor_of
from objds.loading.pins import Pins
from objds.loading.stages.context import Context, Use
from objds.loading.stages.functions import Stage, checked_function
from objds.loading.streamable import Streamable
from objds.loading.superbatches import Superbatches
from objds.prefetch import PARTING_SECONDS, Prefetch, checked_threads
from objds.process import PerProcess
from objds.ranks import Cluster, Placement, decoding_threads
from objds.sampling.state import State

Mode: TypeAlias = Literal["random", "shuffle", "epochs", "ordered"]
_Step: TypeAlias = tuple[Any, np.ndarray, Context]
_Ahead: TypeAlias = "tuple[Prefetch[_Step], weakref.finalize[..., Stream]]"

MAX_ROWS_AT_ONCE = 2**28


class Streaming:
    """Gives `batches` to what is `Streamable`."""

    def batches(
        self: Streamable,
        batch_size: int | None = None,
        mode: Mode = "shuffle",
        superbatch: int | None = None,
        seed: int = 0,
        *,
        lanes: int | None = None,
        shuffle_shards: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
        batch_transform: Callable[..., Any] | None = None,
        num_threads: int | None = None,
        max_tokens: int | None = None,
        length: Any = None,
        multiple_of: int = 1,
    ) -> "Stream":
        """An endless stream of `(batch, mask)`, read ahead in the background. The mask is false for padding.

        Args:
            batch_size: rows for each rank in a step.
            mode: "random" draws with replacement, and "shuffle" joins permutations end to end. "epochs" and
                "ordered" pad the last batch of each permutation, or of each pass in index order.
            superbatch: give so many batches at once, stacked.
            seed: the same on every rank.
            lanes, shuffle_shards: either one chooses the loader's shuffle in place of a full permutation.
            rank, world_size, ranks_per_node: by default those of torchrun's variables, else one process.
            batch_transform: a function of each batch or superbatch, without its mask.
            num_threads: how many batches are decoded and transformed side by side.
            max_tokens: in place of a `batch_size`, make batches of similar lengths that hold at most so many
                tokens once they are padded to the longest.
            length: with that, the name of the attribute whose length counts, or a length for each row.
            multiple_of: with that, what the padded length is rounded up to.

        Example:
            >>> with reader.batches(256, seed=1) as stream:
            ...     batch, mask = next(stream)
        """
        cluster = Placement(rank, world_size, ranks_per_node, use_group=False).alone()
        return Stream(
            self,
            batch_size,
            mode,
            superbatch,
            seed,
            lanes,
            shuffle_shards,
            cluster,
            batch_transform,
            num_threads,
            Budget(max_tokens, length, multiple_of),
        )


class Stream:
    """An endless iterator of `(batch, mask)`. `Reader.batches` makes one."""

    def __init__(
        self,
        reader: Streamable,
        batch_size: int | None,
        mode: Mode,
        superbatch: int | None,
        seed: int,
        lanes: int | None,
        shuffle_shards: int | None,
        cluster: Cluster,
        batch_transform: Callable[..., Any] | None,
        num_threads: int | None,
        budget: Budget,
    ) -> None:
        if mode not in get_args(Mode):
            raise ConfigError(f"mode is one of {get_args(Mode)}, not {mode!r:.80}.")
        if reader.transform is not None:
            raise ConfigError(
                "A stream gives whole batches, and this reader has a transform of single rows. Open it without "
                "one, and pass batches() a batch_transform."
            )
        if not len(reader.view):
            raise ConfigError(f"{reader!r} has no rows to draw batches from.")
        if budget.is_given:
            budget.refuse(batch_size=batch_size, superbatch=superbatch)
            batch_size = 1
        self.batch_size = whole_number("batch_size", batch_size, 1, MAX_ROWS_AT_ONCE)
        most = MAX_ROWS_AT_ONCE // self.batch_size
        self.superbatch = None if superbatch is None else whole_number("superbatch", superbatch, 1, most)
        self.mode, self.rows = mode, len(reader.view)
        self._reader, self._transform = reader, None
        if checked_function("batch_transform", batch_transform, "one batch") is not None:
            self._transform = Stage(batch_transform, "The batch_transform", Use.BATCH_TRANSFORM)  # type: ignore[arg-type]
        if (threads := checked_threads(num_threads)) is None:
            threads = decoding_threads(cluster) if reader._decodes else 1
        self._threads = max(1, threads)
        tail: Tail = "short" if mode in ("epochs", "ordered") else "wrap"
        self._cursor: Cursor = (
            BudgetCursor(reader.view, budget, tail, mode == "random")
            if budget.is_given
            else cursor_of(reader.view, self.batch_size, tail, replacement=mode == "random")
        )
        self._cursor.cluster = cluster
        self._start = _first_state(self._cursor, mode, seed, lanes, shuffle_shards)
        self._taken = 0
        self._ahead: PerProcess[_Ahead] = PerProcess()
        self._closed = False

    @property
    def steps_per_epoch(self) -> int:
        """How many batches it takes all ranks together to draw as many rows as there are."""
        return self._cursor.count(len(self._cursor.items), self._cursor.stride)

    @property
    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        """The shape of one row of each attribute."""
        return {one.name: one.shape for one in self._reader._outputs}

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        """The NumPy type of each attribute."""
        return {one.name: one.dtype for one in self._reader._outputs}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, np.ndarray]:
        if self._closed:
            raise ClosedError("This stream was closed. Make a new one.")
        # It is put back only with the batch, so after an error or an interrupt the same batch is read anew.
        ahead, self._ahead.value = self._ahead.value or self._read_ahead(), None
        try:
            batch, mask, context = next(ahead[0])
            if self._transform is not None and self._reader.seed_transforms:
                # Here, because the global generators are the loop's too.
                batch = self._transform.whole(batch, Context(context.keys, seeded=True))
        except BaseException:
            ahead[1]()
            raise
        self._taken, self._ahead.value = self._taken + (self.superbatch or 1), ahead
        return batch, mask

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, as small JSON. It is the same on every rank."""
        return {"mode": self.mode, **self._state.to_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from there, with the state's seed and order."""
        marked = isinstance(state_dict, Mapping) and "order_version" in state_dict
        if marked and state_dict.get("mode") != self.mode:
            theirs = f"a stream with mode={state_dict['mode']!r:.80}" if "mode" in state_dict else "a loader"
            raise ConfigError(f"The state is from {theirs}, and this stream has mode={self.mode!r}.")
        saved = self._cursor.loaded(state_dict, self._start)
        if (saved.shuffle == "none") != (self.mode == "ordered"):
            raise ConfigError(f"The state's shuffle, {saved.shuffle!r}, doesn't go with mode={self.mode!r}.")
        self._stop()
        self._start, self._taken = saved, 0

    def close(self) -> None:
        """Stop reading ahead, and let the cache evict its shards. Dropping the stream does the same."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _ahead=PerProcess())
        return other

    def __repr__(self) -> str:
        cursor = self._cursor
        size = f"{self.batch_size:,} rows"
        if isinstance(cursor, BudgetCursor):
            size = f"up to {cursor.items.max_tokens:,} tokens"
        return f"<Stream of {size} a batch, mode {self.mode!r}, from {self._reader!r}>"

    @property
    def _state(self) -> State:
        return self._cursor.after(self._start, self._taken)

    def _after(self, steps: int, superbatch: int) -> Self:
        """An independent stream that starts so many batches further on."""
        other = copy.copy(self)
        other._taken, other.superbatch, other._closed = self._taken + steps, superbatch, False
        return other

    def _step_back(self) -> None:
        """What was just taken never reached the loop."""
        self._stop()
        self._taken -= self.superbatch or 1

    def _read_ahead(self) -> _Ahead:
        reader, transform = self._reader, self._transform
        keyed = reader._draws or transform is not None
        batches = Superbatches(reader, self._cursor, self._state, self.superbatch or 1, keyed)
        names, size = list(self.shapes) if reader._as_dict else None, self.superbatch and self.batch_size
        finish = partial(_batch, names, size, None if reader.seed_transforms else transform)
        reads = Prefetch(
            map(partial, itertools.repeat(finish), batches), self._threads, self._threads + 1, "stream"
        )
        runs_libraries = reader._decodes or transform is not None
        stop: weakref.finalize[..., Stream] = weakref.finalize(
            self, _stop, reads, batches.pins, PARTING_SECONDS * runs_libraries
        )
        stop.atexit = runs_libraries
        return reads, stop

    def _stop(self) -> None:
        ahead, self._ahead.value = self._ahead.value, None
        if ahead is not None:
            ahead[1]()


def _batch(
    names: list[str] | None, size: int | None, transform: Stage | None, decode: Callable[[], _Step]
) -> _Step:
    """With a `size`, a superbatch of batches that long."""
    values, mask, context = decode()
    if size is not None:
        values, mask = [_stacked(column, size) for column in values], _stacked(mask, size)
    batch = values if names is None else dict(zip(names, values, strict=True))
    return batch if transform is None else transform.whole(batch, context), mask, context


def _stacked(column: Any, size: int) -> Any:
    if isinstance(column, list):
        return [column[at : at + size] for at in range(0, len(column), size)]
    return column.reshape(len(column) // size, size, *column.shape[1:])


def _stop(reads: Prefetch[Any], pins: Pins, wait: float) -> None:
    reads.stop(wait)
    pins.release()


def _first_state(
    cursor: Cursor, mode: Mode, seed: int, lanes: int | None, shuffle_shards: int | None
) -> State:
    if mode == "ordered":
        return cursor.first_state("none", seed, 1 if lanes is None else lanes, shuffle_shards)
    state = cursor.endless_shuffle(seed, lanes, shuffle_shards)
    advice = cursor.review(state, cursor.own_limit)
    if advice and (lanes is not None or shuffle_shards is not None or len(cursor.cluster.nodes) > 1):
        warnings.warn(advice, ObjdsWarning, stacklevel=4)
    return state
