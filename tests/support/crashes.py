"""Kills a real process at a chosen step of its changes to a store."""

import itertools
import os
import signal

from objds.store import FolderStore
from objds.store.s3.store import S3Store
from tests.support.children import FORK, PATIENCE


def crash_at(step, function, *arguments):
    """Run `function` in a process that dies just before or after a put, a create or a delete.

    Returns whether it died; past its last step it just finishes.
    """
    process = FORK.Process(target=_run, args=(step, function, arguments))
    process.start()
    process.join(PATIENCE)
    status = process.exitcode
    process.kill()
    assert status in (0, -signal.SIGKILL), status
    return status != 0


def _run(step, function, arguments):
    steps = itertools.count()

    def count():
        if next(steps) >= step:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(method):
        def call(*arguments):
            count()
            result = method(*arguments)
            count()
            return result

        return call

    for kind in (FolderStore, S3Store):
        kind.put, kind.create, delete = counted(kind.put), counted(kind.create), counted(kind.delete)
        kind.delete = lambda self, keys, delete=delete: [delete(self, [key]) for key in keys]
    os.replace, os.link = counted(os.replace), counted(os.link)  # A folder store's temporary files stay.
    function(*arguments)
