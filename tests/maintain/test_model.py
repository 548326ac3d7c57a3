"""Random runs of writes, crashes, gc, rm, cp and reads, held against a list of versions in memory."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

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

sizes = st.integers(1, 8)
crashes = st.none() | st.integers(0, 14)
exists = precondition(lambda self: self.model.writes)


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


class Machine(RuleBasedStateMachine):
    def __init__(self, location, folder):
        super().__init__()
        folder.mkdir()
        self.config = DataConfig(
            **location, dataset_name=folder.name, attributes=ATTRIBUTES, max_object_size=48
        )
        self.mirror = DataConfig(folder, dataset_name="mirror")
        self.store, self.note_path = self.config.store(), folder / "note"
        self.model, self.numbers = Model(), itertools.count()
        self.paused, self.readers, self.mirrored = [], [], None

    def teardown(self):
        for saver, *_ in self.paused:
            saver.__exit__(RuntimeError)
        for reader, *_ in self.readers:
            reader.close()

    def fresh(self, size):
        return list(itertools.islice(self.numbers, size))

    def run(self, crash, function, *arguments):
        """Whether it was killed."""
        if crash is None:
            function(*arguments)
        return crash is not None and crash_at(crash, function, *arguments)

    def made_a_commit(self):
        made = History(self.store).update().version - len(self.model.versions)
        assert made in (0, 1)
        return bool(made)

    @initialize(size=st.integers(0, 5))
    def start(self, size):
        if size:
            self.write(size, False, False, None, False, None)

    @rule(
        size=sizes,
        refresh=st.booleans(),
        with_file=st.booleans(),
        write_id=st.sampled_from([None, "a", "b"]),
        compress=st.booleans(),
        crash=crashes,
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
        killed = self.run(crash, save)
        published = self.made_a_commit()
        assert published == is_new or (killed and not published)
        if published:
            self.model.write(numbers, refresh, note, write_id)

    @rule(size=st.integers(4, 20))
    def pause_a_writer(self, size):
        saver, numbers = DataSaver(self.config, inmemory=True), self.fresh(size)
        saver(numbered_rows(numbers))
        saver._uploader.finish()
        self.paused.append([saver, numbers, "must publish"])

    @precondition(lambda self: self.paused)
    @rule()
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

    @precondition(lambda self: self.model.versions or self.paused)
    @rule(min_age=st.sampled_from([0, 3600]), keep=st.sampled_from([None, 1, 2]), crash=crashes)
    def gc(self, min_age, keep, crash):
        if not stored_keys(self.config):
            return
        killed = self.run(crash, collect_garbage, self.store, min_age, keep)
        if self.made_a_commit():
            self.model.gc(keep)
            if not min_age:
                self.doom_the_paused()
        if not killed:
            assert self.model.oldest == self.model.oldest_after_gc(keep)
        if not killed and not min_age:
            assert len(stored_keys(self.config)) == self.model.objects() + len(self.model.versions)

    @precondition(lambda self: len(self.model.versions) > 2)
    @rule(crash=crashes)
    def rm(self, crash):
        if self.run(crash, remove_dataset, self.store):
            with suppress(NotFoundError):
                assert read_numbers(self.config, index=True) == self.model.rows()
            with suppress(NotFoundError):
                remove_dataset(self.store)
        assert stored_keys(self.config) == []
        self.model = Model()
        self.doom_the_paused()

    @exists
    @rule(crash=crashes)
    def cp(self, crash):
        if self.mirrored not in (None, self.model):
            with pytest.raises(ConflictError, match="another dataset"):
                copy_dataset(self.config, self.mirror)
            remove_dataset(self.mirror.store())
        if self.run(crash, copy_dataset, self.config, self.mirror):
            copy_dataset(self.config, self.mirror)
        self.mirrored = self.model
        assert read_numbers(self.mirror) == self.model.rows()
        assert verify_dataset(self.mirror.store()).faults == []

    @exists
    @rule(back=st.integers(0, 6), index=st.booleans(), clear=st.booleans())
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

    @exists
    @rule(index=st.booleans())
    def open_a_reader(self, index):
        self.readers.append((Reader(self.config, index=index), self.model, len(self.model.versions)))

    @precondition(lambda self: self.readers)
    @rule()
    def read_with_an_old_reader(self):
        reader, model, version = self.readers.pop(0)
        with reader:
            try:
                assert reader[:]["number"].tolist() == model.rows(version)
            except IntegrityError:
                assert model is not self.model or version < model.oldest

    @exists
    @rule()
    def verify(self):
        verdict = verify_dataset(self.store)
        assert (verdict.faults, verdict.checked.objects) == ([], self.model.objects())

    @invariant()
    def the_latest_version_is_the_models(self):
        if self.model.writes:
            assert read_numbers(self.config, index=True) == self.model.rows()
        else:
            assert self.config.get_length == 0


def test_any_run_agrees_with_the_model(location, tmp_path):
    folders = (tmp_path / f"run{number}" for number in itertools.count())
    run_state_machine_as_test(
        lambda: Machine(location, next(folders)),
        settings=settings(
            max_examples=5 if "bucket" in location else 20,
            stateful_step_count=30,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
