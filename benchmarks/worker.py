"""The process that a contender's jobs run in.

It imports the contender once and forks for each job, so every job starts with clean memory and no
connections, without paying for the import of torch. A job is a generator; each item is one sample.
"""

import atexit
import importlib
import os
import pkgutil
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import closing
from multiprocessing.connection import Connection


def serve(control: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.send(b"r")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            run_job(Connection(descriptors[0]))
        os.close(descriptors[0])


def run_job(harness: Connection) -> None:
    """Never returns."""
    try:
        os.setsid()
        harness.send(os.getpid())
        name, setting, options = harness.recv()
        os.environ.update(setting.environment())
        tempfile.tempdir = None
        with closing(pkgutil.resolve_name(name)(setting, **options)) as samples:
            while harness.recv():
                harness.send(next(samples))
    except EOFError:
        pass
    except BaseException:
        harness.send(traceback.format_exc())
    finally:
        # Libraries clean up at exit, but threads of an abandoned epoch would hold an ordinary exit up.
        atexit._run_exitfuncs()
        os._exit(0)


if __name__ == "__main__":
    descriptor, modules = int(sys.argv[1]), sys.argv[2:]
    for module in modules:
        importlib.import_module(module)
    serve(socket.socket(fileno=descriptor))
