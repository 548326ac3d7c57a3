"""Kills the servers and workers that a run of the tests started, once that run has ended or was itself killed."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def start():
    """In a session of its own, where a signal to the run's process group doesn't reach it."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _reap(run):
    # An orphan no longer says whose it was, so they are noted while the run lasts.
    started = set()
    while _is_alive(run):
        with suppress(psutil.Error):
            started = set(filter(_is_alive, started)) | set(run.children(recursive=True))
        time.sleep(1)
    started.discard(psutil.Process())
    for process in list(started):
        with suppress(psutil.Error):
            started.update(process.children(recursive=True))
    for process in started:
        with suppress(psutil.Error):  # psutil refuses a process whose id has since gone to another.
            process.kill()


if __name__ == "__main__":
    _reap(psutil.Process(int(sys.argv[1])))
