"""Stream: endless batches of one shape, with a mask and a small exact state."""

import copy
import os
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np

from objds.config.options import whole_number
from objds.errors import ClosedError, ConfigError, ObjdsWarning
from objds.order.forecast import forecast, review
from objds.order.state import State
from objds.order.steps import Cluster
from objds.process import PerProcess
from objds.read.loading.draws import Draws, Mode
from objds.read.loading.prefetch import Ahead
from objds.read.rows import INDEX_NAME

if TYPE_CHECKING:
    from objds.read.reader import Reader

MAX_ROWS_AT_ONCE = 2**28
_LANE_COUNTS = (64, 32, 16, 8, 4, 2, 1)


class Stream:
    """An endless iterator of `(batch, mask)`. `Reader.batches` makes one."""

    def __init__(
        self,
        reader: "Reader",
        batch_size: int,
        mode: Mode,
        superbatch: int | None,
        seed: int,
        lanes: int | None,
        cluster: Cluster,
    ) -> None:
        if mode not in get_args(Mode):
            raise ConfigError(f"mode is one of {get_args(Mode)}, not {mode!r:.80}.")
        if reader.transform is not None:
            raise ConfigError(
                "A stream gives whole batches, and this reader has a transform of single rows. Open it without "
                "one, and apply that to the batches."
            )
        if not len(reader):
            raise ConfigError(f"{reader!r} has no rows to draw batches from.")
        self.batch_size = whole_number("batch_size", batch_size, 1, MAX_ROWS_AT_ONCE)
        most = MAX_ROWS_AT_ONCE // self.batch_size
        self.superbatch = None if superbatch is None else whole_number("superbatch", superbatch, 1, most)
        self.mode, self.rows = mode, len(reader)
        self._reader = reader
        self._draws = Draws(reader.view, mode, self.batch_size, cluster)
        self._start = _first_state(self._draws, seed, lanes)
        self._taken = 0
        self._ahead: PerProcess[tuple[Ahead, weakref.finalize[[], Stream]]] = PerProcess()
        self._closed = False

    @property
    def steps_per_epoch(self) -> int:
        """How many batches it takes all ranks together to draw as many rows as there are."""
        return -(-self.rows // self._draws.stride)

    @property
    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        """The shape of one row of each attribute."""
        reader = self._reader
        shapes = {
            one.name: () if at in reader._squeezed else one.shape for at, one in enumerate(reader.attributes)
        }
        return shapes | ({INDEX_NAME: ()} if reader._with_index else {})

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        dtypes = {one.name: one.dtype for one in self._reader.attributes}
        return dtypes | ({INDEX_NAME: np.dtype(np.int64)} if self._reader._with_index else {})

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, np.ndarray]:
        if self._closed:
            raise ClosedError("This stream was closed. Make a new one.")
        try:
            values, mask = self._ahead.get(self._read_ahead)[0].take()
        except BaseException:
            self._stop()  # So that the next call tries this same batch again.
            raise
        self._taken += self.superbatch or 1
        if self.superbatch is not None:
            values, mask = list(map(self._stacked, values)), self._stacked(mask)
        return dict(zip(self._reader._names, values, strict=True)) if self._reader._as_dict else values, mask

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, as small JSON. It is the same on every rank."""
        return {"mode": self.mode, **self._state.to_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from there, with the state's seed and order."""
        saved = State.from_dict(state_dict)
        if state_dict.get("mode") != self.mode or (saved.shuffle == "none") != (self.mode == "ordered"):
            theirs = f"a stream with mode={state_dict['mode']!r:.80}" if "mode" in state_dict else "a loader"
            raise ConfigError(f"The state is from {theirs}, and this stream has mode={self.mode!r}.")
        replace(self._start, shuffle=saved.shuffle).check_resumes(saved)
        self._stop()
        self._start, self._taken = replace(saved, version=self._start.version), 0

    def close(self) -> None:
        """Stop reading ahead, and let the cache evict its shards. Dropping the stream does the same."""
        self._closed = True
        self._stop(patient=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _ahead=PerProcess())
        return other

    def __repr__(self) -> str:
        return f"<Stream of {self.batch_size:,} rows a batch, mode {self.mode!r}, from {self._reader!r}>"

    @property
    def _state(self) -> State:
        return self._draws.skip(self._start, self._taken)

    def _after(self, steps: int, superbatch: int) -> Self:
        """An independent stream that starts so many batches further on."""
        other = copy.copy(self)
        other._taken, other.superbatch, other._closed = self._taken + steps, superbatch, False
        return other

    def _step_back(self) -> None:
        """What was just taken never reached the loop."""
        self._stop()
        self._taken -= self.superbatch or 1

    def _stacked(self, column: Any) -> Any:
        if isinstance(column, list):
            return [column[at : at + self.batch_size] for at in range(0, len(column), self.batch_size)]
        return column.reshape(self.superbatch, self.batch_size, *column.shape[1:])

    def _read_ahead(self) -> tuple[Ahead, "weakref.finalize[[], Stream]"]:
        ahead = Ahead(self._reader._values, self._draws, self._state, self.superbatch or 1)
        dropped: weakref.finalize[[], Stream] = weakref.finalize(self, lambda: ahead.stop())
        dropped.atexit = False
        return ahead, dropped

    def _stop(self, patient: bool = False) -> None:
        if self._ahead.value is not None:
            (ahead, dropped), self._ahead.value = self._ahead.value, None
            dropped.detach()
            ahead.stop(patient)


def cluster_of(rank: int | None, world_size: int | None, ranks_per_node: int | None) -> Cluster:
    """What isn't given comes from torchrun's variables."""
    size = _setting("world_size", world_size, "WORLD_SIZE", 1, 2**20) or 1
    if size == 1 and rank is None:
        return Cluster()
    own = _setting("rank", rank, "RANK", 0, size - 1)
    if own is None:
        raise ConfigError(f"The job has {size} ranks, and this process doesn't know its own. Pass rank=.")
    if ranks_per_node is None and size != _setting("world_size", None, "WORLD_SIZE", 1, 2**20):
        return Cluster(own, (size,))  # The variables describe other ranks than these.
    local = _setting("ranks_per_node", ranks_per_node, "LOCAL_WORLD_SIZE", 1, size) or size
    nodes = os.environ.get("GROUP_WORLD_SIZE") if ranks_per_node is None else None
    if size % local or nodes not in (None, str(size // local)):
        raise ConfigError(
            f"{size} ranks don't make equal nodes of {local}. Where nodes differ in size, pass ranks_per_node=1."
        )
    return Cluster(own, (local,) * (size // local))


def _setting(name: str, given: int | None, variable: str, least: int, most: int) -> int | None:
    if given is not None:
        return whole_number(name, given, least, most)
    text = os.environ.get(variable, "").strip()
    if text in ("", "-1"):
        return None
    return whole_number(f"The variable {variable}", int(text) if text.isdecimal() else text, least, most)


def _first_state(draws: Draws, seed: int, lanes: int | None) -> State:
    view, ends = draws.view, draws.grouped.ends
    snapshot, options = view.source.snapshot, view.source.options
    state = State(
        dataset_id=snapshot.dataset_id,
        version=snapshot.version,
        content=snapshot.content,
        view=view.digest,
        rows=len(view),
        shuffle="none" if draws.mode == "ordered" else "global",
        seed=whole_number("seed", seed, -(2**63), 2**64 - 1),
        lanes=1 if lanes is None else whole_number("lanes", lanes),
    )
    # The reader's own limit, not the cache's smallest of the moment: all ranks must choose the same order.
    sizes, limit = view.source.cached_sizes[draws.grouped.shards] * (not options.index), options.cache_limit
    if draws.mode == "ordered" or (lanes is None and (limit is None or sizes.sum() <= limit)):
        return state
    state = replace(state, shuffle="lanes")
    if lanes is None and limit is not None:
        needs = (
            (count, forecast(ends, sizes, state, count, 1, Cluster(), limit).need) for count in _LANE_COUNTS
        )
        state = replace(state, lanes=next((count for count, need in needs if 2 * need <= limit), 1))
    advice = review(ends, sizes, state, draws.batch_size, draws.cluster, limit)
    if advice and (lanes is not None or len(draws.cluster.nodes) > 1):
        warnings.warn(advice, ObjdsWarning, stacklevel=4)
    return state
