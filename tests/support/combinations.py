"""Every kind of source over every kind of storage, each with a plain Python model of what it must give.

A model knows no order. It checks an item's values, and names the *parts* that the item holds: a row, a window,
a pack or a pack's documents.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import h5py
import numpy as np

import objds
from objds import DataConfig, DataEditor, DataSaver

APART, PLACES, EOS, PACK = 1000, 100, 7, 24
LOGS = {"a": [70, 3, 110, 57], "b": [45, 75]}
FIRSTS = {"a": 0, "b": APART}
ATTRIBUTES = [("number", "int64", ()), ("state", "float32", (3,)), ("tokens", "int32", (None,))]
GROUP = ("group", "uint8", ())
DELETED = {0, 30, 31, 69, 150}
"""By the edit, of the dataset "a"."""


def row_of(number):
    return {
        "number": number,
        "state": [number, number + 0.5, -number],
        "tokens": [(number + 1) * PLACES + place for place in range(1 + number * 7 % 12)],
        "group": number % 5 // 2,
    }


def columns_of(numbers, attributes):
    rows = list(map(row_of, numbers))
    return {
        name: [np.array(row[name], kind) for row in rows]
        if None in shape
        else np.array([row[name] for row in rows], kind)
        for name, kind, shape in attributes
    }


def logs_of(name):
    return [range(*pair) for pair in pairwise(np.cumsum([FIRSTS[name], *LOGS[name]]).tolist())]


class Stored(NamedTuple):
    config: DataConfig
    stretches: list[list[int]]
    """The numbers of its rows, in the runs that a window may span."""
    options: dict[str, Any]

    @property
    def numbers(self):
        return [number for stretch in self.stretches for number in stretch]


def saved(location, name, attributes=(*ATTRIBUTES, GROUP), spoil=lambda columns: None):
    config = DataConfig(**location, dataset_name=name, attributes=attributes, max_object_size=2048)
    with DataSaver(config) as saver:
        for log in logs_of(name):
            spoil(columns := columns_of(log, attributes))
            saver.append_log(str(log.start), columns)
    return Stored(config.replace(attributes=None), list(map(list, logs_of(name))), {})


def edited(location):
    """Saved with wrong values and without a column, all of which one edit mends. It also deletes rows."""

    def spoil(columns):
        for place in np.flatnonzero(columns["number"] % 9 == 4):
            columns["state"][place], columns["tokens"][place] = 0, np.zeros(3, "int32")

    config, logs, _ = saved(location, "a", ATTRIBUTES, spoil)
    numbers = [number for log in logs for number in log]
    with DataEditor(config) as edit:
        edit.add_column(GROUP, columns_of(numbers, [GROUP])["group"])
        edit.update(numbers[4::9], columns_of(numbers[4::9], ATTRIBUTES[1:]))
        edit.delete(sorted(DELETED))
    stretches = []
    for log in logs:
        stretches.append([])
        for number in log:
            stretches.append([]) if number in DELETED else stretches[-1].append(number)
    return Stored(config, list(filter(None, stretches)), {})


def linked(location, folder):
    for place, log in enumerate(logs_of("a")):
        with h5py.File(folder / f"{place}.h5", "w") as file:
            for name, values in columns_of(log, [*ATTRIBUTES, GROUP]).items():
                if name == "tokens":
                    file.create_dataset(name, (len(log),), h5py.vlen_dtype("int32"))[:] = values
                else:
                    chunks = (min(len(log), 16), *values.shape[1:])
                    file.create_dataset(name, data=values, chunks=chunks, compression="gzip")
    config = DataConfig(**location, dataset_name="a", max_object_size=2048, allow_sources=[str(folder)])
    objds.link(folder, config, logs="file", workers=1)
    return Stored(config, list(map(list, logs_of("a"))), {})


def storages(minio, folder):
    """By kind, the two datasets. The second is always as it was saved."""
    a, b = (saved(minio.location(), name) for name in "ab")
    changed = edited(minio.location())

    def by_index(*some):
        return [one._replace(options={"index": True}) for one in some]

    return {
        "plain": [a, b],
        "edited": [changed, b],
        "linked": [linked(minio.location(), folder), b],
        "index": by_index(a, b),
        "edited index": by_index(changed, b),
    }


@dataclass
class Case:
    source: Any
    parts_of: Callable[[dict], list]
    """Checks an item, whose values are lists and numbers, and names its parts."""
    epoch: Counter
    """How often an epoch has each part."""
    groups: list[int] | None = None
    """For packs, which no attribute describes: a key for each index."""
    group_of: Callable[[dict], int] = lambda item: item["group"]
    parts: list = field(default_factory=list)
    """For the items of one dataset: the first part of each index."""


class Kinds(NamedTuple):
    """The classes of `objds` or of `objds.torch`."""

    rows: type
    windows: type
    packed: type
    mix: type
    crops: type

    def opened(self, stored, **options):
        columns = ["number", "state", "tokens", "group"]
        return self.rows(stored.config, as_dict=True, **{"columns": columns, **stored.options, **options})


def _row_parts(item):
    assert item == {name: value for name, value in row_of(item["number"]).items() if name in item}
    assert len(item) >= 3
    return [item["number"]]


def rows(kinds, a, _=None):
    return Case(kinds.opened(a), _row_parts, Counter(a.numbers), parts=a.numbers)


def view(kinds, a, _):
    kept = [number for number in a.numbers if number % 4]
    chosen = np.random.default_rng(0).permutation(len(kept))[:150]
    source = kinds.opened(a).filter(lambda some: some["number"] % 4 != 0, ["number"]).select(chosen)
    numbers = [kept[one] for one in chosen]
    return Case(source, _row_parts, Counter(numbers), parts=numbers)


def windows(kinds, a, _=None):
    spans = {"number": 0, "group": 0, "state": (-1, 3), "far": {"attribute": "number", "offsets": [4, -5]}}
    source = kinds.windows(kinds.opened(a), spans, edges="pad", all_rows=True, masks="each")
    stretch_of = {number: stretch for stretch in a.stretches for number in stretch}

    def parts_of(item):
        anchor = item["number"]
        near, far = (
            [anchor + one in stretch_of[anchor] and anchor + one for one in offsets]
            for offsets in (range(-1, 3), (4, -5))
        )
        assert item == {
            "number": anchor,
            "group": row_of(anchor)["group"],
            "state": [[0, 0, 0] if one is False else row_of(one)["state"] for one in near],
            "far": list(map(int, far)),
            "number_mask": True,
            "group_mask": True,
            "state_mask": [one is not False for one in near],
            "far_mask": [one is not False for one in far],
        }
        return [anchor]

    return Case(source, parts_of, Counter(a.numbers), parts=a.numbers)


def crops(kinds, a, _):
    def parts_of(item):
        row = row_of(item["number"])
        assert item["state"] in (row["state"][:2], row["state"][1:]) and item["group"] == row["group"]
        return [item["number"]]

    source = kinds.crops(kinds.opened(a, columns=["number", "state", "group"]), (2,))
    return Case(source, parts_of, Counter(a.numbers), parts=a.numbers)


def _pack_of(pieces):
    """The item that holds these pieces of documents, and padding after them."""
    padding = PACK - sum(map(len, pieces))
    return {
        "input_ids": [token for piece in pieces for token in piece] + [EOS] * padding,
        "labels": [token for piece in pieces for token in [-100, *piece[1:]]] + [-100] * padding,
        "position_ids": [place for count in [*map(len, pieces), padding] for place in range(count)],
    }


def _packs(source, parts_of, epoch):
    """Which pack has which index is the product's choice, so its first parts are looked up."""
    packs = source[:]
    items = [{name: packs[name][one].tolist() for name in packs} for one in range(len(source))]

    def group_of(item):
        return sum(item["input_ids"]) % 2

    return Case(
        source, parts_of, epoch, list(map(group_of, items)), group_of, [parts_of(one)[0] for one in items]
    )


def concat(kinds, a, _=None):
    tokens = [(number, token) for number in a.numbers for token in [*row_of(number)["tokens"], EOS]]
    packs = []
    for start in range(0, len(tokens), PACK):
        pieces = {}
        for number, token in tokens[start : start + PACK]:
            pieces.setdefault(number, []).append(token)
        packs.append(_pack_of(list(pieces.values())))
    by_tokens = {tuple(one["input_ids"]): one for one in packs}

    def parts_of(item):
        assert item == by_tokens[tuple(item["input_ids"])]
        return [tuple(item["input_ids"])]

    return _packs(kinds.packed(kinds.opened(a), "tokens", PACK, eos=EOS), parts_of, Counter(list(by_tokens)))


def best_fit(kinds, a, _=None):
    def parts_of(item):
        numbers = [token // PLACES - 1 for token in item["input_ids"] if token % PLACES == 0]
        assert item == _pack_of([[*row_of(number)["tokens"], EOS] for number in numbers])
        return numbers

    return _packs(
        kinds.packed(kinds.opened(a), "tokens", PACK, "best_fit", EOS), parts_of, Counter(a.numbers)
    )


def _mixed(kinds, cases, passes=None):
    """With `passes`, it has weights and a length that go through each source that many times."""
    repeated = list(zip(cases, passes or [1, 1], strict=True))
    counts = {str(place): len(one.source) * times for place, (one, times) in enumerate(repeated)}
    options = {"weights": counts, "length": sum(counts.values())} if passes else {}
    source = kinds.mix(dict(zip(counts, (one.source for one in cases), strict=True)), **options)

    def parts_of(item):
        number = item["number"] if "number" in item else max(item["input_ids"]) // PLACES - 1
        return cases[number >= APART].parts_of(item)

    epoch = sum(
        (one.epoch for one, times in repeated for _ in range(times)),
        Counter(),
    )
    groups = cases[0].groups and cases[0].groups + cases[1].groups
    return Case(source, parts_of, epoch, groups, cases[0].group_of)


def mix(kinds, a, b):
    return _mixed(kinds, [rows(kinds, a), rows(kinds, b)])


def weighted_mix(kinds, a, b):
    return _mixed(kinds, [view(kinds, a, b), rows(kinds, b)], [1, 2])


def nested_mix(kinds, a, b):
    whole, half = rows(kinds, a), len(a.numbers) // 2
    halves = {"first": whole.source.select(slice(half)), "second": whole.source.select(slice(half, None))}
    return _mixed(kinds, [Case(kinds.mix(halves), _row_parts, whole.epoch), rows(kinds, b)])


def mix_of_windows(kinds, a, b):
    return _mixed(kinds, [windows(kinds, a), windows(kinds, b)])


def mix_of_packs(kinds, a, b):
    return _mixed(kinds, [concat(kinds, a), best_fit(kinds, b)], [1, 2])


SOURCES = {
    one.__name__: one
    for one in (
        rows,
        view,
        windows,
        crops,
        concat,
        best_fit,
        mix,
        weighted_mix,
        nested_mix,
        mix_of_windows,
        mix_of_packs,
    )
}
