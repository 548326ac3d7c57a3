"""Ctrl-C at any moment inside `next` loses no batch, and leaves the state exact."""

import random
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from objds import Reader
from objds.process import no_fork
from objds.torch import BatchSampler, DataLoader, Dataset
from tests.support.children import Child
from tests.support.numbered import numbers_in, save_numbered

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")

ROWS = 1005


def interrupt(_, frame):
    """Once `next` has returned, the batch is the loop's own to keep."""
    if any(one.f_code.co_name == "__next__" for one, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt


def interrupted_next(batches, times):
    """The next batch, or None if the interrupt came first."""
    signal.setitimer(signal.ITIMER_REAL, 10 ** (-6 + 3.5 * times.random() ** 3))
    try:
        return next(batches)
    except KeyboardInterrupt:
        return None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interrupts", "reading", "options"),
    [
        (500, {}, {}),
        (500, {}, {"device": "cpu"}),
        (200, {"index": True}, {}),
        (100, {"cache_limit": "200kB"}, {}),
        (20, {}, {"num_workers": 1, "persistent_workers": True}),
    ],
    ids=["cached", "device", "index", "tight", "workers"],
)
def test_random_interrupts_of_a_loader(s3_location, interrupts, reading, options):
    config = save_numbered(s3_location, ROWS, 50, width=200)

    def read():
        signal.signal(signal.SIGALRM, interrupt)
        dataset, times, struck = Dataset(config, timeout=20, **reading), random.Random(0), 0
        loader = DataLoader(dataset, 10, True, lanes=4, with_mask=True, **options)
        plain = BatchSampler(Dataset(config, index=True), 10, True, lanes=4)
        plain.load_state_dict(loader.state_dict())
        while struck < interrupts:
            batches, step, expected = iter(loader), 0, list(plain)
            while step < len(loader):
                batch = interrupted_next(batches, times) if struck < interrupts else next(batches)
                if batch is None:
                    struck += 1
                    assert loader.state_dict()["position"] == 10 * step
                    if times.random() < 0.2:
                        loader.load_state_dict(loader.state_dict())
                        batches = iter(loader)
                    if times.random() < 0.3:
                        continue
                    batch = next(batches)
                assert numbers_in([batch[0]]) == [expected[step]]
                assert batch[1].tolist() == [True] * len(batch[0][0])
                step += 1
            assert next(batches, None) is None

    Child(read).result()


@pytest.mark.slow
def test_random_interrupts_of_a_stream(folder_location):
    reader = Reader(save_numbered(folder_location, ROWS, 50))

    def read():
        signal.signal(signal.SIGALRM, interrupt)
        stream, plain, times, struck = reader.batches(10), reader.batches(10), random.Random(0), 0
        while struck < 500:
            batch = interrupted_next(stream, times)
            struck += batch is None
            assert ((batch or next(stream))[0]["number"] == next(plain)[0]["number"]).all()
        assert stream.state_dict() == plain.state_dict()

    Child(read).result()


def test_a_lock_that_an_interrupt_leaves_held_is_freed(folder_location):
    def strike(rows):
        no_fork.acquire()  # as Python 3.14 leaves it
        raise KeyboardInterrupt

    def read():
        dataset = Dataset(save_numbered(folder_location, 10, 5))
        with pytest.raises(KeyboardInterrupt):
            next(iter(DataLoader(dataset, 5, collate_fn=strike, num_threads=0)))
        other = ThreadPoolExecutor(1)
        other.submit(no_fork.acquire, timeout=5)
        other.submit(no_fork.release).result()  # It raises unless that thread got the lock.

    Child(read).result()
