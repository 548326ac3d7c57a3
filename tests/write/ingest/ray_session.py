"""Jobs on a real Ray, which gets a process of its own because it installs threads and signal handlers.

Usage: python ray_session.py LOCATION_AS_JSON FOLDER
"""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import psutil
import pytest

import objds
from objds.errors import ConfigError, IngestError
from tests.support.ingestion import (
    assert_holds,
    config_for,
    first_time,
    rows_of,
    shards_of,
    stored_keys,
    wait_until,
)
from tests.support.linkable import WRITERS, assert_as_imported, write_source
from tests.support.linking import upload, write_images


def start_private_ray(folder):
    """Ray on loopback, which contacts nothing else."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Else it finds its own address by dialling a public one.
        HOME=folder,  # It keeps a token there.
    )
    import ray
    from ray._private.node import Node

    # With the dashboard and usage statistics both off, this server still asks cloud metadata addresses where
    # it runs, and reports that statistics are off. No option leaves it out.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # Finding one would ask the metadata address too.
        include_dashboard=False,
        object_store_memory=80 * 2**20,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    return ray


def assert_only_loopback():
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            command, connections = " ".join(process.cmdline()), process.net_connections()
        except psutil.NoSuchProcess:
            continue
        assert "dashboard.py" not in command
        for address in (end.ip for one in connections for end in (one.laddr, one.raddr) if end):
            assert address.removeprefix("::ffff:") in ("127.0.0.1", "::1"), (address, command)


def run_jobs(location, folder):
    config, driver = config_for(location), os.getpid()

    def fragile(number):
        assert os.getpid() != driver
        for place, row in enumerate(rows_of(number, 200 if number == 5 else 3)):
            if place == 150 and first_time(folder):
                os._exit(1)
            yield row
        if number == 30:
            wait_until(lambda: len(list(folder.glob("done-*"))) == 30)
            raise OSError("bad file")
        (folder / f"done-{number}").touch()

    with pytest.raises(IngestError, match=r"Input 30 \(30\) failed 2 times: OSError: bad file"):
        objds.ingest(fragile, range(31), config, engine="ray", write_id="job", retries=1)
    assert not first_time(folder)

    def mended(number):
        (folder / f"call-{number}").touch()
        return rows_of(number, 200 if number == 5 else 3)

    objds.ingest(mended, range(31), config, engine="ray", write_id="job", ray_options={"num_cpus": 1})
    calls = {int(path.name[5:]) for path in folder.glob("call-*")}
    assert 30 in calls and len(calls) < 31
    assert_holds(config, range(31), lambda number: 200 if number == 5 else 3)
    assert min(shard.values_size for shard in shards_of(config)[:-1]) >= config.max_object_size / 4
    assert stored_keys(config) == {shard.key for shard in shards_of(config)}

    images, linked = (
        write_images(folder / "a.h5"),
        objds.DataConfig(**location, dataset_name="linked", max_object_size=1088),
    )
    objds.link(upload(folder / "a.h5", linked), linked, engine="ray")
    with objds.Reader(linked) as reader:
        assert (reader[:]["image"] == images["image"]).all()
    for kind in WRITERS:
        source, its = write_source(kind, folder), linked.replace(dataset_name=kind, max_object_size=8192)
        objds.link(source, its, engine="ray")
        assert_as_imported(source, its)

    with objds.DataEditor(linked) as edit:
        edit.add_column(("twice", "int64"), lambda b: 2 * b["number"], columns=["number"], engine="ray")
    mapped = objds.DataConfig(**location, dataset_name="mapped")
    with objds.Reader(linked, index=True) as reader:
        objds.map(lambda b: {"sum": b["number"] + b["twice"]}, reader, mapped, batch_size=16, engine="ray")
    with objds.Reader(mapped) as reader:
        assert (reader[:]["sum"] == 3 * images["number"]).all()

    with pytest.raises(ConfigError, match="ray_options"):
        objds.ingest(mended, [1], config, engine="ray", ray_options={"cores": 1})
    with pytest.raises(ConfigError, match="no node"):
        objds.ingest(mended, [1], config, engine="ray", ray_options={"num_gpus": 1}, timeout=1)


def run_own_tasks(ray, location):
    """Keys reach the user's tasks and actors however they are sent, but not a file that those write."""
    config = objds.DataConfig(**location, dataset_name="mapped")
    reader = objds.Reader(config, index=True)

    @ray.remote
    def task(given, kept):
        return [len(objds.Reader(one)) for one in (given, kept, config)], len(reader[:]["sum"])

    @ray.remote
    class Trainer:
        def checkpoint(self):
            return len(objds.Reader(config)), ray.cloudpickle.dumps(config)

    rows = len(reader)
    assert ray.get(task.remote(config, ray.put(config)), timeout=60) == ([rows] * 3, rows)
    trainer = Trainer.remote()
    counted, dumped = ray.get(trainer.checkpoint.remote(), timeout=60)
    assert counted == rows and config.secret_key.encode() not in dumped


if __name__ == "__main__":
    warnings.simplefilter("ignore", objds.ObjdsWarning)
    place = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix="ray") as sockets:  # A socket's path must be short.
        ray = start_private_ray(sockets)
        try:
            run_jobs(place, Path(sys.argv[2]))
            run_own_tasks(ray, place)
            assert_only_loopback()
        finally:
            ray.shutdown()
    with pytest.raises(ConfigError, match=r"Call ray\.init"):
        objds.ingest(rows_of, [1], config_for(place), engine="ray")
