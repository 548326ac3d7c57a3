"""Progress bars for long transfers."""

import os
import sys
from contextlib import suppress
from typing import Any

from objds.amounts import printable
from objds.errors import ConfigError
from objds.ranks import RankFinder

_QUIET_SECONDS = 1.0


def progress_bar(label: str, total: int | None, progress: bool | None, unit: str = "B") -> Any:
    """A tqdm bar. With `progress=None` it shows only for long work that a person watches, on rank 0."""
    if _in_notebook():
        from tqdm.auto import tqdm as bar
    else:
        from tqdm.std import tqdm as bar  # type: ignore[assignment]

    if not is_shown(progress):
        return _NoBar()
    delay = 0 if progress else _QUIET_SECONDS
    return bar(
        desc=printable(label), total=total, unit=unit, unit_scale=True, delay=delay, dynamic_ncols=True
    )


def is_shown(progress: bool | None) -> bool:
    return _watched() if progress is None else progress


class _NoBar:
    """Stands in for a disabled tqdm, which would still start a thread and make a named semaphore."""

    total: int | None = None

    def update(self, amount: int = 1) -> None:
        pass

    def close(self) -> None:
        pass

    def __enter__(self) -> "_NoBar":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules


def _watched() -> bool:
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return (on_terminal or _in_notebook()) and _is_rank_zero()


def _is_rank_zero() -> bool:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() and data.get_worker_info().id > 0:
        return False
    with suppress(ConfigError):  # Variables that make no sense are no reason to fail a transfer.
        placement = RankFinder()
        if placement.world_size > 1 and (rank := placement.known_rank()) is not None:
            return rank == 0
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
