"""Other people's server programs, each on loopback for the length of a `with`."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.minio import ROOT

# Where scripts/with-servers puts them. Debian has tinyproxy.
_INSTALLED = (".tools/seaweedfs/bin", ".tools/azurite/node_modules/.bin")


def find_program(name):
    return shutil.which(name) or shutil.which(
        name, path=os.pathsep.join(str(ROOT / one) for one in _INSTALLED)
    )


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


@contextmanager
def serving(command, port, folder, **environment):
    """Runs `command` in `folder`, with its output in `server.log` there, from when it listens on `port`."""
    log = folder / "server.log"
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 90
        while not _listens(port):
            assert time.monotonic() < deadline and process.poll() is None, log.read_text()[-4000:]
            time.sleep(0.05)
        listening = [
            one.laddr.ip for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"
        ]
        assert set(listening) <= {"127.0.0.1"}, listening
        yield
    finally:
        process.kill()
        process.wait(30)


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextmanager
def tinyproxy(folder, user, password):
    """Gives the proxy's `host:port`. It logs each request line to `server.log`, and reaches loopback only."""
    [port] = free_ports(1)
    (folder / "allowed").write_text("^127\\.0\\.0\\.1$\n")
    settings = [f"Port {port}", "Listen 127.0.0.1", "LogLevel Connect", f"BasicAuth {user} {password}"]
    settings += [f'Filter "{folder / "allowed"}"', "FilterDefaultDeny Yes", "MaxClients 256", ""]
    (folder / "tinyproxy.conf").write_text("\n".join(settings))
    with serving([find_program("tinyproxy"), "-d", "-c", "tinyproxy.conf"], port, folder):
        yield f"127.0.0.1:{port}"
