"""Temporary keys from MinIO's real STS."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from minio.credentials import AssumeRoleProvider, Provider


def assume_role(url, keys):
    return AssumeRoleProvider(sts_endpoint=url, region="us-east-1", **keys)


class ShortLived(Provider):
    """New STS keys at each call, said to be due after `seconds`: MinIO's last 15 minutes or more."""

    def __init__(self, url, keys, seconds):
        self._arguments = url, keys
        self._seconds = seconds

    def retrieve(self):
        margin = 10  # minio counts keys as expired this long before they are
        expiration = datetime.now(UTC) + timedelta(seconds=self._seconds + margin)
        return replace(assume_role(*self._arguments).retrieve(), expiration=expiration)


def revoke(proxy, access_key):
    """Make MinIO refuse this key, as it refuses one that has expired and been forgotten."""

    def garble(request):
        if signature := request.headers.get("authorization"):
            request.headers["authorization"] = signature.replace(access_key, access_key[::-1])

    return proxy.hook(garble, times=None)


def access_keys(requests):
    """The access keys that signed these requests of a proxy's log."""
    signatures = (request.headers.get("authorization", "") for request in requests)
    return {text.split("Credential=")[1].partition("/")[0] for text in signatures if text}


def signer_of(store, proxy):
    """The access key with which the store reads the object of the `keyless` fixture."""
    assert store.get("key", 9) == b"value"
    [key] = access_keys(proxy.log[-1:])
    return key
