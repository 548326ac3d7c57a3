"""A cursor's indices, each with the key that its randomness comes from."""

from collections.abc import Iterator
from itertools import repeat

from objds.loading.cursor import Cursor
from objds.loading.stages.context import Context, KeyedIndices, row_keys
from objds.sampling.permutation import Ints, Keys
from objds.sampling.state import State


def keyed_blocks(cursor: Cursor, first: State) -> Iterator[tuple[Ints, Keys]]:
    """The rest of an epoch, some steps at a time and a line for each."""
    return ((one.indices, row_keys(first.seed, first.epoch, one.positions)) for one in cursor.blocks(first))


def keyed_lines(cursor: Cursor, first: State, seeded: bool = False) -> Iterator[KeyedIndices]:
    """The same, a step at a time, as torch's loader takes them."""
    for lines, keys in keyed_blocks(cursor, first):
        yield from map(KeyedIndices.of, lines, map(Context, keys, repeat(seeded)))
