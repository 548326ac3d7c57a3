"""Sources, batchers and edits in combination, over a table of small rows and one of documents.

It keeps to names that earlier releases have too, so that a baseline can run what it supports.
"""

import time
from functools import cache, partial
from itertools import pairwise

import numpy as np

import objds
import objds.torch
from benchmarks.documents import BATCH, EOS, LENGTH, MAX_TOKENS, VOCABULARY, documents
from benchmarks.workloads import WrongRows

ROWS_A_BATCH, WIDTH, GROUPS = 256, 784, 8
WINDOWS_A_BATCH, SPAN = 64, 16
TENTHS = 0, 6, 9, 10
SHARED = [("number", "int64", ()), ("group", "uint8", ())]
VALUES = {
    "steps": [("values", "uint8", (WIDTH,)), ("state", "float32", (16,))],
    "documents": [("input_ids", "uint16", (None,))],
}
COLUMNS = {
    "rows": ["number", "values"],
    "windows": ["number", "state"],
    "budget": ["number", "input_ids"],
    "concat": ["input_ids"],
    "best_fit": ["input_ids"],
}


@cache
def _table(table, count):
    random = np.random.default_rng(0)
    shared = {"number": np.arange(count), "group": random.integers(GROUPS, size=count, dtype="uint8")}
    if table == "documents":
        return shared | {"input_ids": np.fromiter(documents(count), object, count)}
    return shared | {
        "values": random.integers(256, size=(count, WIDTH), dtype="uint8"),
        "state": random.random((count, 16), "float32"),
    }


def _rows_of(name, count):
    edges = [count * tenth // 10 for tenth in TENTHS]
    return range(count) if name == "whole" else range(*list(pairwise(edges))[int(name)])


def _edits(rows):
    """One row in a hundred is deleted, and another is updated."""
    chosen = np.random.default_rng(1).permutation(rows)
    return np.sort(chosen[: rows // 100]), np.sort(chosen[rows // 100 : rows // 50])


def _config(setting, bucket, name, edited=False, **options):
    return objds.DataConfig(
        **setting.location(bucket) | {"dataset_name": name + "-edited" * edited}, **options
    )


def store(setting, bucket, table, count):
    """The table whole and in three parts, and edited copies of the whole and of the largest part."""
    stored, attributes = _table(table, count), SHARED + VALUES[table]
    for name, edited in [*((name, False) for name in ("whole", "0", "1", "2")), ("whole", True), ("0", True)]:
        rows = _rows_of(name, count)
        columns = {key: values[rows.start : rows.stop] for key, values in stored.items()}
        with objds.DataSaver(_config(setting, bucket, name, edited, attributes=attributes)) as saver:
            saver({key: list(one) if one.dtype == object else one for key, one in columns.items()})
        if edited:
            deleted, updated = _edits(len(rows))
            with objds.DataEditor(_config(setting, bucket, name, edited)) as edit:
                edit.add_column(("score", "float32", ()), np.zeros(len(rows), "float32"))
                edit.update(updated, {key: list(columns[key][updated]) for key, _, _ in VALUES[table]})
                edit.delete(deleted)
    yield {}


def _source(setting, bucket, count, kind, features):
    """With the rows that its edit deleted."""

    def opened(name, edited=False):
        rows = objds.torch.Dataset(
            _config(setting, bucket, name, edited), columns=COLUMNS[kind], as_dict=True
        )
        rows.prefetch()
        if kind == "windows":
            return objds.torch.Windows(rows, {"number": 0, "state": (0, SPAN)})
        return (
            objds.torch.Packed(rows, "input_ids", LENGTH, kind, EOS)
            if kind in ("concat", "best_fit")
            else rows
        )

    first, edited = "0" if features & {"mix", "nested"} else "whole", "edited" in features
    source = opened(first, edited)
    if first == "0":
        others = {name: opened(name) for name in "12"}
        parts = {"0": source} | ({"others": objds.torch.Mix(others)} if "nested" in features else others)
        source = objds.torch.Mix(parts, {name: len(one) for name, one in parts.items()})
    return source, _edits(len(_rows_of(first, count)))[0] if edited else []


def _loader(source, kind, features):
    size = {"rows": ROWS_A_BATCH, "windows": WINDOWS_A_BATCH}.get(kind, BATCH)
    options = {"max_tokens": MAX_TOKENS, "length": "input_ids"} if kind == "budget" else {"batch_size": size}
    if "groups" in features:
        options["group_by"] = "group"
    if "weights" in features:
        options["weights"] = 1 + np.arange(len(source)) % 3
    if kind == "budget":
        options["collate_fn"] = partial(objds.torch.pad_collate, attention_mask=True)
    return objds.torch.DataLoader(source, shuffle=True, **options)


def _checked(epoch, count, kind, deleted, is_weighted):
    """The items in an epoch, or with packs and budgets its tokens."""
    table = _table("steps" if kind in ("rows", "windows") else "documents", count)
    numbers, tokens = [], np.zeros(VOCABULARY, int)
    is_live = ~np.isin(table["number"], deleted)
    for step in epoch:
        batch, real = step if isinstance(step, tuple) else (step, slice(None))
        batch = {name: np.asarray(column)[real] for name, column in batch.items()}
        numbers.append(rows := batch.get("number", np.empty(0, int)))
        if "input_ids" in batch:
            tokens += np.bincount(batch["input_ids"].ravel(), minlength=VOCABULARY)
            continue
        name, places = ("values", rows) if kind == "rows" else ("state", rows[:, None] + np.arange(SPAN))
        if not (np.array_equal(batch[name], table[name][places]) and is_live[places].all()):
            raise WrongRows(f"Wrong values among the rows {rows}.")
    numbers = np.concatenate(numbers)
    if (
        not is_weighted
        and kind in ("rows", "budget")
        and not np.array_equal(np.sort(numbers), is_live.nonzero()[0])
    ):
        raise WrongRows("An epoch did not hold each row once.")
    if not tokens.any():
        return len(numbers)
    wanted = np.concatenate(table["input_ids"][numbers if len(numbers) else is_live])
    if not np.array_equal(tokens[EOS + 1 :], np.bincount(wanted, minlength=VOCABULARY)[EOS + 1 :]):
        raise WrongRows("An epoch did not hold its documents' tokens.")
    return len(wanted)


def warm(setting, bucket, count, kind, features=()):
    """Items or tokens a second, over whole epochs. The first is checked."""
    features = set(features)
    source, deleted = _source(setting, bucket, count, kind, features)
    loader = _loader(source, kind, features)
    each = _checked(loader, count, kind, deleted, "weights" in features)
    while True:
        start, epochs = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < setting.seconds / 30:
            for _batch in loader:
                pass
            epochs += 1
        yield {"value": each * epochs / seconds, "seconds": seconds}
