"""Seeded random runs of writes, crashes, gc, rm, cp and reads, held against a list of versions in memory."""

import itertools
import random
from contextlib import closing, suppress
from pathlib import Path

import pytest

from objds import DataConfig, DataSaver, Reader
from objds.errors import ConflictError, IntegrityError, NotFoundError
from objds.format.history import History
from objds.maintain.copy import copy_dataset
from objds.maintain.gc import collect_garbage
from objds.maintain.remove import remove_dataset
from objds.maintain.verify import verify_dataset
from tests.support.command import numbered_rows, read_numbers, stored_keys
from tests.support.crashes import crash_at

ATTRIBUTES = [("number", "int64", ()), ("payload", "uint8", (8,))]
ROWS_PER_SHARD = 3
STEPS = 90

SIZES, EITHER = range(1, 9), (False, True)
CRASHES = (*[None] * 20, *range(16))
RULES = []


def rule(weight, when=lambda run: True, **choices):
    """A step of a run. Weights make the rare meetings, such as gc and a paused writer, common."""

    def register(method):
        RULES.extend([(method, when, choices)] * weight)
        return method

    return register


def exists(run):
    return run.model.writes


class Model:
    """Knows nothing of objds. A version is its rows, in shards, and the text of its one file."""

    def __init__(self):
        self.versions, self.writes, self.write_ids, self.oldest = [], [], set(), 1

    def write(self, numbers, refresh=False, note=None, write_id=None):
        shards, old_note = self.versions[-1] if self.versions and not refresh else ([], None)
        added = [numbers[at : at + ROWS_PER_SHARD] for at in range(0, len(numbers), ROWS_PER_SHARD)]
        self.versions.append((shards + added, note or old_note))
        self.writes.append(len(self.versions))
        self.write_ids |= {write_id} - {None}

    def oldest_after_gc(self, keep):
        return max(self.oldest, self.writes[-keep]) if keep and len(self.writes) > keep else self.oldest

    def gc(self, keep):
        self.oldest = self.oldest_after_gc(keep)
        self.versions.append(self.versions[-1] if self.versions else ([], None))

    def rows(self, version=0):
        return [number for shard in self.versions[version - 1][0] for number in shard]

    def objects(self):
        live = self.versions[self.oldest - 1 :]
        return len({shard[0] for shards, _ in live for shard in shards} | {note for _, note in live if note})


class Run:
    def __init__(self, location, folder):
        self.config = DataConfig(**location, dataset_name="run", attributes=ATTRIBUTES, max_object_size=48)
        self.mirror = DataConfig(folder, dataset_name="mirror")
        self.store, self.note_path = self.config.store(), folder / "note"
        self.model, self.numbers = Model(), itertools.count()
        self.paused, self.readers, self.mirrored = [], [], None

    def close(self):
        for saver, *_ in self.paused:
            saver.__exit__(RuntimeError)
        for reader, *_ in self.readers:
            reader.close()

    def fresh(self, size):
        return list(itertools.islice(self.numbers, size))

    def killed_in(self, crash, function, *arguments):
        if crash is None:
            function(*arguments)
        return crash is not None and crash_at(crash, function, *arguments)

    def made_a_commit(self):
        made = History(self.store).update().version - len(self.model.versions)
        assert made in (0, 1)
        return bool(made)

    @rule(
        6,
        size=SIZES,
        refresh=(False, False, True),
        with_file=EITHER,
        write_id=(None, None, None, "a", "b"),
        compress=EITHER,
        crash=CRASHES,
    )
    def write(self, size, refresh, with_file, write_id, compress, crash):
        numbers = self.fresh(size)
        note = f"note {numbers[0]}" if with_file else None
        config = self.config.replace(compressor={"complevel": int(compress)})

        def save():
            with DataSaver(config, refresh=refresh, write_id=write_id, inmemory=True) as saver:
                saver(numbered_rows(numbers))
                if note:
                    self.note_path.write_text(note)
                    saver({"note": self.note_path}, filetype=True)

        is_new = write_id not in self.model.write_ids
        killed = self.killed_in(crash, save)
        published = self.made_a_commit()
        assert published == is_new or (killed and not published)
        if published:
            self.model.write(numbers, refresh, note, write_id)

    @rule(2, size=range(4, 20))
    def pause_a_writer(self, size):
        saver, numbers = DataSaver(self.config, inmemory=True), self.fresh(size)
        saver(numbered_rows(numbers))
        saver._uploader.finish()
        self.paused.append([saver, numbers, "must publish"])

    @rule(3, lambda run: run.paused)
    def resume_a_writer(self):
        saver, numbers, fate = self.paused.pop(0)
        try:
            saver.disconnect()
        except ConflictError:
            assert fate == "must fail"
        else:
            assert fate == "must publish"
            self.model.write(numbers)

    def doom_the_paused(self):
        for writer in self.paused:
            writer[2] = "must fail"

    @rule(5, lambda run: stored_keys(run.config), min_age=(0, 3600), keep=(None, 1, 2, 3), crash=CRASHES)
    def gc(self, min_age, keep, crash):
        killed = self.killed_in(crash, collect_garbage, self.store, min_age, keep)
        if self.made_a_commit():
            self.model.gc(keep)
            if not min_age:
                self.doom_the_paused()
        if not killed:
            assert self.model.oldest == self.model.oldest_after_gc(keep)
        if not killed and not min_age:
            assert len(stored_keys(self.config)) == self.model.objects() + len(self.model.versions)

    @rule(1, lambda run: len(run.model.versions) > 4, crash=CRASHES)
    def rm(self, crash):
        if self.killed_in(crash, remove_dataset, self.store):
            with suppress(NotFoundError):
                assert read_numbers(self.config, index=True) == self.model.rows()
            with suppress(NotFoundError):
                remove_dataset(self.store)
        assert stored_keys(self.config) == []
        self.model = Model()
        self.doom_the_paused()

    @rule(1, exists, crash=CRASHES)
    def cp(self, crash):
        if self.mirrored not in (None, self.model):
            with pytest.raises(ConflictError, match="another dataset"):
                copy_dataset(self.config, self.mirror)
            remove_dataset(self.mirror.store())
        if self.killed_in(crash, copy_dataset, self.config, self.mirror):
            copy_dataset(self.config, self.mirror)
        self.mirrored = self.model
        assert read_numbers(self.mirror) == self.model.rows()
        assert verify_dataset(self.mirror.store()).faults == []

    @rule(3, exists, back=range(6), index=EITHER, clear=EITHER)
    def read_a_version(self, back, index, clear):
        version = max(self.model.writes[0], len(self.model.versions) - back)
        if version < self.model.oldest:
            with pytest.raises(NotFoundError, match="objds gc"):
                Reader(self.config, version=version)
            return
        assert read_numbers(self.config, version=version, index=index, clear=clear) == self.model.rows(
            version
        )
        with Reader(self.config, version=version) as reader:
            notes = [
                Path(reader.get_filetype_from_key(name)).read_text() for name in reader.get_filetype_list
            ]
        assert notes == [note for note in [self.model.versions[version - 1][1]] if note]

    @rule(1, exists, index=EITHER)
    def open_a_reader(self, index):
        self.readers.append((Reader(self.config, index=index), self.model, len(self.model.versions)))

    @rule(1, lambda run: run.readers)
    def read_with_an_old_reader(self):
        reader, model, version = self.readers.pop(0)
        with reader:
            try:
                assert reader[:]["number"].tolist() == model.rows(version)
            except IntegrityError:
                assert model is not self.model or version < model.oldest

    @rule(1, exists)
    def verify(self):
        verdict = verify_dataset(self.store)
        assert (verdict.faults, verdict.checked.objects) == ([], self.model.objects())

    def check_the_latest_version(self):
        if self.model.writes:
            assert read_numbers(self.config, index=True) == self.model.rows()
        else:
            assert self.config.get_length == 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed"), [("folder", 1), ("folder", 2), ("s3", 3)])
@pytest.mark.filterwarnings("ignore:write_id .* is already published")
def test_any_run_agrees_with_the_model(request, tmp_path, kind, seed):
    draw = random.Random(seed).choice
    with closing(Run(request.getfixturevalue(f"{kind}_location"), tmp_path)) as run:
        for _ in range(STEPS):
            method, when, choices = draw(RULES)
            arguments = {name: draw(values) for name, values in choices.items()}
            if when(run):
                print(method.__name__, arguments)  # Shown with a failure.
                method(run, **arguments)
                run.check_the_latest_version()
