"""A second S3 server, and the emulators of Azure and Google. Each gives `DataConfig` keywords for its bucket."""

import base64
import http.client
import json
import re
import secrets
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

from tests.support.minio import BUCKET
from tests.support.proxy import Proxy
from tests.support.servers import find_program, free_ports, serving
from tests.support.stores import open_store


def unused(place):
    """The same bucket, at a prefix that nothing else uses."""
    return place | {"prefix": f"test-{secrets.token_hex(6)}"}


@contextmanager
def behind_proxy(location):
    """A `Proxy` for a location whose endpoint may end in an account."""
    host, slash, account = location["endpoint"].partition("/")
    with Proxy(location | {"endpoint": host}) as proxy:
        proxy.location["endpoint"] += slash + account
        yield proxy


@contextmanager
def seaweedfs(folder):
    keys = {"access_key": "objds", "secret_key": secrets.token_hex(12)}
    login = {"accessKey": keys["access_key"], "secretKey": keys["secret_key"]}
    identity = {"name": "objds", "credentials": [login], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [find_program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    try:
        with serving(command, ports["s3.port"], folder, WEED_MASTER_VOLUME_GROWTH_COPY_1="1"):
            yield _prepared({"endpoint": f"127.0.0.1:{ports['s3.port']}", "bucket": BUCKET, **keys})
    finally:
        for name, port in ports.items():  # No option moves these.
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@contextmanager
def azurite(folder, ca_file=None):
    """With `ca_file` it takes bearer tokens too, over TLS from `folder`/certs."""
    [port], key = free_ports(1), base64.b64encode(secrets.token_bytes(32)).decode()
    command = [find_program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, "--location", "."]
    command += ["--disableTelemetry", "--silent", "--skipApiVersionCheck"]
    place = {"scheme": "az", "endpoint": f"127.0.0.1:{port}/account", "bucket": BUCKET}
    if ca_file:
        command += ["--oauth", "basic", "--cert", "certs/public.crt", "--key", "certs/private.key"]
        place |= {"secure": True, "ca_file": ca_file}
    with serving(command, port, folder, AZURITE_ACCOUNTS=f"account:{key}"):
        yield _prepared(place | {"access_key": "account", "secret_key": key})


@contextmanager
def gcs_emulator(folder):
    """gcp-storage-emulator ignores `ifGenerationMatch=0`, so a proxy in front of it enforces that."""
    [port] = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", port]
    place = {"scheme": "gs", "endpoint": f"127.0.0.1:{port}", "bucket": BUCKET, "session_token": "hush-token"}
    options = ["--in-memory", "--quiet", "--default-bucket", BUCKET]
    with serving(command + options, port, folder), Proxy(place) as proxy:
        answer = _Conditions(place["endpoint"]).answer
        proxy.hook(lambda request: setattr(request, "reply", answer), times=None)
        yield proxy.location


class _Conditions:
    def __init__(self, upstream):
        self._upstream = upstream
        self._one_at_a_time = threading.Lock()

    def answer(self, request):
        url = urlsplit(request.target)
        with self._one_at_a_time:
            if request.method == "POST" and parse_qs(url.query).get("ifGenerationMatch") == ["0"]:
                name = json.loads(re.search(rb'"name": (".*?(?<!\\)")', request.body)[1])
                if self._ask("GET", f"{url.path.removeprefix('/upload')}/{quote(name, '')}")[0] == 200:
                    return 412, [("Content-Length", 0)], b""
            return self._ask(request.method, request.target, request.body or None, request.headers)

    def _ask(self, method, target, body=None, headers=()):
        connection = http.client.HTTPConnection(self._upstream, timeout=60)
        try:
            connection.request(method, target, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()
        finally:
            connection.close()


def _prepared(place):
    open_store(unused(place)).prepare()
    return place
