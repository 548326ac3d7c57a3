"""A bad network, and a server that goes away, under the saver and the readers."""

import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader

from objds import DataConfig, DataSaver, Reader
from objds.errors import AccessError, ClosedError, NotFoundError, UnavailableError
from objds.torch import Dataset
from tests.support.numbered import joined, numbers_in, payload, save_numbered
from tests.support.retries import giving_up_soon
from tests.support.sts import ShortLived, access_keys, assume_role, revoke

FAULTS = {
    "reset": lambda proxy, **match: proxy.reset(**match),
    "cut": lambda proxy, **match: proxy.cut(**match),
    "stall": lambda proxy, **match: proxy.stall(**match | {"times": 1}),
    "ignored range": lambda proxy, **match: proxy.ignore_range(**match),
    **{str(code): lambda proxy, code=code, **match: proxy.status(code, **match) for code in (429, 500, 503)},
}


def rows(start, stop):
    return {"number": np.arange(start, stop), "payload": payload(np.arange(start, stop), 8)}


def epoch(dataset, **options):
    return joined(numbers_in(DataLoader(dataset, batch_size=10, **options)))


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_change_nothing(proxy, fault):
    config = save_numbered(proxy.location, 10, 10)
    if fault not in ("cut", "ignored range"):
        rules = [FAULTS[fault](proxy, method="PUT", path=path, times=2) for path in ("/shards/", "/commits/")]
    else:
        rules = []
    with DataSaver(config, timeout=8) as saver:
        saver(rows(10, 40))
    for index in (False, True):
        rules.append(FAULTS[fault](proxy, method="GET", path="/shards/", times=2))
        assert epoch(Dataset(config, index=index, timeout=8)) == list(range(40))
    assert all(rule.hits for rule in rules)


@pytest.mark.slow
def test_thirty_seconds_away_in_mid_upload_and_mid_epoch(proxy):
    config = save_numbered(proxy.location, 200, 10)
    epochs = [iter(DataLoader(Dataset(config, index=index), batch_size=10)) for index in (False, True)]
    firsts = [next(batches) for batches in epochs]
    saver = DataSaver(config)
    saver(rows(200, 230))
    proxy.away()
    with ThreadPoolExecutor(3) as pool:
        saved = pool.submit(lambda: (saver(rows(230, 300)), saver.disconnect()))
        rests = [pool.submit(list, batches) for batches in epochs]
        time.sleep(30)
        waited = not any(task.done() for task in (saved, *rests))
        proxy.back()
    saved.result()
    assert waited
    for first, rest in zip(firsts, rests, strict=True):
        assert joined(numbers_in([first, *rest.result()])) == list(range(200))
    assert epoch(Dataset(config)) == list(range(300))


def test_away_for_good_is_an_error_and_readers_recover_afterwards(proxy):
    config = save_numbered(proxy.location, 20, 10)
    readers = [Reader(config, index=index) for index in (False, True)]
    saver = DataSaver(config)
    saver(rows(20, 25))
    proxy.away()
    for attempt in (lambda: readers[0][15], readers[0].prefetch, lambda: readers[1][15], saver.disconnect):
        with giving_up_soon(), pytest.raises(UnavailableError, match=proxy.endpoint):
            attempt()
    proxy.back()
    assert [reader[15]["number"] for reader in readers] == [15, 15]
    assert config.get_length == 20


def test_a_failed_publish_can_be_tried_again_without_duplicates(proxy):
    config = save_numbered(proxy.location, 10, 10)
    saver = DataSaver(config)
    saver(rows(10, 15))
    # The commit lands, and neither its reply nor the reading back comes through.
    proxy.lose_reply(path=r"0000000002\.json", times=None)
    with giving_up_soon(), pytest.raises(UnavailableError):
        saver.disconnect()
    proxy.heal()
    with pytest.raises(ClosedError, match="disconnect"):
        saver(rows(15, 20))
    saver.disconnect()
    assert epoch(Dataset(config)) == list(range(15))


@pytest.mark.parametrize(
    "work",
    [
        "objds.Reader(config).prefetch()",
        "objds.Reader(config, index=True)[0]",
        "with objds.DataSaver(config) as saver: saver({'number': [1], 'payload': [[0] * 8]})",
    ],
)
def test_ctrl_c_ends_the_process_while_the_server_is_silent(proxy, work):
    save_numbered(proxy.location, 10, 10)
    gate = proxy.block(path="/shards/", times=None)
    program = (
        f"import objds\nconfig = objds.DataConfig(**{proxy.location!r}, dataset_name='numbered')\n{work}"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            gate.wait()
            os.kill(process.pid, signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=10)[1]
        finally:
            process.kill()


def test_mistakes_reach_the_user_of_a_reader(s3_location):
    config = save_numbered(s3_location, 1, 1)
    with pytest.raises(AccessError) as error:
        Reader(config.replace(secret_key="not-the-secret"))
    assert "not-the-secret" not in str(error.value)
    with pytest.raises(NotFoundError, match="no-such-bucket"):
        Reader(config.replace(bucket="no-such-bucket"))


@pytest.mark.parametrize("index", [False, True])
def test_workers_renew_keys_that_expired_in_mid_run(proxy, minio, s3_location, index):
    save_numbered(s3_location, 60, 10)
    provider = ShortLived(f"http://{minio.endpoint}", minio.add_user(read_only=True), 600)
    keyless = proxy.location | {"access_key": None, "secret_key": None}
    dataset = Dataset(DataConfig(**keyless, credentials=provider, dataset_name="numbered"), index=index)
    (first_key,) = access_keys(proxy.log)
    revoke(proxy, first_key)
    assert epoch(dataset, num_workers=2) == list(range(60))


def test_a_reader_pickles_with_minios_own_provider(minio, s3_location):
    keyless = {"access_key": None, "secret_key": None}
    provider = assume_role(f"http://{minio.endpoint}", minio.add_user(read_only=True))
    reader = Reader(save_numbered(s3_location, 3, 3).replace(**keyless, credentials=provider))
    assert pickle.loads(pickle.dumps(reader))[2]["number"] == 2


def test_two_endpoints_with_different_keys_in_one_process(proxy, minio, s3_location):
    places = [s3_location | minio.add_user(prefix="east") | {"prefix": "east"}]
    places.append(proxy.location | minio.add_user(prefix="west") | {"prefix": "west"})
    readers = [
        Reader(save_numbered(place, 5, 5, first=first)) for place, first in zip(places, (0, 50), strict=True)
    ]
    assert [reader[-1]["number"] for reader in readers] == [4, 54]
    assert access_keys(proxy.log) == {places[1]["access_key"]}
