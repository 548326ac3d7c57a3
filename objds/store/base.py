"""The contract that every store keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from objds.store.transfers import Traffic, traffic_to

Bytes = bytes | bytearray | memoryview

DEFAULT_TIMEOUT = 120.0


class ObjectInfo(NamedTuple):
    key: str
    size: int
    modified: float
    """Seconds since 1970, by the store's clock."""
    tag: str = ""
    """A tag that changes with the contents: an ETag, a version or a file's exact time. Only `stat` gives it."""


class Range(NamedTuple):
    key: str
    offset: int
    length: int


class Store(ABC):
    """Immutable objects under one root: a bucket's prefix, or a folder.

    Keys are relative to the root, with `/` between their parts. Building a store makes no request. It can be
    used from any thread and after a fork, and pickles as its settings. Passing faults are retried until
    nothing has moved for `timeout` seconds; all errors are objds errors that name the object. A missing
    object is a `MissingObject`, and one that ends before the bytes asked for is an `IntegrityError`.
    """

    in_place: ClassVar[bool] = False
    """Objects are files that can be read where they are: no server, no download and no offline record."""
    atomic_create: ClassVar[bool] = False
    """`create` is known to keep racing writers apart, so it needs no probe."""
    stream_memory: ClassVar[int] = 2**21
    """The most bytes that one request of `stream` holds."""

    timeout: float
    single_writer = False
    """Nobody else writes, so on a server that refuses create-if-absent, `create` may look and then put."""

    @abstractmethod
    def child(self, path: str) -> "Store":
        """The store rooted at `path` below this one, sharing its connections."""

    @abstractmethod
    def url(self, key: str = "") -> str:
        """`scheme://bucket/prefix/key` or a path, for messages. Holds no secret."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """Text that tells this root from any other, on other servers too. Holds no secret."""

    @property
    def traffic(self) -> Traffic:
        """This process's transfers to and from its server. Folders count as one server."""
        return traffic_to("")

    def connection(self) -> dict[str, str]:
        """How it reaches its server, as far as its requests so far have shown. Holds no secret."""
        return {}

    def local_path(self, key: str) -> Path | None:
        """Where the object can be read in place, if the store is `in_place`."""
        return None

    @abstractmethod
    def get_many(self, keys: Sequence[str], limit: int) -> list[bytes]:
        """Whole objects, fetched side by side. One over `limit` bytes is an `IntegrityError`, unread."""

    def get(self, key: str, limit: int) -> bytes:
        return self.get_many([key], limit)[0]

    @abstractmethod
    def get_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Exactly the bytes of each range, fetched side by side."""

    def get_large_ranges(self, ranges: Sequence[Range]) -> Sequence[Bytes]:
        """As `get_ranges`, for megabytes that are soon dropped: the results may share one block of memory."""
        return self.get_ranges(ranges)

    @abstractmethod
    def stream(self, key: str, size: int, into: memoryview | None = None) -> Generator[Bytes, None, None]:
        """A whole object in pieces, each valid until the next. Any other size is an `IntegrityError`.

        Given `size` bytes of memory to read `into`, the pieces are its consecutive parts.
        """

    @abstractmethod
    def put(self, key: str, parts: Sequence[Bytes], part_size: int | None = None) -> None:
        """Store `parts`, joined, durably and all at once. Above `part_size` bytes, upload in pieces."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Store `data` unless the key exists. True if this call stored it, even if the reply was lost.

        After any doubt the object is read back and compared, so racing callers must offer different bytes.
        """

    def race_creates(self, key: str, racers: int) -> int:
        """Create one new key several times, at once if the store can, and count the claims of success."""
        return sum(self.create(key, b"%d" % racer) for racer in range(racers))

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None:
        """The object's size and age, or None if there is none."""

    @abstractmethod
    def objects(self, folder: str, start_after: str = "") -> Iterator[ObjectInfo]:
        """The objects directly in `folder` whose keys sort after `start_after`, in order, page by page."""

    @abstractmethod
    def folders(self) -> Iterator[str]:
        """The names of the folders directly below the root. Some servers keep those that were emptied."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Remove objects; missing ones are fine."""

    def delete_if(self, key: str, condition: Callable[[], bool]) -> None:
        """Remove an object whose key may be used again. `condition` is asked before each attempt."""
        if condition():
            self.delete([key])

    @abstractmethod
    def prepare(self) -> None:
        """Make the bucket or folder if it is missing. Lacking the right to look is no error."""
