"""What a stream needs of the thing that it draws batches from."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from objds.format.arrays import Column
from objds.loading.stages.context import Context
from objds.schema import DataAttribute
from objds.views.base import Numbered


class Streamable(Protocol):
    """`rows` below are what `view.global_rows` gives."""

    transform: Callable[..., Any] | None
    seed_transforms: bool
    _as_dict: bool

    @property
    def view(self) -> Numbered: ...

    @property
    def _outputs(self) -> list[DataAttribute]:
        """The columns of a batch, as they come out."""

    @property
    def _decodes(self) -> bool:
        """Whether `_values` does work that threads would share."""

    @property
    def _draws(self) -> bool:
        """Whether `_values` needs its rows' keys."""

    def _read(self, rows: np.ndarray, /) -> list[Column]:
        """All that needs the shards. A stream may join the results, and take rows of them."""

    def _values(self, columns: list[Column], rows: np.ndarray, context: Context, /) -> list[Any]:
        """Decodes what was read, on any thread."""

    def _only(self, names: Sequence[str], /) -> Self:
        """The same items as dicts, which need hold no other columns than these."""
