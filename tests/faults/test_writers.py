"""Writers that are killed, race, or meet a store that can't keep them apart."""

import itertools
import os
import signal

import numpy as np
import pytest

from objds import DataSaver, Reader
from objds.errors import SchemaError, StoreError
from tests.support.children import FORK, Child, results
from tests.support.numbered import payload, save_numbered


def append(config, start, stop, **options):
    numbers = np.arange(start, stop)
    with DataSaver(config, **options) as saver:
        saver({"number": numbers, "payload": payload(numbers, 8)})


def stored(config):
    return Reader(config, index=True)[:]["number"].tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:write_id .* is already published")
def test_a_writer_killed_after_any_request_and_run_again(proxy, s3_location):
    save_numbered(s3_location, 5, 5, name="warm-up")
    outcomes = set()
    for step in itertools.count():
        config = save_numbered(s3_location, 5, 5, name=f"killed-{step}")
        gate = proxy.block(forwarded=True, skip=step)
        with Child(
            lambda at=config: append(at.replace(endpoint=proxy.endpoint), 5, 15, write_id="job")
        ) as writer:
            while not gate.reached.is_set() and not writer.done(0.01):
                pass
        proxy.heal()
        if not gate.reached.is_set():
            break
        outcomes.add(tuple(stored(config)))
        append(config, 5, 15, write_id="job")
        assert stored(config) == list(range(15))
    assert outcomes == {tuple(range(5)), tuple(range(15))}


@pytest.mark.filterwarnings("ignore:write_id .* is already published")
def test_a_writer_to_a_folder_killed_at_any_sync_and_run_again(folder_location):
    def write_until(config, step):
        calls, sync = itertools.count(), os.fsync
        os.fsync = lambda descriptor: (
            os.kill(os.getpid(), signal.SIGKILL) if next(calls) == step else sync(descriptor)
        )
        append(config, 5, 15, write_id="job")

    outcomes = set()
    for step in itertools.count():
        config = save_numbered(folder_location, 5, 5, name=f"killed-{step}")
        try:
            Child(write_until, config, step).result()
            break
        except EOFError:
            outcomes.add(tuple(stored(config)))
        append(config, 5, 15, write_id="job")
        assert stored(config) == list(range(15))
    assert outcomes == {tuple(range(5)), tuple(range(15))}


@pytest.mark.parametrize("write_id", [None, "same"])
def test_sixteen_writers_race_to_create_a_dataset(location, write_id):
    config, barrier = save_numbered(location, 1, 3).replace(dataset_name="raced"), FORK.Barrier(16)

    def race(start):
        with DataSaver(config, write_id=write_id) as saver:
            saver({"number": range(start, start + 5), "payload": np.zeros((5, 8))})
            barrier.wait(100)

    results([Child(race, 0 if write_id else start) for start in range(0, 80, 5)])
    assert sorted(stored(config)) == list(range(5 if write_id else 80))


def test_a_commit_whose_reply_is_lost_is_there_once(proxy):
    config = save_numbered(proxy.location, 5, 5)
    rule = proxy.lose_reply(method="PUT", path="/commits/")
    append(config, 5, 10)
    assert (rule.hits, stored(config), Reader(config).version) == (1, list(range(10)), 2)


def test_an_append_is_refused_if_a_refresh_changed_the_attributes_meanwhile(location):
    config = save_numbered(location, 5, 5)
    with pytest.raises(SchemaError), DataSaver(config) as saver:
        saver(Reader(config)[:])
        with DataSaver(config.replace(attributes=("x", "int8", ())), refresh=True) as other:
            other({"x": [1]})
    assert config.get_length == 1


def test_a_store_that_ignores_create_if_absent_needs_single_writer(proxy):
    config = save_numbered(proxy.location, 5, 5)
    proxy.drop_if_none_match()
    with pytest.raises(StoreError, match="single_writer=True"):
        DataSaver(config)
    append(config, 5, 10, single_writer=True)
    assert stored(config) == list(range(10))
    assert list(config.store().objects("files")) == []
