"""Nothing is deleted, overwritten or given up on the word of one reply that may be wrong."""

import threading
from contextlib import suppress

import pytest

from objds import DataConfig, DataSaver, ingest
from objds.errors import ConflictError, IntegrityError, ObjdsError, StoreError
from objds.format.history import History
from objds.format.keys import commit_key
from objds.maintain.copy import copy_dataset
from objds.maintain.gc import collect_garbage
from objds.maintain.remove import remove_dataset
from objds.maintain.verify import verify_dataset
from objds.store import retry
from tests.support.command import leave_orphans, numbered_rows, read_numbers, save, stored_keys
from tests.support.numbered import save_numbered

WRONG_REPLIES = {
    "flipped": lambda proxy, **match: proxy.flip(**match),
    "missing": lambda proxy, **match: proxy.status(404, "NoSuchKey", **match),
}
wrong_replies = pytest.mark.parametrize("wrong", WRONG_REPLIES.values(), ids=WRONG_REPLIES)


@pytest.fixture
def config(s3_location):
    return save_numbered(s3_location, 2, 2)


@pytest.fixture
def proxied(config, proxy):
    return config.replace(endpoint=proxy.endpoint)


def once_answered(proxy, action, lose_reply=False, **match):
    """Run `action` after the server has handled a request, and before its client hears."""

    def deliver(client, head, body):
        action()
        if not lose_reply:
            client.sendall(head + body)
        return not lose_reply

    return proxy.hook(lambda request: setattr(request, "deliver", deliver), **match)


def change_listing(proxy, folder, old, new, skip=0):
    def change(request):
        def deliver(client, head, body):
            client.sendall(head + body.replace(old, new))
            return True

        request.deliver = deliver

    return proxy.hook(change, method="GET", path=f"prefix=[^&]*/{folder}/", skip=skip)


@wrong_replies
@pytest.mark.parametrize(("followed", "times"), [(True, 1), (False, 1), (True, None)])
def test_a_published_commit_stays_whatever_its_parent_seems(config, proxied, proxy, wrong, followed, times):
    rules = []

    def step_in():
        if followed:
            save(config, [3])
        rules.append(wrong(proxy, method="GET", path=commit_key(1) + "$", times=times))

    once_answered(proxy, step_in, method="PUT", path="/commits/")
    save(proxied, [2])
    assert rules[0].hits
    assert read_numbers(config) == [0, 1, 2] + [3] * followed


def test_a_parent_that_never_arrives_whole_is_an_error_and_the_commit_stays(config, proxied, proxy):
    once_answered(
        proxy, lambda: proxy.flip(path=commit_key(1) + "$", times=None), method="PUT", path="/commits/"
    )
    with pytest.raises(IntegrityError, match=commit_key(1)):
        save(proxied, [2])
    assert read_numbers(config) == [0, 1, 2]


@pytest.mark.parametrize("skip", [0, 1], ids=["before the commit", "after it"])
def test_a_first_write_outlives_one_denial_of_its_shard(proxied, proxy, skip):
    new = proxied.replace(dataset_name="new")
    rule = proxy.status(
        404, "NoSuchKey", headers=[("x-minio-error-code", "NoSuchKey")], method="HEAD", skip=skip
    )
    save(new, [5])
    assert rule.hits and read_numbers(new) == [5]


def test_a_write_outlives_a_listing_that_misses_its_shard(proxied, proxy):
    rule = change_listing(proxy, "shards", b"-1.h5", b"-9.h5")
    save(proxied, range(2, 6))
    assert rule.hits and read_numbers(proxied) == list(range(6))


def test_an_ingest_outlives_a_listing_that_misses_its_shard(proxied, proxy):
    rule = change_listing(proxy, "shards", b".h5", b".h4")
    ingest(numbered_rows, [[2, 3], [4, 5]], proxied, workers=1, batched=True)
    assert rule.hits and read_numbers(proxied) == list(range(6))


def test_an_ingest_resumes_although_a_listing_misnames_its_records(config, proxied, proxy, tmp_path):
    mended = tmp_path / "mended"

    def convert(first):
        if first == 20 and not mended.exists():
            raise ValueError("not yet")
        return numbered_rows([first, first + 1])

    def run(config):
        ingest(convert, range(2, 22, 2), config, workers=1, batched=True, write_id="job", retries=0)

    with pytest.raises(ObjdsError, match="not yet"):
        run(config)
    mended.touch()
    record = next(config.store().objects("files")).key.encode()
    rule = change_listing(proxy, "files", record, record[:-1] + b"%d" % ((int(record[-1:]) + 1) % 10))
    run(proxied)
    assert rule.hits and read_numbers(config) == list(range(22))


@pytest.mark.slow
def test_no_flipped_bit_of_a_listing_hides_a_commit(config, proxied, proxy, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0)
    first = config.history().commits[0]
    save(config, [2])

    def latest():
        history = History(proxied.store())
        history.add(first.raw)
        return history.update().version

    assert latest() == 2
    for place in range(proxy.received("GET", "list-type")):
        rule = proxy.flip(place, path="list-type")
        assert (latest(), rule.hits) == (2, 1), place


def test_a_single_writer_overwrites_no_commit_that_a_listing_hides(config, proxied, proxy):
    proxy.drop_if_none_match()
    rule = change_listing(proxy, "commits", b"2.json", b"2.jsoo", skip=1)
    with DataSaver(proxied, single_writer=True) as saver:
        save(config, [2])
        saver(numbered_rows([3]))
    assert rule.hits and read_numbers(config) == [0, 1, 2, 3]


@pytest.mark.parametrize("skip", [0, 1])
def test_gc_spares_a_live_writer_that_one_listing_calls_old(config, proxied, proxy, skip):
    leave_orphans(config, range(3))
    before = stored_keys(config)
    rule = change_listing(proxy, "shards", b"<LastModified>20", b"<LastModified>19", skip)
    assert not collect_garbage(proxied.store())
    assert rule.hits and stored_keys(config) == before


@wrong_replies
@pytest.mark.parametrize("skip", range(3))
def test_rm_leaves_nothing_although_its_end_seems_gone(config, proxied, proxy, wrong, skip):
    rule = wrong(proxy, method="GET", path=commit_key(2) + "$", skip=skip)
    remove_dataset(proxied.store())
    assert rule.hits and stored_keys(config) == []


def test_rm_does_not_repeat_its_last_delete_on_a_new_dataset(config, proxied, proxy):
    def make_again():
        save(config, [7])
        save(config, [8])

    once_answered(proxy, make_again, lose_reply=True, method="DELETE", path=commit_key(2))
    remove_dataset(proxied.store())
    assert read_numbers(config) == [7, 8]


def test_a_withdrawal_is_not_repeated_on_a_new_dataset(config, proxied, proxy):
    def make_again():
        save(config, [7])
        save(config, [8])

    proxy.hook(lambda _: remove_dataset(config.store()), method="PUT", path="/commits/")
    once_answered(proxy, make_again, lose_reply=True, method="DELETE", path=commit_key(2))
    with pytest.raises(ConflictError, match="objds rm"):
        save(proxied, [2])
    assert read_numbers(config) == [7, 8]


def test_cp_keeps_the_commits_that_it_has_copied(proxy, folder_location):
    source = save_numbered(folder_location, 2, 2)
    save(source, [2])
    destination = DataConfig(**proxy.location, dataset_name="copy")
    rule = proxy.flip(method="GET", path=commit_key(1) + "$")
    copy_dataset(source, destination)
    assert rule.hits and read_numbers(destination) == [0, 1, 2]
    assert verify_dataset(destination.store()).faults == []


def test_a_store_where_racing_creates_all_win_is_refused(config, proxied, proxy):
    """It looks for the key when a request arrives, and writes a moment later."""
    written, overlap = set(), threading.Barrier(2)

    def look_then_write(request):
        if request.path not in written:
            del request.headers["if-none-match"]
            with suppress(threading.BrokenBarrierError):
                overlap.wait(1)
            written.add(request.path)

    proxy.hook(look_then_write, method="PUT", path="/files/", times=None)
    with pytest.raises(StoreError, match=r"race.*single_writer=True"):
        DataSaver(proxied)
    assert proxied.store().create("files/in-turn", b"1") and not proxied.store().create("files/in-turn", b"2")
