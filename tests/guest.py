"""Uses objds widely, and prints what that changed in the process and what our threads imported.

Usage: python guest.py LOCATION_AS_JSON
"""

import builtins
import csv
import gc
import importlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
import warnings

import blosc
import cv2
import numpy as np
import threadpoolctl
import torch

PYTHONS_OWN = (os, builtins, threading, importlib, importlib._bootstrap, warnings, gc, signal)
calls, imported_by_our_threads = set(), set()


def settings():
    held_gil = blosc.set_releasegil(False)
    functions = {
        f"{module.__name__}.{name}": value
        for module in PYTHONS_OWN
        for name, value in vars(module).items()
        if callable(value)
    }
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    return {
        **functions,
        **pools,
        "OpenCV's threads": cv2.getNumThreads(),
        "blosc": (blosc.nthreads, held_gil),
        "torch's threads": torch.get_num_threads(),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "import hooks": [type(one) for one in sys.meta_path if type(one).__module__.startswith("objds")],
        "signals": [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)],
        "CSV fields": csv.field_size_limit(),
    }


def watch(module, name):
    """Notes a change that is undone again, which other threads would see meanwhile."""
    original = getattr(module, name)

    def watched(*arguments, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("objds"):
            calls.add(name)
        return original(*arguments, **options)

    setattr(module, name, watched)


def note_imports(event, arguments):
    is_ours = event == "import" and threading.current_thread().name.startswith("objds-")
    if is_ours and not arguments[0].startswith("torch.profiler"):  # torch's own, in a loader with workers
        imported_by_our_threads.add(f"{arguments[0]} on {threading.current_thread().name}")


def use(location):
    import objds
    from objds.torch import Checkpoints, DataLoader, Dataset, Mix, Windows

    attributes = [("a number", "int64", ()), ("photo", "image", ())]
    config = objds.DataConfig(
        **location, dataset_name="d", attributes=attributes, compressor={"complib": "blosc:zstd"}
    )
    with objds.DataSaver(config) as saver:
        saver({"a number": np.arange(8), "photo": np.zeros((8, 32, 32, 3), "u1")})
    dataset = Dataset(config, decode={"photo": objds.ImageDecoder(16)})
    for workers in (0, 1):
        assert multiprocessing.get_start_method(allow_none=True) is None  # until torch starts a worker
        assert len(list(DataLoader(dataset, 4, num_workers=workers, batch_transform=list))) == 2
    ranged = Dataset(config, columns=["a number"], index=True)
    for source in (Mix({"a": ranged, "b": ranged}, {"a": 1, "b": 2}), Windows(ranged, {"a number": (0, 2)})):
        assert list(DataLoader(source, 2, True, num_threads=1))
    with Checkpoints(config.replace(dataset_name="run", attributes=None)) as run:
        run.save(1, {"model": torch.nn.Linear(2, 2)}, blocking=False)
    readers = [objds.Reader(config, columns=["a number"]) for _ in range(130)]
    assert readers[-1][7]["a number"] == 7


if __name__ == "__main__":  # From Python 3.14 on, a worker imports this file.
    cv2.setNumThreads(3)
    blosc.set_nthreads(3)
    torch.set_num_threads(3)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    watch(warnings, "catch_warnings")
    watch(gc, "disable")
    sys.addaudithook(note_imports)
    before = settings()
    use(json.loads(sys.argv[1]))
    after = settings()
    changed = [name for name in before if after[name] != before[name]]
    print(json.dumps({"changed": changed + sorted(calls), "imported": sorted(imported_by_our_threads)}))
