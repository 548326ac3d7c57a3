"""Albumentations 2 draws from generators that each pipeline owns, so seeding the global ones doesn't reach it."""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = {
    *sys.stdlib_module_names,
    "PIL",
    "albumentations",
    "cv2",
    "numpy",
    "objds",
    "torch",
    "torchvision",
}
_LONGEST_COLLECTION = 1000  # A longer one holds data.
_MOST_OBJECTS = 20_000


@contextmanager
def on_global_generators(function: object) -> Iterator[None]:
    """Makes the pipelines that `function` holds or names draw from the global generators of NumPy and `random`."""
    own = [(one, one.random_generator, one.py_random) for one in _pipelines_of(function)]
    try:
        for pipeline, _, _ in own:
            pipeline.set_random_state(np.random.Generator(np.random.mtrand.get_bit_generator()), random)
        yield
    finally:
        for pipeline, *generators in own:
            pipeline.set_random_state(*generators)


def _pipelines_of(function: object) -> Iterator[Any]:
    library = sys.modules.get("albumentations")
    if library is None or not hasattr(library.BasicTransform, "set_random_state"):
        return
    seen, pending = {id(function): function}, deque([function])
    while pending and len(seen) < _MOST_OBJECTS:
        one = pending.popleft()
        if issubclass(type(one), library.BaseCompose | library.BasicTransform):
            yield one
            continue
        new = {id(part): part for part in _parts(one) if id(part) not in seen}
        seen |= new
        pending += new.values()


def _parts(one: Any) -> Iterable[object]:
    kind = type(one)
    if kind is FunctionType:
        return _named_by(one)
    if kind is MethodType:
        return one.__func__, one.__self__
    if kind in (staticmethod, classmethod):
        return [one.__func__]
    if issubclass(kind, partial):
        return one.func, one.args, one.keywords
    if issubclass(kind, dict | list | tuple):
        return () if len(one) > _LONGEST_COLLECTION else list(one.values() if isinstance(one, dict) else one)
    if issubclass(kind, type):
        return () if _is_library(one.__module__) else [*vars(one).values(), *one.__bases__]
    if kind is ModuleType or kind.__module__.startswith("objds."):
        return ()
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return kind, getattr(one, "__dict__", None), *(getattr(one, name, None) for name in slots)


def _named_by(function: FunctionType) -> Iterator[object]:
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not yet assigned.
            values.append(cell.cell_contents)
    names = set() if _is_library(function.__module__) else set(_names_in(function.__code__))
    values += (function.__globals__.get(name) for name in names)
    modules: set[object] = set()
    while values:
        value = values.pop()
        if type(value) is not ModuleType:
            yield value
        elif value not in modules and not _is_library(value.__name__):
            modules.add(value)
            values += (vars(value).get(name) for name in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
