"""Libraries whose threads don't cross a fork."""

import os
import subprocess
import sys
import threading
import time
import warnings

import pytest

import objds
from objds.errors import ObjdsWarning
from objds.write.ingest import stalls
from tests.support.children import Child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.fixture
def config(folder_location):
    return objds.DataConfig(**folder_location, dataset_name="d", attributes=[("ids", "int32", (None,))])


def test_a_tokenizer_that_has_used_its_threads_works_in_forked_workers(config):
    def run():
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        from tokenizers import Tokenizer, models, pre_tokenizers

        tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2}, unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

        def tokenize(text):
            return {"ids": [one.ids for one in tokenizer.encode_batch([text] * 500)]}

        tokenize("one")
        objds.ingest(tokenize, ["one two", "two three"], config, workers=2, batched=True)
        return os.environ["TOKENIZERS_PARALLELISM"]

    with Child(run) as child:
        assert child.done(30) and child.result() == "true"
    assert [ids.tolist() for ids in objds.Reader(config)[:]["ids"]] == [[1, 2]] * 500 + [[2, 0]] * 500


def wait_for_the_parents_thread(lock):
    lock.acquire(timeout=1.6)


def compute(_):
    end = time.monotonic() + 1.6
    while time.monotonic() < end:
        pass


def run_a_program(_):
    subprocess.run(["sleep", "1.6"], check=True)


@pytest.mark.parametrize(
    ("work", "expected"), [(wait_for_the_parents_thread, 1), (compute, 0), (run_a_program, 0)]
)
def test_only_an_idle_worker_is_warned_of(config, monkeypatch, work, expected):
    if work is run_a_program and not os.path.exists("/proc/thread-self/children"):
        pytest.skip("this kernel doesn't list children")
    monkeypatch.setattr(stalls, "_IDLE_SECONDS", 0.4)
    lock = threading.Lock()
    with lock, warnings.catch_warnings(record=True, action="always", category=ObjdsWarning) as caught:
        objds.ingest(lambda _: work(lock) or {"ids": [1]}, [0], config, batched=False)
    assert sum('engine="spawn"' in str(one.message) for one in caught) == expected
