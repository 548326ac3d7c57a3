"""Packed: documents packed into sequences of one length, as tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from objds.loading.stages.context import Context
from objds.sources.packs.packing import Packing
from objds.sources.packs.pieces import Packs
from objds.torch.batched import Batched
from objds.torch.tensors import to_tensor


class Packed(Packing, Batched[Packs]):
    """Sequences of one length, made of a dataset's documents. Each has `input_ids`, `labels` and `position_ids`.

    Positions restart in each document, and its first label is -100. The dataset's other sequences of numbers,
    such as `labels` or a loss mask, are packed alongside.

    Args:
        dataset: a `Dataset` or a view of one. Its rows are taken in stored order.
        attribute: the tokens, which are integers of the shape `(None,)`.
        length: that of every sequence.
        method: "concat" joins the documents and cuts them. "best_fit" cuts only those that are longer than a
            sequence, and pads a little.
        eos: a token to put after each document. It pads too; without it, 0 does.

    Example:
        >>> packed = Packed(Dataset(config), "input_ids", 2048, method="best_fit", eos=0)
        >>> loader = DataLoader(packed, 8, shuffle=True, collate_fn=partial(pad_collate, flat=True))
    """

    @property
    def _keys(self) -> list[str]:
        return self._names

    def _tensors(self, packs: np.ndarray, context: Context) -> list[Any]:
        return _as_tensors(partial(self._read, packs))

    def _reads(self, lines: np.ndarray, contexts: list[Context]) -> Iterator[Callable[[], list[Any]]]:
        return (partial(_as_tensors, read) for read in self._line_reads(lines))

    def _collated(self, columns: list[Any], context: Context) -> Any:
        return dict(zip(self._names, columns, strict=True))


def _as_tensors(read: Callable[[], list[Any]]) -> list[Any]:
    return list(map(to_tensor, read()))
