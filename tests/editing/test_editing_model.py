"""Seeded random runs of edits, races, appends, compactions, tags and gc, held against plain lists in memory."""

import copy
import itertools
import os
import random
from dataclasses import dataclass, field

import h5py
import numpy as np
import pytest

import objds
from objds import DataConfig, DataEditor, DataSaver, Reader
from objds.errors import ConflictError, IntegrityError, NotFoundError
from objds.maintain.copy import copy_dataset
from objds.maintain.gc import collect_garbage
from objds.maintain.verify import verify_dataset
from objds.torch import DataLoader, Dataset, Windows
from tests.support.linking import upload

STEPS = 50
MORE_SEEDS = int(os.environ.get("OBJDS_SEEDS", "0"))

# Every cell stands for one number: its type and shape, the way to its value, and the way back.
KINDS = {
    "scalar": (("int64", ()), lambda n: n, int),
    "vector": (("float32", (3,)), lambda n: [n, n + 1, n + 2], lambda value: int(value[0])),
    "tokens": (("int32", (None,)), lambda n: [n] * (1 + n % 3), lambda value: int(value[0])),
    "text": (("str", ()), lambda n: "é" * (n % 3) + str(n), lambda value: int(value.strip("é"))),
}


def values_of(kind, numbers):
    return [KINDS[kind][1](number) for number in numbers]


def plain(column):
    return [one.tolist() if hasattr(one, "tolist") else one for one in column]


@dataclass
class Version:
    """Knows nothing of objds. Columns and cells go by a key that a renaming leaves alone."""

    columns: dict = field(default_factory=dict)
    """key: (name, kind)"""
    rows: dict = field(default_factory=dict)
    """id: {key: number}, in order"""
    note: str | None = None
    op: str = ""
    updated: frozenset = frozenset()

    def next(self, op):
        return Version(dict(self.columns), copy.deepcopy(self.rows), self.note, op)

    def column(self, key):
        return values_of(self.columns[key][1], (cells[key] for cells in self.rows.values()))


class Edit:
    """An open editor, beside what it was told."""

    def __init__(self, run):
        self.run, self.editor, self.opened = run, DataEditor(run.config), len(run.versions)
        self.base, self.draft = run.versions[-1], run.versions[-1].next("edit")
        self.cells, self.deleted, self.read = set(), set(), set()

    def some_rows(self):
        draw, ids = self.run.random, list(self.base.rows)
        count = min(len(ids), draw.choice([1, 1, 2, 3, 3, 9]))
        first = draw.randint(0, len(ids) - count)
        indices = draw.choice([draw.sample(range(len(ids)), count), list(range(first, first + count))])
        if draw.random() < 0.3:
            return np.isin(np.arange(len(ids)), indices), [ids[one] for one in sorted(indices)]
        return indices, [ids[one] for one in indices]

    def some_column(self):
        key = self.run.random.choice(list(self.draft.columns))
        return key, *self.draft.columns[key]

    def unused_name(self):
        """Of so few that racing edits choose the same, and a dropped name comes back."""
        used = {name for name, _ in self.draft.columns.values()}
        unused = [name for name in ("a", "b", "c", "d", "e", "g/h") if name not in used]
        return self.run.random.choice(unused or [f"n{next(self.run.keys)}"])

    def update(self):
        (rows, ids), (key, name, kind) = self.some_rows(), self.some_column()
        if ids:
            numbers = self.run.numbers(len(ids))
            self.editor.update(rows, {name: values_of(kind, numbers)})
            for row, number in zip(ids, numbers, strict=True):
                self.draft.rows[row][key] = number
                self.cells.add((row, key))

    def delete(self):
        rows, ids = self.some_rows()
        self.editor.delete(rows)
        self.deleted.update(ids)

    def add(self):
        if len(self.draft.columns) > 4:
            return
        draw, name = self.run.random, self.unused_name()
        attribute = (name, *KINDS[kind := draw.choice(list(KINDS))][0])
        if draw.random() < 0.25:
            key, source, source_kind = self.some_column()
            back = KINDS[source_kind][2]

            def successors(batch):
                return values_of(kind, [back(one) + 1 for one in batch[source]])

            self.editor.add_column(attribute, successors, columns=[source], batch_size=5, workers=1)
            numbers = [cells[key] + 1 for cells in self.draft.rows.values()]
            self.read.add(key)
        else:
            values = values_of(kind, numbers := self.run.numbers(len(self.base.rows)))
            batches = (values[start : start + 7] for start in range(0, len(values), 7))
            self.editor.add_column(attribute, draw.choice([values, batches]))
        self.draft.columns[key := next(self.run.keys)] = name, kind
        for cells, number in zip(self.draft.rows.values(), numbers, strict=True):
            cells[key] = number

    def rename(self):
        key, name, kind = self.some_column()
        self.editor.rename_column(name, new := self.unused_name())
        self.draft.columns[key] = new, kind

    def drop(self):
        if len(self.draft.columns) > 1:
            key, name, _ = self.some_column()
            self.editor.drop_column(name)
            del self.draft.columns[key]
            self.cells = {cell for cell in self.cells if cell[1] != key}

    def merged(self, latest, between):
        """None where the two depend on each other."""
        base, draft, ops = self.base, self.draft, {one.op for one in between}
        dropped, added = (
            base.columns.keys() - draft.columns,
            [k for k in draft.columns if k not in base.columns],
        )
        renamed = {key for key, one in draft.columns.items() if base.columns.get(key, one) != one}
        touched = (dropped | renamed | self.read | {key for _, key in self.cells}) & base.columns.keys()
        theirs = set().union(*(one.updated for one in between))
        both = base.columns.keys() & latest.columns
        changed = {
            (row, key)
            for row in base.rows.keys() & latest.rows
            for key in both
            if base.rows[row][key] != latest.rows[row][key]
        }
        if (
            "replace" in ops
            or any(latest.columns.get(key) != base.columns[key] for key in touched)
            or theirs & (dropped | self.read)
            or any(row not in latest.rows for row, _ in self.cells)
            or changed & self.cells
            or any(row in self.deleted for row, _ in changed)
            or (added and ops & {"append", "compact"})
        ):
            return None
        merged = latest.next("edit")
        merged.columns = {key: one for key, one in latest.columns.items() if key not in dropped}
        merged.columns |= {key: draft.columns[key] for key in (*renamed, *added)}
        if not 0 < len({name for name, _ in merged.columns.values()}) == len(merged.columns):
            return None
        for row, key in {*self.cells, *itertools.product(latest.rows, added)}:
            merged.rows[row][key] = draft.rows[row][key]
        merged.rows = {row: cells for row, cells in merged.rows.items() if row not in self.deleted}
        merged.updated = frozenset(key for _, key in self.cells)
        return merged

    def may_conflict(self, between):
        """A compaction hides which column was updated, and `gc` may have taken what a merge would read."""
        relies = self.read or self.base.columns.keys() - self.draft.columns
        hidden = any(one.op == "compact" for one in between) and any(one.updated for one in between)
        return (relies and hidden) or not self.run.opens(self.opened)


class Run:
    def __init__(self, location, folder, seed):
        self.random, self.folder = random.Random(seed), folder
        compressor = self.random.choice([None, None, {"complib": "zlib", "complevel": 1}])
        self.config = DataConfig(**location, dataset_name="d", max_object_size=256, compressor=compressor)
        self.keys, self.ids, self.counter = itertools.count(), itertools.count(), itertools.count(1)
        self.versions, self.tags, self.oldest, self.edits, self.readers = [], {}, 1, [], []
        self.logs, self.anchors, self.has_logs = {}, set(), seed % 2 == 0
        self.unordered = set()

    def numbers(self, count):
        return [2 * next(self.counter) for _ in range(count)]

    def opens(self, number):
        return number >= self.oldest or number in self.tags.values()

    def new_rows(self, version, count):
        rows = {
            next(self.ids): dict(zip(version.columns, self.numbers(9), strict=False)) for _ in range(count)
        }
        version.rows |= rows
        added = Version(version.columns, rows)
        return list(rows), {name: added.column(key) for key, (name, _) in version.columns.items()}

    def link(self):
        version = Version({next(self.keys): ("a", "scalar"), next(self.keys): ("b", "vector")}, op="append")
        _, batch = self.new_rows(version, 40)
        with h5py.File(self.folder / "source.h5", "w") as file:
            file["a"] = batch["a"]
            file.create_dataset("b", data=np.float32(batch["b"]), chunks=(4, 3), compression="gzip")
        objds.link(upload(self.folder / "source.h5", self.config), self.config, workers=1)
        self.versions.append(version)

    def replace(self):
        kinds = ["scalar", *self.random.sample(list(KINDS), 2)]
        columns = {next(self.keys): pair for pair in zip("abc", kinds, strict=True)}
        self.save(Version(columns, op="replace"), 4)

    def append(self):
        self.save(self.versions[-1].next("append"), 1)

    def save(self, version, batches):
        attributes = [(name, *KINDS[kind][0]) for name, kind in version.columns.values()]
        with DataSaver(self.config.replace(attributes=attributes), refresh=version.op == "replace") as saver:
            for _ in range(batches):
                ids, batch = self.new_rows(version, self.random.randint(1, 14))
                if self.has_logs:
                    saver.append_log(f"log{ids[0]}", batch, {"some": range(0, len(ids), 3)})
                    self.logs |= dict.fromkeys(ids, f"log{ids[0]}")
                    self.anchors.update(ids[::3])
                else:
                    saver(batch)
            version.note = str(len(self.versions))
            (self.folder / "note").write_text(version.note)
            saver({"note": self.folder / "note"}, filetype=True)
        self.versions.append(version)

    def begin(self):
        self.edits.append(edit := Edit(self))
        calls = [edit.update, edit.delete, edit.add, edit.rename, edit.drop]
        for call in self.random.choices(calls, [6, 4, 3, 1, 1], k=self.random.choice([1, 1, 2, 4])):
            print(" ", call.__name__)
            call()

    def commit(self, place=None):
        if not self.edits:
            return
        edit = self.edits.pop(self.random.randrange(len(self.edits)) if place is None else place)
        latest, between = self.versions[-1], self.versions[edit.opened :]
        is_empty = edit.draft.columns == edit.base.columns and not (edit.cells or edit.deleted)
        merged = latest if is_empty else edit.merged(latest, between)
        try:
            number = edit.editor.commit()
        except ConflictError:
            assert merged is None or edit.may_conflict(between)
            return
        assert merged is not None
        if (merged.columns, merged.rows) != (latest.columns, latest.rows) or number > len(self.versions):
            self.versions.append(merged)

    def edit(self):
        self.begin()
        self.commit(-1)

    def compact(self):
        shuffle, version = self.random.random() < 0.4, self.versions[-1].next("compact")
        if objds.compact(self.config, shuffle, seed=len(self.versions)) > len(self.versions):
            with Reader(self.config, index=True) as reader:
                order = reader.row_ids().tolist()
                assert not reader.view.storage.snapshot.contents.is_edited
            assert sorted(order) == sorted(version.rows) if shuffle else order == list(version.rows)
            version.rows = {row: version.rows[row] for row in order}
            if shuffle and len(order) > 1 and not any(map(self.logs.get, order)):
                self.unordered.update(order)
            self.versions.append(version)

    def tag(self):
        name, number = self.random.choice("xy"), self.random.randint(1, len(self.versions))
        if name in self.tags and self.random.random() < 0.4:
            assert objds.tag(self.config, name, delete=True) == self.tags.pop(name)
        elif not self.opens(number):
            with pytest.raises(NotFoundError):
                objds.tag(self.config, name, number)
            return
        elif self.tags.get(name) == number:
            return
        else:
            if name in self.tags:
                with pytest.raises(ConflictError):
                    objds.tag(self.config, name, number)
            self.tags[name] = objds.tag(self.config, name, number, move=True)
        self.versions.append(self.versions[-1].next("tag"))

    def gc(self):
        keep = self.random.choice([1, 2, 4])
        writes = [n for n, one in enumerate(self.versions, 1) if one.op not in ("tag", "gc")]
        # Without a least age it would take the uploads of open editors.
        garbage = collect_garbage(self.config.store(), 3600 if self.edits else 0, keep)
        oldest = max(self.oldest, writes[-keep]) if len(writes) > keep else self.oldest
        if oldest > self.oldest or garbage.attempts:
            self.versions.append(self.versions[-1].next("gc"))
        self.oldest = oldest

    def open_old(self):
        wanted = self.random.choice([*self.tags, self.random.randint(1, len(self.versions))])
        if self.opens(number := self.tags.get(wanted, wanted)):
            self.readers.append(
                (number, Reader(self.config, version=wanted, index=self.random.random() < 0.5))
            )
        else:
            with pytest.raises(NotFoundError):
                Reader(self.config, version=wanted)

    def read_old(self):
        if self.readers:
            number, reader = self.readers.pop(0)
            with reader:
                try:
                    self.check(reader, self.versions[number - 1])
                except IntegrityError:
                    assert not self.opens(number)

    def train(self):
        version = self.versions[-1]
        (key, (name, kind)), ids = self.random.choice(list(version.columns.items())), list(version.rows)
        expected = version.column(key)
        with Dataset(
            self.config, columns=[name], with_index=True, index=self.random.random() < 0.3
        ) as dataset:
            if None in KINDS[kind][0][1] or not ids:
                return
            batches = DataLoader(dataset, 4, shuffle=True, lanes=1)
            found = [
                pair for values, rows in batches for pair in zip(plain(rows), plain(values), strict=True)
            ]
            assert sorted(found) == list(enumerate(expected))
            whole = [
                at
                for at in range(len(ids) - 2)
                if ids[at : at + 3] == [ids[at], ids[at] + 1, ids[at] + 2]
                and not self.unordered.intersection(ids[at : at + 3])
                and self.logs.get(ids[at]) == self.logs.get(ids[at + 2])
            ]
            if whole:
                windows = Windows(dataset, {name: (0, 3)})
                found = [plain(windows[at][0]) for at in range(len(windows))]
                assert found == [expected[at : at + 3] for at in whole]

    def check(self, reader, version):
        ids = list(version.rows)
        assert [one.name for one in reader.attributes] == [name for name, _ in version.columns.values()]
        assert reader.row_ids().tolist() == ids
        assert reader.indices_of(ids).tolist() == list(range(len(ids)))
        some = self.random.choices(range(len(ids)), k=5) if ids else []
        everything, taken = reader[:], reader.take(some)
        for key, (name, _) in version.columns.items():
            assert plain(everything[name]) == version.column(key)
            assert plain(taken[name]) == [version.column(key)[at] for at in some]
        logs = {name: ids[start:stop] for name, (start, stop) in reader.logs.items()}
        assert logs == {
            name: sorted(row for row in ids if self.logs.get(row) == name)
            for name in set(map(self.logs.get, ids)) - {None}
        }
        if logs:
            assert sorted(ids[at] for at in reader.anchors("some")) == sorted(self.anchors & set(ids))
        if version.note:
            with open(reader.get_filetype_from_key("note")) as file:
                assert file.read() == version.note

    def check_latest(self, config):
        with Reader(config, index=self.random.random() < 0.5) as reader:
            assert reader.version == len(self.versions)
            self.check(reader, self.versions[-1])

    def finish(self):
        while self.edits or self.readers:
            self.commit()
            self.read_old()
        assert verify_dataset(self.config.store(), sources=self.config.sources()).faults == []
        copy_dataset(self.config, other := self.config.replace(dataset_name="copy"))
        self.check_latest(other)
        for name, number in self.tags.items():
            with Reader(other, version=name) as reader:
                self.check(reader, self.versions[number - 1])


WEIGHTS = {
    "edit": 10,
    "begin": 9,
    "commit": 8,
    "append": 4,
    "replace": 0.3,
    "compact": 3,
    "tag": 3,
    "gc": 2,
    "open_old": 3,
    "read_old": 2,
    "train": 4,
}
RUNS = [("folder", 1, False), ("folder", 3, True), ("s3", 4, False)]
RUNS += [("folder", seed, seed % 6 == 3) for seed in range(11, 11 + MORE_SEEDS)]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed", "linked"), RUNS)
def test_any_run_agrees_with_the_model(request, tmp_path, kind, seed, linked):
    run = Run(request.getfixturevalue(f"{kind}_location"), tmp_path, seed)
    run.link() if linked else run.replace()
    for step in run.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
        print(step)  # Shown with a failure.
        getattr(run, step)()
        run.check_latest(run.config)
    run.finish()
