"""What a stage knows of a batch besides its values: a key for each row, from which all its randomness comes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NoReturn, Self

import numpy as np

from objds.errors import ConfigError
from objds.loading.stages.buffers import Memory
from objds.sampling.permutation import GOLDEN, Ints, Keys, random_keys, scrambled


class Use(IntEnum):
    """Salts a key for each stage, so that stages draw unrelated numbers from it."""

    DECODE = 0
    TRANSFORM = 1
    BATCH_TRANSFORM = 2
    GETITEM = 3
    CROP = 4
    ANCHOR = 5


def subkeys(keys: Keys, count: int) -> Keys:
    """`count` unrelated keys for each one, as `(keys, count)`."""
    return scrambled(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * GOLDEN)


def uniform(keys: Keys, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each key. Unlike NumPy's generators, they never change with its version."""
    return (subkeys(keys, count) >> np.uint64(11)) * 2.0**-53


@dataclass(slots=True)
class Context:
    """What travels with a batch's items. Index it like the batch's rows, to get the context of some of them."""

    keys: Keys | None = None
    """Each row's random key. None if the rows come from no order, and nothing is random."""
    seeded: bool = False
    """Whether transforms find the global generators seeded by their key."""
    buffers: Memory | None = None
    """Reusable memory in which the whole batch may be built."""
    planned: bool = False
    """Whether a planner fetches these rows, so that reading them need start no download."""
    mask: np.ndarray | None = None
    """With `with_mask`: false for the rows that only pad the batch."""
    formers: np.ndarray | None = None
    """In an epoch that began before a takedown: the earlier packs that the items stand for, as in `Drawn`."""

    def __getitem__(self, places: Any) -> "Context":
        keys, formers = self.keys, self.formers
        keys, formers = None if keys is None else keys[places], None if formers is None else formers[places]
        return Context(keys, self.seeded, None, self.planned, None, formers)

    def keys_for(self, use: Use) -> Keys:
        assert self.keys is not None
        return scrambled(self.keys ^ np.uint64(use))

    def empty(self, name: object, shape: tuple[int, ...]) -> np.ndarray:
        """An uninitialized uint8 array for the column of this name."""
        return np.empty(shape, np.uint8) if self.buffers is None else self.buffers.empty(name, shape)


class KeyedIndices(list[Any]):
    """A batch's indices, which take their context through any loader to the dataset."""

    context: Context

    @classmethod
    def of(cls, indices: Ints | list[int], context: Context) -> Self:
        keyed = cls(indices if isinstance(indices, list) else indices.tolist())
        keyed.context = context
        if context.formers is not None:
            for at, former in enumerate(context.formers):
                if former is not None:
                    keyed[at] = FormerIndex(keyed[at], context[at : at + 1])
        return keyed

    def numbers(self) -> list[int]:
        """The indices as plain integers, which are right only together with the context."""
        return self.copy() if self.context.formers is None else list(map(without_context, self.copy()))

    def __iter__(self) -> Iterator[Any]:
        """Each index takes its key along, through a dataset that wraps one of ours."""
        for at, index in enumerate(self.copy()):
            yield index if type(index) is FormerIndex else KeyedIndex.of(index, self.context[at : at + 1])

    def __reduce__(self) -> tuple[Any, ...]:
        context = self.context
        assert context.keys is not None
        # As bytes, which pickle several times quicker than arrays do.
        return _unpickled, (
            self.numbers(),
            context.keys.tobytes(),
            context.seeded,
            context.planned,
            context.formers,
        )


def _unpickled(indices: list[int], keys: bytes, seeded: bool, planned: bool, formers: Any) -> KeyedIndices:
    context = Context(np.frombuffer(keys, np.uint64), seeded, None, planned, None, formers)
    return KeyedIndices.of(indices, context)


class KeyedIndex(int):
    """One index, which takes its context through a `__getitem__` of the user's."""

    context: Context

    @classmethod
    def of(cls, index: int, context: Context) -> Self:
        keyed = cls(index)
        keyed.context = context
        return keyed


@dataclass(slots=True)
class FormerIndex:
    """The index of a pack of the version before a takedown, which only its context identifies.

    It is no integer: a wrapper that turned it into another index would drop the context, and read the wrong pack.
    """

    number: int
    context: Context

    def __repr__(self) -> str:
        return "<a pack from before a takedown, whose index can't be changed>"

    def _refuse(self, *_: object) -> NoReturn:
        raise ConfigError(
            "This epoch began before a takedown, so its packs are those of an earlier version, and a wrapper such as "
            "Subset or ConcatDataset can't renumber them. Give the loader the objds source itself, or begin the next "
            "epoch with set_epoch()."
        )

    __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __floordiv__ = __mod__ = _refuse


CARRIERS = (KeyedIndices, KeyedIndex, FormerIndex)
"""The types of index that carry a context."""


def without_context(key: Any) -> Any:
    if type(key) is KeyedIndices:
        return key.numbers()
    return key.number if type(key) is FormerIndex else key


def context_of(key: Any, count: int, seeded: bool, draw: Callable[[], int] | None) -> Context:
    """The context that came with these indices, or else a new one with keys from the seed that `draw` gives."""
    context: Context | None = key.context if type(key) in CARRIERS else None
    if context is not None and context.keys is not None and len(context.keys) == count:
        return replace(context, seeded=True, buffers=None) if seeded else context
    return Context(None if draw is None else random_keys(count, draw()), seeded)


def numpy_seed() -> int:
    return int(np.random.randint(2**63, dtype=np.int64))
