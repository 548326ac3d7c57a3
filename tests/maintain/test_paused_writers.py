"""A writer process is held at the proxy while `gc` or `rm` runs, and then let go."""

import time

import h5py  # noqa: F401  Loaded here once, and not by each forked writer.
import pytest
import tables  # noqa: F401

from objds import DataConfig, DataSaver, Reader
from objds.errors import ConflictError, NotFoundError
from objds.format.history import History
from objds.maintain.copy import copy_dataset
from objds.maintain.gc import collect_garbage
from objds.maintain.remove import remove_dataset
from objds.maintain.verify import verify_dataset
from tests.support.children import Child
from tests.support.command import numbered_rows, read_numbers, save, stored_keys
from tests.support.numbered import save_numbered

OLD, NEW = list(range(4)), list(range(100, 112))
PAUSES = {
    "first shard": {"method": "PUT", "path": r"/shards/.*-0\.h5"},
    "reading the commits": {"method": "GET", "path": r"prefix=.*/commits/", "skip": 1},
    "commit": {"method": "PUT", "path": "/commits/"},
}


@pytest.fixture
def config(s3_location):
    attributes = [("number", "int64", ()), ("payload", "uint8", (8,))]
    return DataConfig(**s3_location, dataset_name="numbered", attributes=attributes, max_object_size=32)


def outcome(function, *arguments):
    try:
        function(*arguments)
    except (ConflictError, NotFoundError):
        return "refused"
    return "published"


def paused_writer(config, proxy, pause):
    before = len(stored_keys(config, "shards"))
    gate = proxy.block(**pause)
    writer = Child(outcome, save, config.replace(endpoint=proxy.endpoint), NEW)
    gate.wait()
    deadline = time.monotonic() + 60
    while len(stored_keys(config, "shards")) < before + 5:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return gate, writer


@pytest.mark.parametrize("exists", [True, False], ids=["append", "first write"])
@pytest.mark.parametrize("pause", PAUSES)
def test_a_writer_paused_across_gc_publishes_nothing(config, proxy, pause, exists):
    if exists:
        save(config, OLD)
    gate, writer = paused_writer(config, proxy, PAUSES[pause])
    with writer:
        assert len(collect_garbage(config.store(), min_age=0).orphans) >= 5
        gate.release()
        assert writer.result() == "refused"
    assert verify_dataset(config.store()).faults == []
    collect_garbage(config.store())  # What it uploaded since needs no waiting, as it is retired.
    save(config, NEW)
    assert read_numbers(config) == OLD * exists + NEW
    assert len(stored_keys(config, "shards")) == 2 * exists + 6


@pytest.mark.parametrize(
    ("exists", "remade"),
    [(True, False), (True, True), (False, False)],
    ids=["append", "remade", "first write"],
)
@pytest.mark.parametrize("pause", PAUSES)
def test_a_writer_paused_across_rm_publishes_nothing(config, proxy, pause, exists, remade):
    if exists:
        save(config, OLD)
    gate, writer = paused_writer(config, proxy, PAUSES[pause])
    with writer:
        remove_dataset(config.store())
        if remade:
            save(config, [7])
        gate.release()
        assert writer.result() == "refused"
    assert len(stored_keys(config, "commits")) == remade
    if remade:
        assert read_numbers(config) == [7]


def test_a_writer_that_slips_into_a_removal_under_way_publishes_nothing(config, proxy):
    gate, writer = paused_writer(config, proxy, PAUSES["commit"])
    save(config, OLD)
    last_step = proxy.block(method="DELETE", path=r"/commits/0000000002")
    with writer, Child(remove_dataset, config.replace(endpoint=proxy.endpoint).store()) as removal:
        last_step.wait()
        gate.release()
        assert writer.result() == "refused"
        last_step.release()
        removal.result()
    assert stored_keys(config) == []


def test_a_file_removed_before_the_shards_were_uploaded_is_noticed(location, tmp_path):
    config = save_numbered(location, 1, 2).replace(dataset_name="new")
    (tmp_path / "vocab").write_text("words")
    with pytest.raises(ConflictError, match="objds rm"), DataSaver(config) as saver:
        saver({"vocab": tmp_path / "vocab"}, filetype=True)
        remove_dataset(config.store())
        saver(numbered_rows(OLD))
    assert stored_keys(config, "commits") == []


def test_gc_that_loses_the_race_spares_what_the_winner_published(config, proxy):
    save(config, OLD)
    writers_gate, writer = paused_writer(config, proxy, PAUSES["commit"])
    collectors_gate = proxy.block(**PAUSES["commit"])
    with writer, Child(collect_garbage, config.replace(endpoint=proxy.endpoint).store(), 0) as collector:
        collectors_gate.wait()
        assert not proxy.requests("DELETE", "/shards/")
        writers_gate.release()
        assert writer.result() == "published"
        collectors_gate.release()
        assert not collector.result()
    assert read_numbers(config) == OLD + NEW


def test_a_first_commit_stays_although_a_refresh_and_gc_came_before_its_reply(config, proxy):
    gate, writer = paused_writer(config, proxy, {**PAUSES["commit"], "forwarded": True})
    with writer:
        save(config, OLD, refresh=True)
        assert len(collect_garbage(config.store(), keep_versions=1).outdated) == 6
        gate.release()
        assert writer.result() == "published"
    assert read_numbers(config) == OLD


def test_a_young_writer_survives_the_default_gc(config, proxy):
    gate, writer = paused_writer(config, proxy, PAUSES["commit"])
    with writer:
        assert len(collect_garbage(config.store()).spared) == 6
        gate.release()
        assert writer.result() == "published"
    assert Reader(config).version == 1


@pytest.mark.parametrize("pause", ["first shard", "commit"])
@pytest.mark.parametrize(
    "remove", [remove_dataset, lambda store: collect_garbage(store, 0)], ids=["rm", "gc"]
)
def test_a_copy_paused_across_gc_or_rm_publishes_nothing(config, proxy, folder_location, pause, remove):
    source = save_numbered(folder_location, 12, 2)
    gate = proxy.block(**PAUSES[pause])
    with Child(outcome, copy_dataset, source, config.replace(endpoint=proxy.endpoint)) as copier:
        gate.wait()
        while len(stored_keys(config, "shards")) < 5:
            assert not copier.done(0.01)
        remove(config.store())
        gate.release()
        assert copier.result() == "refused"
    assert History(config.store()).update().described_by is None
