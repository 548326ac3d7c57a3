"""Packed: documents packed into sequences of one length, as NumPy arrays."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from objds.format.arrays import Column
from objds.loading.stages.context import Context
from objds.loading.stream import Streaming
from objds.sources.packs.packing import Packing
from objds.views.indices import is_one_index


class Packed(Packing, Streaming):
    """Sequences of one length, made of a reader's documents. Each has `input_ids`, `labels` and `position_ids`.

    Positions restart in each document, and its first label is -100. The reader's other sequences of numbers,
    such as `labels` or a loss mask, are packed alongside.

    Args:
        dataset: a `Reader` or a view of one. Its rows are taken in stored order.
        attribute: the tokens, which are integers of the shape `(None,)`.
        length: that of every sequence.
        method: "concat" joins the documents and cuts them. "best_fit" cuts only those that are longer than a
            sequence, and pads a little.
        eos: a token to put after each document. It pads too; without it, 0 does.

    Example:
        >>> packed = Packed(Reader(config), "input_ids", 2048, eos=0)
        >>> batch, mask = next(packed.batches(8))
    """

    _decodes = _draws = False

    def __getitem__(self, key: Any) -> dict[str, Any]:
        columns = self._read(self.view.global_rows(key))
        return dict(
            zip(self._names, (one[0] for one in columns) if is_one_index(key) else columns, strict=True)
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def _values(self, columns: list[Column], packs: np.ndarray, context: Context, /) -> list[Any]:
        return columns

    def _only(self, names: Sequence[str], /) -> Self:
        return self
