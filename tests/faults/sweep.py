"""Runs an operation once for every request that it makes and every fault, and checks what is left.

A clean run through the proxy records the requests. Each further run starts from a fresh copy of the same
datasets, in a process of its own. At its one request a second writer publishes, and the fault strikes.
The operations are in `operations.py`.
"""

import itertools
import os
import re
import secrets
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import h5py  # noqa: F401  Loaded here once, and not by each forked process.
import tables  # noqa: F401

from objds import DataConfig
from objds.errors import NotFoundError, ObjdsError
from objds.format.commit import APPEND, EDIT, REPLACE
from objds.format.history import History
from objds.maintain.verify import verify_dataset
from tests.support.children import PATIENCE, Child
from tests.support.command import read_numbers, save, stored_keys
from tests.support.proxy import Proxy

ATTRIBUTES = [("number", "int64", ()), ("payload", "uint8", (8,))]
NAMES = ("data", "copy")
SLOW_SECONDS = 0.7
"""Longer than a reply may take before it is asked for again."""


def rows_of(write_id):
    """A write's id is the range of its rows, such as "10-14", so a history tells what a version must hold."""
    return list(range(*map(int, write_id.split("-"))))


def write(config, write_id, **options):
    """Two rows make a shard."""
    save(config, rows_of(write_id), write_id=write_id, **options)


def versions_of(history):
    """The rows that each version must hold. An edit's id is the rows that it deletes, with "delete " before."""
    versions = [[]]
    for commit in history.commits:
        op, write_id = commit.change.op, commit.change.write_id
        rows = [] if op == REPLACE else versions[-1]
        if op in (APPEND, REPLACE):
            rows = rows + rows_of(write_id)
        elif op == EDIT and write_id.startswith("delete "):
            rows = [row for row in rows if row not in rows_of(write_id.removeprefix("delete "))]
        versions.append(rows)
    return versions


class Scene:
    """A place with two datasets' names, `data` and `copy`, and the writes to them that were acknowledged."""

    def __init__(self, location, cache):
        self.location, self.cache = location, cache
        self.data, self.copy = map(self.config, NAMES)
        self.acknowledged = {name: {} for name in NAMES}
        """For each name, the write ids, with the id of the dataset that took each."""
        self._others = itertools.count(1000)

    def config(self, name):
        return DataConfig(**self.location, dataset_name=name, attributes=ATTRIBUTES, max_object_size=32)

    def acknowledge(self, name):
        """Whatever a dataset holds now must stay."""
        for write_id, commit in History(self.config(name).store()).update().write_ids.items():
            self.acknowledged[name][write_id] = commit.dataset_id

    def another_writer_publishes(self, name):
        first, config = next(self._others), self.config(name)
        with suppress(NotFoundError):  # It is being removed.
            write(config, write_id := f"{first}-{first + 1}", single_writer=True)
            self.acknowledged[name][write_id] = config.history().write_ids[write_id].dataset_id

    def copy_to(self, location, cache):
        scene = Scene(location, cache)
        for name in NAMES:
            source, target = self.config(name), scene.config(name).store()
            for key in stored_keys(source):
                target.put(key, [source.store().get(key, 2**20)])
            scene.acknowledged[name] = dict(self.acknowledged[name])
        return scene

    def check(self):
        """Every acknowledged write is there, the rows are exactly those of the writes, and `verify` passes."""
        for name, acknowledged in self.acknowledged.items():
            config = self.config(name)
            history = History(config.store()).update()
            published = [commit.change.write_id for commit in history.commits if commit.change.writes]
            assert set(published) >= set(acknowledged), f"{name} has lost writes"
            assert len(set(published)) == len(published), f"{name} has a write twice"
            if published:
                assert read_numbers(config, index=True) == versions_of(history)[-1]
                assert verify_dataset(config.store(), sources=config.sources()).faults == []


class Operation:
    """What the sweep puts through its faults. A subclass gives `run`, and changes what else differs."""

    contested = "data"
    """The dataset to which the second writer writes."""
    writes_between = 1
    """How many versions the second writer publishes."""
    may_raise = ()
    """The errors that the second writer can rightly cause. A single fault must cause none."""

    def prepare(self, scene):
        """Write what is there beforehand."""
        write(scene.data, "0-2")

    def arrange(self, scene, proxy):
        """Set up what happens in every run, the clean one too."""

    def run(self, scene):
        """Runs in a forked process, on a scene that leads through the proxy."""
        raise NotImplementedError

    def contend(self, scene):
        """One write of the second writer."""
        scene.another_writer_publishes(self.contested)

    def withstands(self, fault, point):
        """Whether anything is promised about this fault at this request."""
        return True

    def finished(self, scene, result):
        """Check what `run` returned, and note in `scene.acknowledged` what it has promised."""

    def killed(self, scene):
        """What was left must be sound, and running again must finish the work."""
        scene.check()
        with suppress(*self.may_raise):
            self.finished(scene, self.run(scene))


class Point(NamedTuple):
    """A request, told in a way that holds from one run to the next."""

    request: str
    occurrence: int


class Fault(NamedTuple):
    strike: Callable
    """Takes the request, a function that lets the second writer publish, and one that kills the operation."""
    suits: Callable = lambda request: True
    contested: bool = True


def _flip(at=None):
    def strike(request, step_in, kill):
        step_in()
        request.flip(at)

    return strike


def _in_the_last_name(body):
    """Its last digit, which leaves a listing well-formed and wrong."""
    names = list(re.finditer(rb"[0-9](\.json|\.h5)?</Key>", body))
    return names[-1].start() if names else len(body) // 3


def _reset(request, step_in, kill):
    step_in()
    request.reset()


def _fail(request, step_in, kill):
    step_in()
    request.fail(500)


def _lose_reply(request, step_in, kill):
    request.deliver = lambda client, head, body: step_in()


def _slow_reply(request, step_in, kill):
    def deliver(client, head, body):
        step_in()
        time.sleep(SLOW_SECONDS)
        client.sendall(head + body)
        return True

    request.deliver = deliver


def _double_reply(request, step_in, kill):
    step_in()
    request.double_reply()


def _double_request(request, step_in, kill):
    step_in()
    request.forwards = 2


def _kill(request, step_in, kill):
    """The server still gets the request, after the second writer's. A kill before it is one after the last."""
    kill()
    step_in()


def _has_body(request):
    return request.received > 0


def _is_listing(request):
    return "list-type" in request.target


FAULTS = {
    "flip": Fault(_flip(), _has_body),
    "flipped_name": Fault(_flip(_in_the_last_name), _is_listing),
    # The second writer's commit is the newest, so only without it can a flip hide an older promise.
    "flipped_name_alone": Fault(_flip(_in_the_last_name), _is_listing, contested=False),
    "lost_reply": Fault(_lose_reply),
    "slow_reply": Fault(_slow_reply),
    "doubled_reply": Fault(_double_reply),
    "doubled_request": Fault(_double_request),
    # Alone, its commit's second copy is refused because of the first.
    "doubled_request_alone": Fault(_double_request, lambda request: request.method != "GET", contested=False),
    "reset": Fault(_reset),
    "500": Fault(_fail),
    "kill": Fault(_kill),
}


class Sweep:
    def __init__(self, operation, server, folder):
        self._operation, self._server, self._folder = operation, server, folder
        self._start = Scene({"endpoint": str(folder / "start")}, None)
        operation.prepare(self._start)
        for name in NAMES:
            self._start.acknowledge(name)
        self._requests = self._run(None, None)

    def cases(self):
        """Each fault's name, with each request that it can strike."""
        return [
            (name, point)
            for name, fault in FAULTS.items()
            for point, request in self._requests.items()
            if fault.suits(request) and self._operation.withstands(name, point)
        ]

    def run(self, fault, point):
        """Raises if a promise was broken. False if this run did not make that request, as a cache's may not."""
        return point in self._run(FAULTS[fault], point)

    def _run(self, fault, point):
        operation = self._operation
        scene = self._start.copy_to(self._server.location(), self._folder / secrets.token_hex(8))
        requests, counts, lock = {}, Counter(), threading.Lock()
        started, killed, stepped_in, crashes = threading.Event(), threading.Event(), threading.Event(), []

        def step_in():
            try:
                for _ in range(operation.writes_between * fault.contested):
                    operation.contend(scene)
            except Exception as error:
                crashes.append(error)
            stepped_in.set()

        def kill():
            started.wait(PATIENCE)
            killed.set()
            os.kill(child.pid, signal.SIGKILL)

        def watch(request):
            told = _without_what_varies(request, scene)
            with lock:
                counts[told] += 1
                requests[here := Point(told, counts[told])] = request
            if here == point:
                fault.strike(request, step_in, kill)

        with Proxy(scene.location) as proxy:
            operation.arrange(scene, proxy)
            proxy.hook(watch, times=None)
            with Child(_outcome, operation, Scene(proxy.location, scene.cache)) as child:
                started.set()
                result = error = None
                try:
                    result, error = child.result()
                except EOFError:
                    assert killed.is_set(), "the process died"
            assert point not in requests or stepped_in.wait(PATIENCE)
            proxy.wait_until_idle()
        if crashes:
            raise crashes[0]
        if killed.is_set():
            operation.killed(scene)
        elif error is None:
            operation.finished(scene, result)
        elif not (fault and fault.contested and isinstance(error, operation.may_raise)):
            raise error
        scene.check()
        return requests


def _outcome(operation, scene):
    # As after a long job, so that a slow reply is asked for again.
    for _ in range(100):
        scene.data.store().traffic.lateness.note_reply(0.001, False)
    try:
        return operation.run(scene), None
    except ObjdsError as error:
        return None, error


def _without_what_varies(request, scene):
    target = re.sub(r"/[^/?]+/?", "", unquote(request.target), count=1)  # the bucket
    target = target.replace(scene.location["prefix"], "")
    return re.sub(
        r"[0-9a-f]{32}(-[0-9]{9,})?",
        "*",
        f"{request.method} {target} {request.headers.get('range', '')}".strip(),
    )
