"""Jobs that change a stored workload."""

import itertools
import time

import numpy as np

from benchmarks.contenders import module_of
from benchmarks.workloads import WrongRows

WIDTH, UPDATED, DELETED = 384, 50, 20


def _embeddings(rows):
    return np.random.default_rng(0).random((rows, WIDTH), "float32")


def _timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    seconds = time.perf_counter() - start
    return {"value": 1000 * seconds, "seconds": seconds}


def _require(contender, setting, bucket, name, rows, expected):
    if not np.array_equal(contender.column_at(setting, bucket, name, rows), expected):
        raise WrongRows(f"After the edit, {name} is wrong among the rows {rows}.")


def add_column(setting, bucket):
    """Milliseconds from opening the dataset to the commit, as in the next two."""
    contender = module_of(setting.contender)
    values = _embeddings(contender.count(setting, bucket))
    rows = np.arange(0, len(values), len(values) // 8)
    for number in itertools.count():
        sample = _timed(contender.add_column, setting, bucket, f"embedding{number}", values)
        _require(contender, setting, bucket, f"embedding{number}", rows, values[rows])
        yield sample


def update(setting, bucket):
    contender = module_of(setting.contender)
    order = np.random.default_rng(0).permutation(contender.count(setting, bucket))
    for done in itertools.count(0, UPDATED):
        rows = np.sort(order[done : done + UPDATED])
        sample = _timed(contender.update, setting, bucket, rows, -rows)
        expected = np.concatenate([-order[: done + UPDATED], order[done + UPDATED :]])
        if not np.array_equal(
            np.sort(contender.column_at(setting, bucket, "number", None)), np.sort(expected)
        ):
            raise WrongRows("The update changed other rows than those chosen.")
        yield sample


def delete(setting, bucket):
    contender, random = module_of(setting.contender), np.random.default_rng(0)
    left = np.arange(contender.count(setting, bucket))
    while True:
        indices = np.sort(random.choice(len(left), DELETED, replace=False))
        sample = _timed(contender.delete, setting, bucket, indices, left[indices])
        left = np.delete(left, indices)
        _require(contender, setting, bucket, "number", None, left)
        yield sample
