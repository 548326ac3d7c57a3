"""Gathers a cursor's batches, in step with the planner.

Each NumPy call is a large share of a small batch. So small batches are gathered several at once, and then cut apart,
whatever their source and storage are.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import Any, TypeAlias

import numpy as np

from objds.errors import CacheError, ClosedError, ObjdsError, UnavailableError
from objds.fetching.planner import Planner
from objds.fetching.stats import seconds_fetching
from objds.loading.columns import cut, merged, size_of
from objds.loading.source import Source
from objds.loading.stages.buffers import Memory
from objds.loading.stages.context import Context, KeyedIndices
from objds.loading.timings import DECODING, DISK, STORE, Timings
from objds.sampling.cursor import Block

Finish: TypeAlias = Callable[[Any, Context], Any]
"""Makes a batch of its columns, or of its indices."""
Task: TypeAlias = Callable[[], Any]

# Enough to spread a gather's fixed cost. It grows from one batch, so that a peek reads no more.
_BYTES_AT_ONCE = 2**22
_GROWTH = 4


class Reading:
    def __init__(
        self,
        blocks: Iterator[Block],
        planner: Planner,
        stride: int,
        timings: Timings,
        seeded: bool = False,
        masked: bool = False,
        buffers: Iterator[Memory | None] | None = None,
    ) -> None:
        self._blocks, self._planner, self._stride = blocks, planner, stride
        self._timings = timings
        self._seeded, self._masked, self._buffers = seeded, masked, buffers or repeat(None)
        self._at_once = 1

    def indices(self) -> Iterator[KeyedIndices]:
        """Each step's indices once its rows have come, for code that reads them by itself."""
        for block in self._blocks:
            for step, (start, stop) in enumerate(pairwise(block.edges)):
                self._wait(block, step)
                yield KeyedIndices.of(block.items[start:stop], self._context(block, start, stop))

    def tasks(self, source: Source, finish: Finish, superbatch: int = 1) -> Iterator[Task]:
        """A task for every `superbatch` steps. They must be drawn in order, and may then run side by side."""
        may_join = not source.decodes
        # glibc keeps twice the largest array that was ever freed. Without this one, which is never touched, it could
        # give each gather's pages back to the system, and faulting them in again would halve the speed.
        np.empty(2 * _BYTES_AT_ONCE, np.uint8)
        pieces: list[tuple[Task, Context, int]] = []
        wanted = superbatch
        for block in self._blocks:
            step = 0
            while step < block.steps:
                count = min(
                    block.steps - step, self._wait(block, step), self._at_once if superbatch == 1 else wanted
                )
                if superbatch == 1 and count > 1:
                    yield from self._several(source, finish, block, step, count)
                else:
                    pieces.append(
                        self._one(source, block, step, count, may_join, wanted == count == superbatch)
                    )
                    if not (wanted := wanted - count):
                        yield partial(_finished, finish, pieces)
                        pieces, wanted = [], superbatch
                step += count

    def _one(
        self, source: Source, block: Block, step: int, count: int, may_join: bool, is_whole: bool
    ) -> tuple[Task, Context, int]:
        """A call that gives the columns of `count` steps."""
        start, stop = block.edges[step], block.edges[step + count]
        context = self._context(block, start, stop)
        context.buffers = next(self._buffers) if is_whole else None
        return (
            partial(self._columns, source, block.items[start:stop], context, may_join),
            context,
            stop - start,
        )

    def _several(self, source: Source, finish: Finish, block: Block, step: int, count: int) -> Iterator[Task]:
        edges = block.edges[step : step + count + 1]
        context = self._context(block, edges[0], edges[-1])
        try:
            columns = self._compact_columns(source, block.items[edges[0] : edges[-1]], context)
        except (UnavailableError, CacheError, ClosedError):
            raise
        except ObjdsError:  # It belongs to one of the batches, and those before that one must still come.
            self._at_once = 1
            for one in range(step, step + count):
                yield partial(_finished, finish, [self._one(source, block, one, 1, False, False)])
            return
        self._measure(columns, count)
        batches = cut(columns, [edge - edges[0] for edge in edges])
        contexts: Any = repeat(context)
        if block.keys is not None or self._masked or block.formers is not None:
            contexts = [self._context(block, start, stop) for start, stop in pairwise(edges)]
        yield from map(
            partial, repeat(finish), map(source.widened, batches) if source.is_compact else batches, contexts
        )

    def _measure(self, columns: Sequence[Any], steps: int) -> None:
        fitting = steps * _BYTES_AT_ONCE // max(1, size_of(columns))
        self._at_once = max(1, min(_GROWTH * self._at_once, fitting))

    def _columns(self, source: Source, items: np.ndarray, context: Context, may_join: bool) -> Sequence[Any]:
        columns = self._compact_columns(source, items, context)
        if may_join:
            self._measure(columns, 1)
        return source.widened(columns)

    def _compact_columns(self, source: Source, items: np.ndarray, context: Context) -> list[Any]:
        timings, fetching = self._timings, seconds_fetching()
        gathered = timings.timed(DISK, source.gather, items, context)
        if fetching := seconds_fetching() - fetching:
            timings.busy[DISK] -= fetching
            timings.busy[STORE] += fetching / timings.threads
        columns: list[Any] = timings.timed(DECODING, source.compact_columns, gathered, context)
        return columns

    def _wait(self, block: Block, step: int) -> int:
        steps: int = self._timings.timed(
            STORE, self._planner.wait, block.epoch, block.position + step * self._stride
        )
        return steps

    def _context(self, block: Block, start: int, stop: int) -> Context:
        return _context(block, start, stop, self._seeded, self._masked)


def indices_in(blocks: Iterator[Block], seeded: bool) -> Iterator[KeyedIndices]:
    """Each step's indices, for readers that run ahead of a `Reading` of the same blocks."""
    for block in blocks:
        for start, stop in pairwise(block.edges):
            yield KeyedIndices.of(block.items[start:stop], _context(block, start, stop, seeded, False))


def _context(block: Block, start: int, stop: int, seeded: bool, masked: bool) -> Context:
    mask = None
    if masked:
        mask = np.ones(stop - start, bool) if block.mask is None else block.mask[start:stop]
    keys = None if block.keys is None else block.keys[start:stop]
    return Context(
        keys, seeded, None, True, mask, None if block.formers is None else block.formers[start:stop]
    )


def joined_context(contexts: Sequence[Context]) -> Context:
    keys, masks = _joined([one.keys for one in contexts]), _joined([one.mask for one in contexts])
    formers = None
    if keys is not None and any(one.formers is not None for one in contexts):
        each = ((one.formers, len(one.keys)) for one in contexts if one.keys is not None)
        formers = np.concatenate([np.full(count, None) if its is None else its for its, count in each])
    return Context(keys, contexts[0].seeded, None, True, masks, formers)


def _joined(parts: list[Any]) -> Any:
    return None if any(one is None for one in parts) else np.concatenate(parts)


def _finished(finish: Finish, pieces: list[tuple[Task, Context, int]]) -> Any:
    if len(pieces) == 1:
        ((read, context, _),) = pieces
        return finish(read(), context)
    reads, contexts, sizes = zip(*pieces, strict=True)
    places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return finish(
        merged([(its, read()) for its, read in zip(places, reads, strict=True)]), joined_context(contexts)
    )
