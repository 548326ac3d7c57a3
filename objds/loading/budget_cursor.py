"""The cursor over batches that keep to a budget of tokens. Its positions count batches, one a rank in each step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError
from objds.loading.cursor import Block, Part, Tail
from objds.loading.source_cursor import SourceCursor
from objds.sampling.permutation import Ints
from objds.sampling.state import State
from objds.views.budgets import Budgets
from objds.views.view import View

_BATCHES_AT_ONCE = 256
_TOKENS_AT_ONCE = 2**22


class Budget(NamedTuple):
    """A loader's or a stream's arguments, as they were given."""

    max_tokens: Any
    length: Any
    multiple_of: Any

    @property
    def is_given(self) -> bool:
        return self.max_tokens is not None or self.length is not None or self.multiple_of != 1

    def refuse(self, **others: Any) -> None:
        """Options that don't go with a budget."""
        for name, value in others.items():
            if value is not None:
                raise ConfigError(
                    f"max_tokens makes batches of its own, so it takes no {name}. Leave one out."
                )


class BudgetCursor(SourceCursor):
    items: Budgets

    def __init__(self, view: Any, budget: Budget, tail: Tail, replacement: bool = False) -> None:
        if budget.max_tokens is None:
            raise ConfigError("length= and multiple_of= go with max_tokens=.")
        if not isinstance(view, View):
            raise ConfigError(
                "max_tokens batches the rows of one dataset, or of a view of it. Packs and windows have one length "
                "already. To mix documents of differing lengths, pack each source, and give the mix a batch_size."
            )
        super().__init__(Budgets(view, *budget), 1, tail, replacement)

    def blocks(self, state: State) -> Iterator[Block]:
        at_once = max(1, min(_BATCHES_AT_ONCE, _TOKENS_AT_ONCE // self.items.max_tokens))
        for numbers, positions, real in super().blocks(state):
            for at in range(0, len(numbers), at_once):
                some = slice(at, at + at_once)
                for indices, places in self._rows(state, numbers[some, 0], positions[some, 0]):
                    yield Block(indices[None], places[None], real * len(indices))

    def batch_sizes(self, state: State) -> Iterator[tuple[int, int]]:
        return ((block.indices.size, block.real) for block in self.blocks(state))

    def indices_at(self, state: State) -> Ints:
        return self.items.batches(super().indices_at(state), *_keyed_by(state))[0]

    def _across_epochs(self, state: State, start: int) -> list[Part]:
        (part,) = super()._across_epochs(state, start)
        ((indices, places),) = self._rows(part.epoch, part.indices, part.positions)
        return [part._replace(indices=indices, real=len(indices), positions=places)]

    def _rows(self, state: State, numbers: Ints, positions: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Each batch's indices, and a place in the epoch for each, which its key comes from."""
        indices, sizes = self.items.batches(numbers, *_keyed_by(state))
        stops = sizes.cumsum()
        places = (positions * self.items.max_tokens - stops + sizes).repeat(sizes) + np.arange(len(indices))
        for start, stop in zip((stops - sizes).tolist(), stops.tolist(), strict=True):
            yield indices[start:stop], places[start:stop]


def _keyed_by(state: State) -> tuple[int, int]:
    """Without a shuffle, every epoch has the same batches."""
    return (0, 0) if state.shuffle == "none" else (state.seed, state.epoch)
