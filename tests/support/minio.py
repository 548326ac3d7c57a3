"""A real MinIO for tests: one that they start on loopback, or one that they are given."""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import urllib3
from minio import Minio, MinioAdmin
from minio.credentials import StaticProvider
from minio.error import S3Error

ROOT = Path(__file__).parents[2]
BUCKET = "objds-test"

# As in docker-compose.yml, which a test checks.
ENVIRONMENT = {"MINIO_ROOT_USER": "minioadmin", "MINIO_ROOT_PASSWORD": "minioadmin", "MINIO_UPDATE": "off"}


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=ROOT / ".tools/minio/bin")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """A running MinIO and its administrator's keys."""

    def __init__(self, endpoint, access_key, secret_key, ca_file=None, region=None):
        self.region = region
        self.endpoint = endpoint
        self.access_key = access_key
        self.secret_key = secret_key
        self.ca_file = ca_file
        self.url = f"{'https' if ca_file else 'http'}://{endpoint}"
        self.bucket = BUCKET

    def _http(self):
        return urllib3.PoolManager(timeout=30, ssl_context=self.ca_file and _trusting(self.ca_file))

    @property
    def client(self):
        """A new client each time, since one must not cross a fork."""
        return Minio(
            endpoint=self.endpoint,
            access_key=self.access_key,
            secret_key=self.secret_key,
            secure=bool(self.ca_file),
            region=self.region,
            http_client=self._http(),
        )

    @property
    def admin(self):
        return MinioAdmin(
            endpoint=self.endpoint,
            credentials=StaticProvider(self.access_key, self.secret_key),
            secure=bool(self.ca_file),
            http_client=self._http(),
        )

    def make_bucket(self):
        try:
            self.client.make_bucket(bucket_name=self.bucket)
        except S3Error as error:
            if error.code != "BucketAlreadyOwnedByYou":
                raise

    def location(self):
        """`DataConfig` keywords for a prefix that nothing else uses."""
        return {
            "endpoint": self.endpoint,
            "access_key": self.access_key,
            "secret_key": self.secret_key,
            "bucket": self.bucket,
            "prefix": f"test-{secrets.token_hex(6)}",
        }

    def add_user(self, prefix="", read_only=False):
        """The keys of a new user whose rights end at `prefix` of the tests' bucket."""
        name, secret = f"user-{secrets.token_hex(4)}", secrets.token_hex(12)
        below = f"{prefix}/*" if prefix else "*"
        writing = [] if read_only else ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        statements = [
            {"Action": ["s3:GetObject", *writing], "Resource": [f"arn:aws:s3:::{self.bucket}/{below}"]},
            {
                "Action": ["s3:ListBucket"],
                "Resource": [f"arn:aws:s3:::{self.bucket}"],
                **({"Condition": {"StringLike": {"s3:prefix": [below]}}} if prefix else {}),
            },
        ]
        policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **rule} for rule in statements]}
        admin = self.admin
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "policy.json")
            path.write_text(json.dumps(policy))
            admin.policy_add(policy_name=name, policy_file=str(path))
        admin.user_add(access_key=name, secret_key=secret)
        admin.policy_set(policy_name=name, user=name)
        return {"access_key": name, "secret_key": secret}


class OwnServer(Server):
    """A MinIO process on loopback, for the length of a `with`. It can be stopped and started again.

    With `ca_file` it serves TLS from `folder`/certs, which `tests.support.tls.make_certificates` fills.
    """

    def __init__(self, folder, ca_file=None, **environment):
        self.folder = Path(folder)
        self._environment = ENVIRONMENT | environment
        keys = self._environment["MINIO_ROOT_USER"], self._environment["MINIO_ROOT_PASSWORD"]
        super().__init__(f"127.0.0.1:{free_port()}", *keys, ca_file, environment.get("MINIO_SITE_REGION"))
        self._process = None

    def __enter__(self):
        try:
            self.start()
            self.make_bucket()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder / "data", ignore_errors=True)

    def start(self, wait=True):
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        command = [find_minio(), "server", "data", "--address", self.endpoint, "--certs-dir", "certs"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MINIO_")}
        with open(self.folder / "minio.log", "ab") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.folder,
                # The console would listen on every interface.
                env=inherited | self._environment | {"MINIO_BROWSER": "off"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if wait:
            self._wait_until_ready()

    def _wait_until_ready(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(urllib3.exceptions.HTTPError), self._http() as http:
                if http.request("GET", f"{self.url}/minio/health/cluster", retries=False).status == 200:
                    return
            time.sleep(0.05)
        raise RuntimeError(f"MinIO did not start:\n{(self.folder / 'minio.log').read_text()}")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait(30)
            self._process = None


def _trusting(ca_file):
    return ssl.create_default_context(cafile=ca_file)
