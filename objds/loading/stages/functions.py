"""Calls a function of the user's, with the randomness that belongs to its row or batch."""

import inspect
import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from objds.errors import ConfigError, stopped_early
from objds.loading.stages.albumentations import on_global_generators
from objds.loading.stages.context import Context, Use


class Stage:
    def __init__(self, function: Callable[..., Any], name: str, use: Use) -> None:
        self.function, self._name, self._use = function, name, use
        self._rng_kind = _rng_kind(function)

    @property
    def takes_rng(self) -> bool:
        return self._rng_kind is not None

    def each(self, values: Iterable[Any], context: Context) -> list[Any]:
        """Call the function on each value, with that value's key from the context."""
        try:
            if not (self.takes_rng or context.seeded):
                return [self.function(value) for value in values]
            pairs = zip(values, context.keys_for(self._use).tolist(), strict=True)
            if not context.seeded:
                return [self.call(value, key) for value, key in pairs]
            with _borrowed_generators() as seed, on_global_generators(self.function):
                return [self.call(value, seed(key)) for value, key in pairs]
        except StopIteration as error:
            raise stopped_early(self._name) from error

    def whole(self, batch: Any, context: Context) -> Any:
        """Call the function on a whole batch, with the key of its first row."""
        return self.each([batch], context[:1] if self.takes_rng or context.seeded else context)[0]

    def call(self, value: Any, key: int) -> Any:
        if self._rng_kind is None:
            return self.function(value)
        rng = np.random.default_rng(key)
        if self._rng_kind is inspect.Parameter.POSITIONAL_ONLY:
            return self.function(value, rng)
        return self.function(value, rng=rng)


class Transforming:
    """Has a `transform` of rows, which may be replaced at any time."""

    transform: Callable[..., Any] | None = None
    seed_transforms = False
    _latest_stage: Stage | None = None

    @property
    def _stage(self) -> Stage | None:
        if self.transform is None:
            return None
        if self._latest_stage is None or self._latest_stage.function is not self.transform:
            self._latest_stage = Stage(self.transform, "The transform", Use.TRANSFORM)
        return self._latest_stage

    @property
    def _transform_draws(self) -> bool:
        return (stage := self._stage) is not None and (self.seed_transforms or stage.takes_rng)


def getitem_of(dataset: Any) -> Stage:
    """A user's `__getitem__` as a stage, so that it is seeded like any transform."""
    return Stage(partial(operator.getitem, dataset), f"{type(dataset).__name__}.__getitem__", Use.GETITEM)


def checked_function(name: str, function: Any, of: str) -> Any:
    if function is not None and not callable(function):
        raise ConfigError(f"{name} is a function of {of}, not {function!r:.80}.")
    return function


def _rng_kind(function: Callable[..., Any]) -> object:
    """How a function's parameter `rng` is passed. None if it has none, or the user has already bound it."""
    if isinstance(function, partial) and "rng" in function.keywords:
        return None
    torch = sys.modules.get("torch")
    try:
        called = function.forward if torch and isinstance(function, torch.nn.Module) else function
        parameters = list(inspect.signature(called).parameters.values())
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        return None
    return next((one.kind for one in parameters[1:] if one.name == "rng"), None)


@contextmanager
def _borrowed_generators() -> Iterator[Callable[[int], int]]:
    """Gives a call that seeds the global generators by a key, and puts back their states in the end.

    They belong to the whole process, so no other thread may draw from them meanwhile.
    """
    # Not torch.manual_seed, which would seed the accelerators' generators too.
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    states = random.getstate(), np.random.get_state(legacy=False), of_torch and of_torch.get_state()

    def seed(key: int) -> int:
        # All three are Mersenne Twisters, which would give the same numbers for the same seed.
        random.seed(key)
        np.random.seed(key >> 32)
        if of_torch:
            of_torch.manual_seed(key)
        return key

    try:
        yield seed
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if of_torch:
            of_torch.set_state(states[2])
