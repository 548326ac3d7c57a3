"""A server that answers 501 to create-if-absent, as Backblaze B2 does."""

import pytest

from objds import DataConfig, SampleLog
from objds.errors import StoreError
from tests.samplelog.helpers import loader, rows, trained
from tests.support.command import leave_orphans, objds, read_numbers, save, stored_keys
from tests.support.numbered import save_numbered
from tests.support.stores import open_store


def refuse_conditions(proxy):
    def refuse(request):
        if "if-none-match" in request.headers:
            body = b"<Error><Code>NotImplemented</Code></Error>"
            request.reply = lambda _: (501, [("Content-Length", len(body))], body)

    proxy.hook(refuse, method="PUT", times=None)


def test_every_kind_of_write_works_for_a_single_writer(proxy):
    config = save_numbered(proxy.location, 4, 2)
    leave_orphans(config, range(6))
    refuse_conditions(proxy)
    proxy.log.clear()
    with pytest.raises(StoreError, match="single_writer=True"):
        save(config, range(4, 8))
    assert proxy.requests("PUT", "/shards/") == []

    save(config, range(4, 8), single_writer=True)
    objds("gc", config, "--older-than", "0", "--yes", "--single-writer")
    copy = config.replace(dataset_name="copy")
    objds("cp", config, copy, "--single-writer")
    assert read_numbers(config) == read_numbers(copy) == list(range(8))
    objds("rm", copy, "--yes")
    assert stored_keys(copy) == []

    place = DataConfig(**proxy.location, dataset_name="log")
    for batch in range(2):
        with SampleLog(place, loader(), single_writer=True) as log:
            log.save_train_tensors(rows(*range(4 * batch, 4 * batch + 4)), epoch_idx=0, batch_idx=batch)
    assert trained(SampleLog(place)) == list(range(8))


def test_a_single_writer_never_overwrites(proxy):
    store = open_store(proxy.location)
    store.single_writer = True
    refuse_conditions(proxy)
    assert store.create("key", b"1") and not store.create("key", b"2")
    assert store.get("key", 1) == b"1"
