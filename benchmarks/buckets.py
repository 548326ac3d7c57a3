"""The server's buckets: one for each dataset that a contender writes."""

import itertools

from minio import Minio
from minio.deleteobjects import DeleteObject

from benchmarks.bare import Signed
from benchmarks.setting import REGION
from tests.support.minio import Server


class Buckets:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._client = self._client_for(server.endpoint)
        self._numbers = itertools.count()
        self._temporary: set[str] = set()

    def new(self) -> str:
        """A bucket that lasts until `sweep`, unless it is kept."""
        name = f"bench-{next(self._numbers)}"
        self._client.make_bucket(bucket_name=name)
        self._temporary.add(name)
        return name

    def several(self, count: int) -> list[str]:
        return [self.new() for _ in range(count)]

    def keep(self, bucket: str) -> None:
        self._temporary.discard(bucket)

    def sweep(self) -> None:
        while self._temporary:
            bucket = self._temporary.pop()
            doomed = [DeleteObject(name=item.object_name) for item in self._objects(bucket)]
            for error in self._client.remove_objects(bucket_name=bucket, delete_object_list=doomed):
                raise OSError(f"Could not empty {bucket}: {error}")

    def downloads(self, bucket: str, endpoint: str) -> list[Signed]:
        """Everything in the bucket, to be fetched through `endpoint`."""
        sign = self._client_for(endpoint).presigned_get_object
        return [
            Signed(item.object_name, item.size, sign(bucket_name=bucket, object_name=item.object_name))
            for item in self._objects(bucket)
        ]

    def _objects(self, bucket: str):
        return self._client.list_objects(bucket_name=bucket, recursive=True)

    def _client_for(self, endpoint: str) -> Minio:
        keys = {"access_key": self._server.access_key, "secret_key": self._server.secret_key}
        return Minio(endpoint=endpoint, secure=False, region=REGION, **keys)
