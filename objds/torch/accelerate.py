"""Makes our loader behave under Accelerate as torch's does. Imports Accelerate only once that has called.

Accelerate rebuilds a loader from its attributes, which would lose our stages and our state, and it has no hook for
other loaders. So ours claims to be prepared already, notices who reads its attributes, and does Accelerate's part.
"""

import json
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import torch

from objds.errors import ConfigError
from objds.process import PerProcess
from objds.torch.callers import frames_in, function_of
from objds.torch.placement import accelerates_state

_PREPARE = "accelerate.accelerator.Accelerator.prepare_data_loader"
_REBUILD = "accelerate.data_loader.prepare_data_loader"
_SKIP = "accelerate.data_loader.skip_first_batches"
_ONE_PROCESS = {
    "num_workers": 0,
    "pin_memory": False,
    "timeout": 0,
    "multiprocessing_context": None,
    "prefetch_factor": None,
    "persistent_workers": False,
}
_WATCHED = frozenset(
    ["_is_accelerate_prepared", "dataset", "batch_sampler", "collate_fn", "generator", *_ONE_PROCESS]
)


class _Preparation:
    """What `prepare` has done to a loader, and which lengths it gave before."""

    def __init__(self) -> None:
        self.move: Callable[[Any], Any] | None = None
        """Moves a batch to Accelerate's device. None until the loader is prepared."""
        self.gave_whole_length = False
        self.gave_split_length: Callable[[], object] = _no
        self.latest_pass: Callable[[], object] = _no


class Accelerated(torch.utils.data.DataLoader[Any]):
    """The side of `DataLoader` that Accelerate sees."""

    _is_accelerate_prepared = True
    _order: Any

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            if name in _WATCHED and (caller := sys._getframe(1)).f_globals.get("__name__", "").startswith(
                "accelerate."
            ):
                return _shown_to(caller, self, name)
            if name == "sampler":  # The only attribute that Lightning Fabric reads while it is on the stack.
                object.__getattribute__(self, "_order")._placement.ask_frameworks()
            return object.__getattribute__(self, name)

    def __len__(self) -> int:
        """The steps of an epoch. Until `prepare`, those of one process, by which scripts size their schedules."""
        preparation = _preparation(self)
        if preparation.move is None and self._is_split_by_prepare():
            if preparation.latest_pass() is not None:
                preparation.gave_split_length = preparation.latest_pass
            elif accelerates_state() is None:
                preparation.gave_split_length = _yes
            else:
                preparation.gave_whole_length = True
                return int(self._order._steps(world_size=1))
        return len(self._order)

    def _is_split_by_prepare(self) -> bool:
        placement = self._order._placement
        if placement.is_given or placement.world_size == 1 or placement.is_lightnings:
            return False
        return not any(frames_in("transformers.trainer"))  # It takes any loader for a prepared one.

    def _accelerated(self, start: Callable[[], Any]) -> Any:
        """Start a pass, adapted to Accelerate if the loader is prepared."""
        preparation = _preparation(self)
        if preparation.move is not None:
            return _TrackedPass(start(), preparation.move)
        if preparation.gave_whole_length:
            raise ConfigError(
                "Under Accelerate, len(loader) counts the steps of one process until accelerator.prepare(loader). "
                "Prepare this loader, or give it rank= and world_size=."
            )
        preparation.latest_pass = weakref.ref(batches := start())
        return batches


def _preparation(loader: Accelerated) -> _Preparation:
    held: PerProcess[_Preparation] = vars(loader).get("_preparation") or vars(loader).setdefault(
        "_preparation", PerProcess()
    )
    return held.get(_Preparation)


def _shown_to(caller: FrameType, loader: Accelerated, name: str) -> Any:
    function = function_of(caller)
    if function == _SKIP and name != "_is_accelerate_prepared":
        if name in ("dataset", "batch_sampler"):
            return _RelayedRows(loader) if name == "dataset" else _RelayedSteps(loader)
        if name == "generator":  # Our own pass draws from the real one.
            return torch.Generator()
        return _same if name == "collate_fn" else _ONE_PROCESS[name]
    if function == _REBUILD:
        raise ConfigError(
            "prepare_data_loader() would rebuild this loader, and split its rows again. Call accelerator.prepare()."
        )
    if function == _PREPARE:
        _prepare(loader, caller.f_locals["self"], caller.f_locals["device_placement"])
    return object.__getattribute__(loader, name)


def _prepare(loader: Accelerated, accelerator: Any, device_placement: bool | None) -> None:
    from accelerate.utils import send_to_device

    preparation, world_size = _preparation(loader), loader._order._placement.world_size
    if preparation.move is None and preparation.gave_split_length():
        raise ConfigError(
            "len(loader) was taken before the Accelerator was made, or during a pass, so it counted this rank's "
            f"steps, and a schedule of that length would run {world_size} times too fast. Take it after making the "
            "Accelerator, and outside any pass."
        )
    if accelerator.split_batches and world_size > 1:
        raise ConfigError(
            "objds's batch_size is that of one rank. Leave out split_batches=True, and divide the batch_size by "
            f"{world_size}."
        )
    moves = accelerator.device_placement if device_placement is None else device_placement
    to_device = partial(send_to_device, device=accelerator.device, non_blocking=accelerator.non_blocking)
    preparation.move = to_device if moves and getattr(loader, "device", None) is None else _same
    if accelerator.even_batches and world_size > 1 and not loader.drop_last:
        loader._order._end_with("fill")
    total = loader.batch_size and loader.batch_size * world_size
    vars(loader).update(total_batch_size=total, total_dataset_length=len(loader.dataset))  # type: ignore[arg-type]
    if loader not in accelerator._dataloaders:
        saved = _SavedState(accelerator, loader)
        accelerator.register_save_state_pre_hook(saved.save)
        accelerator.register_load_state_pre_hook(saved.load)


class _SavedState:
    """A loader's part in `save_state` and `load_state`."""

    def __init__(self, accelerator: Any, loader: Accelerated) -> None:
        self._accelerator, self._loader = weakref.proxy(accelerator), weakref.ref(loader)

    def save(self, _models: Any, _weights: Any, folder: str) -> None:
        accelerator, loader, path = self._find(folder)
        on_each_node = accelerator.project_configuration.save_on_each_node
        if path and (accelerator.is_local_main_process if on_each_node else accelerator.is_main_process):
            path.write_text(json.dumps(loader.state_dict()), "utf-8")

    def load(self, _models: Any, folder: str) -> None:
        accelerator, loader, path = self._find(folder)
        if path and path.exists():
            state = json.loads(path.read_text("utf-8"))
            if accelerator.use_stateful_dataloader:
                loader.load_state_dict(state)
            else:  # As with torch's loader, the script skips what it has seen of the epoch.
                loader.set_epoch(state["epoch"])

    def _find(self, folder: str) -> tuple[Any, Any, Path | None]:
        """No path once `free_memory` has dropped the loader."""
        loader, prepared = self._loader(), self._accelerator._dataloaders
        path = Path(folder, f"objds_loader_{prepared.index(loader)}.json") if loader in prepared else None
        return self._accelerator, loader, path


class EpochEnd:
    """Tells `accumulate` and `gather_for_metrics` when a pass is at its last step, for as long as `owner` lives."""

    end_of_dataloader = False
    remainder = 0
    """How many rows of the last step, gathered from all ranks, are real rather than repeats. 0 keeps all."""

    def __init__(self, owner: object) -> None:
        from accelerate.state import GradientState

        GradientState()._add_dataloader(self)
        self.close = weakref.finalize(owner, lambda: GradientState()._remove_dataloader(self))
        self.close.atexit = False


class _TrackedPass:
    def __init__(self, batches: Any, move: Callable[[Any], Any]) -> None:
        self._batches, self._move, self._end = batches, move, EpochEnd(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._end.close()
            raise
        if not self._batches.steps_left:
            self._end.end_of_dataloader = True
            if self._batches.is_filled:
                self._end.remainder = self._batches.last_step()[0]
            next(self._batches, None)  # A state saved at this step is then the next epoch's start.
        return self._move(batch)

    def __len__(self) -> int:
        return len(self._batches)

    def close(self) -> None:
        self._end.close()
        self._batches.close()


class _RelayedRows:
    """The dataset of the loader that `skip_first_batches` builds."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __getitems__(self, take: Callable[[], Any]) -> Any:
        return take()


class _RelayedSteps:
    """The batch sampler of that loader.

    Each "batch of indices" is a call for our loader's next batch, so those that Accelerate drops are never read.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Callable[[], Any]]:
        batches: list[Iterator[Any]] = []

        def take(step: int) -> Any:
            if not batches:
                batches.append(self._from(step))
            return next(batches[0])

        return (partial(take, step) for step in count())

    def _from(self, step: int) -> Iterator[Any]:
        loader, steps = self._loader, len(self._loader._order)
        # A loaded state knows its place better than a count of steps, which goes by the number of ranks.
        if loader._order._steps_left() == steps:
            if step >= steps:
                return iter(())
            loader.set_epoch(loader.state_dict()["epoch"])  # That of a pass which was left early.
            loader.skip(step)
        batches: Iterator[Any] = iter(loader)
        return batches


def refuse_second_split() -> None:
    """Raise if Accelerate would split the batches again, which our batch sampler has already split over the ranks."""
    for frame in frames_in("accelerate.data_loader"):
        if ".BatchSamplerShard." in function_of(frame):
            raise ConfigError(
                "Accelerate would split this BatchSampler's batches over the ranks a second time. Use "
                "objds.torch.DataLoader, or give the sampler rank=0, world_size=1."
            )


def _same(value: Any) -> Any:
    return value


def _no() -> None:
    return None


def _yes() -> bool:
    return True
