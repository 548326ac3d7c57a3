"""Which host serves a bucket, and which region a host implies. Nothing here connects."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from objds.errors import ConfigError
from objds.store.network import ip_address

_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-[0-9]+"
_AWS = re.compile(r"(?:.+\.)?amazonaws\.(?:com|com\.cn|eu)")
# The hosts that every region has one of; `s3-us-west-2` and `s3-external-1` are old spellings.
_AWS_REGIONAL = re.compile(rf"s3(-fips)?(\.dualstack)?(?:-external-1|[.-]{_REGION})?\.amazonaws\.[a-z.]+")
_AWS_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}
_R2 = ".r2.cloudflarestorage.com"
_VIRTUAL_ONLY = (".aliyuncs.com", ".cwobject.com", ".cwlota.com")
_HOST_LABELS = re.compile(r"[a-z0-9](?:[a-z0-9-]|\.(?=[a-z0-9])){1,61}[a-z0-9]")


class Address(NamedTuple):
    host: str
    root: str
    """The path before a key's slash: `/bucket`, or nothing if the bucket is in the host."""


class Endpoint:
    def __init__(self, host: str, secure: bool, bucket: str) -> None:
        try:
            if not re.fullmatch(r"[\w.:\[\]-]+", host, re.ASCII):
                raise ValueError("it has characters that no host has")
            parts = urlsplit(f"//{host}")
            self._name, port = parts.hostname or "", parts.port
            self._name.encode("idna")
        except ValueError:
            # Not quoted, as it may hold a password.
            raise ConfigError("The endpoint must be a host or host:port, without a user or a path.") from None
        self._port = "" if port in (None, 443 if secure else 80) else f":{port}"
        self._secure, self._bucket = secure, bucket
        self._is_aws = bool(_AWS.fullmatch(self._name))
        if self._is_aws and bucket.endswith(("--x-s3", "--xa-s3")):
            raise ConfigError(
                f"{bucket!r} is an S3 Express directory bucket, which objds doesn't support: it has sessions of "
                "its own, and lists keys in no order. Use a general purpose bucket."
            )

    @property
    def region(self) -> str | None:
        if self._name.endswith(_R2):
            return "auto"
        if self._is_aws and self._name.startswith("s3-external-1."):
            return "us-east-1"
        named = re.search(rf"[.-]({_REGION})\.", self._name.replace("-fips", "")) if self._is_aws else None
        return named[1] if named else None

    @property
    def allows_virtual(self) -> bool:
        return bool(_HOST_LABELS.fullmatch(self._bucket)) and not ip_address(self._host(self._name))

    def address(self, region: str, addressing: str | None) -> Address:
        name = self._name
        if regional := _AWS_REGIONAL.fullmatch(name):
            domain = _AWS_DOMAINS.get(region.partition("-")[0], "amazonaws.com")
            name = f"s3{regional[1] or ''}{regional[2] or ''}.{region}.{domain}"
        if self.allows_virtual and (addressing or self._usual_addressing()) == "virtual":
            return Address(self._host(f"{self._bucket}.{name}"), "")
        return Address(self._host(name), "/" + self._bucket.replace(":", "%3A"))

    def _usual_addressing(self) -> str:
        if "." in self._bucket and self._secure:  # A certificate's wildcard covers one label.
            return "path"
        # Other hosts at AWS are machines and load balancers, with any server behind them.
        is_s3 = self._is_aws and ".elb." not in self._name and re.match(r"s3[.-]|.*\.vpce\.", self._name)
        return "virtual" if is_s3 or f".{self._name}".endswith(_VIRTUAL_ONLY) else "path"

    def _host(self, name: str) -> str:
        return (f"[{name}]" if ":" in name else name) + self._port
