"""The store contract, kept with single attempts of a vendor's SDK."""

import os
from abc import abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from objds.errors import AccessError, IntegrityError, NotFoundError, ObjdsError, StoreError
from objds.process import PerProcess
from objds.store.base import DEFAULT_TIMEOUT, Bytes, ObjectInfo, Range
from objds.store.bucket import BucketStore, as_folder
from objds.store.keys import archived, check_range, missing, too_large, too_short, wrong_size
from objds.store.network import Proxies, chosen_ca_file
from objds.store.outages import BadReply, Route, without_secrets
from objds.store.parts import in_parts, send_parts, size_of
from objds.store.ranges import WHOLE_BYTES, stream_in_ranges
from objds.store.retry import Patience
from objds.store.sdk.refusals import Reason, Refusal
from objds.store.sdk.transport import Lost
from objds.store.settings import BucketSettings
from objds.store.transfers import count_moved

C = TypeVar("C")
T = TypeVar("T")
R = TypeVar("R")

PAGE_SIZE = 1000
NO_KEYS = "none (anonymous)"
_REQUEST_BYTES = WHOLE_BYTES + 1  # An SDK holds a reply in memory.
_PIECE = 2**21  # a huge page, which the cache writes as it is
_MOST_CLIENTS = 64
_ALREADY_GONE = (Reason.NO_OBJECT, Reason.NO_BUCKET)


class Login(NamedTuple):
    """Where the keys come from, as the arguments and the environment had it when the store was built."""

    origin: str
    source: Hashable = None


class Connected(NamedTuple, Generic[C]):
    client: C
    origin: str
    settings: BucketSettings  # keeps alive the `credentials` whose id finds this


class Page(NamedTuple):
    objects: list[ObjectInfo]
    """With their names from the bucket's root."""
    folders: list[str]
    token: str | None


_clients: PerProcess[dict[Hashable, PerProcess[Connected[Any]]]] = PerProcess()


class SdkStore(BucketStore, Generic[C]):
    """A subclass makes one attempt at each kind of request, giving up after `stall` silent seconds."""

    how_to_log_in: ClassVar[str]
    stream_memory = WHOLE_BYTES

    def __init__(self, settings: BucketSettings, prefix: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        super().__init__(settings, prefix, timeout)
        proxy = Proxies().for_host(settings.host.partition("/")[0], settings.secure)
        self._route = Route(settings.endpoint, proxy)
        self._ca_file = chosen_ca_file(settings.ca_file, os.environ.get("REQUESTS_CA_BUNDLE"))
        self._login = self._find_login()
        self._own: PerProcess[Connected[C]] = PerProcess()

    @abstractmethod
    def _find_login(self) -> Login: ...

    @abstractmethod
    def _connect(self) -> tuple[C, str]:
        """The SDK's client, and where its keys turned out to come from."""

    @abstractmethod
    def _translate(self, error: Exception) -> Exception | None:
        """A `Refusal`, a `ProviderFault` or an objds error for one of the SDK's errors."""

    @abstractmethod
    def _download(self, name: str, offset: int, length: int, stall: float) -> tuple[bytes, Hashable]:
        """As much of the range as the object has, and the object's version."""

    @abstractmethod
    def _upload(self, name: str, data: bytes, only_if_absent: bool, stall: float) -> None: ...

    @abstractmethod
    def _upload_parts(self, name: str, parts: list[list[memoryview]]) -> None:
        """Upload a whole object in parts, by way of `_send_parts` and `_write`."""

    @abstractmethod
    def _look(self, name: str, stall: float) -> ObjectInfo: ...

    @abstractmethod
    def _list(self, prefix: str, after: str, token: str | None, size: int, stall: float) -> Page:
        """One page of a listing. `after` is only a hint: earlier names may come too."""

    @abstractmethod
    def _remove(self, name: str, stall: float) -> None: ...

    @abstractmethod
    def _make_bucket(self, stall: float) -> None: ...

    def connection(self) -> dict[str, str]:
        proxy, connected = self._route.proxy, self._own.value
        return {
            "endpoint": f"{self.settings.endpoint}/{self._bucket}",
            "keys": (connected or self._login).origin,
            "proxy": proxy.host if proxy else "none",
        }

    def get_many(self, keys: Sequence[str], limit: int) -> list[bytes]:
        def get(name: str, patience: Patience) -> bytes:
            data = b"".join(self._up_to(name, limit + 1, patience))
            if len(data) > limit:
                raise too_large(self._url(name), self._size(name, len(data)), limit)
            return data

        return self._each(get, [self._full(key) for key in keys])

    def get_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        def get(wanted: Range, patience: Patience) -> bytes:
            name, offset, length = wanted
            data = b"".join(self._up_to(name, offset + length, patience, offset))
            if len(data) < length:
                raise too_short(self._url(name), offset + length)
            return data

        for key, offset, length in ranges:
            check_range(key, offset, length)
        found = self._each(get, [Range(self._full(key), offset, length) for key, offset, length in ranges])
        count_moved(sum(map(len, found)))
        return found

    def stream(self, key: str, size: int, into: memoryview | None = None) -> Generator[Bytes, None, None]:
        return stream_in_ranges(
            self.traffic, partial(self._stream_range, self._full(key), size, set()), size, into
        )

    def _stream_range(
        self, name: str, size: int, versions: set[Hashable], start: int, stop: int, into: memoryview | None
    ) -> Generator[Bytes, None, None]:
        end, done = stop + (stop == size), 0  # One more byte shows an object that is too long.
        for data in self._up_to(name, end, Patience(self.timeout), start, versions):
            view = memoryview(data)
            if start + done + len(view) > size:
                raise wrong_size(self._url(name), self._size(name, size + 1), size)
            if into:
                into[done : done + len(view)] = view
                view = into[done : done + len(view)]
            done += len(view)
            for first in range(0, len(view), _PIECE):
                yield view[first : first + _PIECE]
        if start + done < stop:
            raise wrong_size(self._url(name), start + done, size)

    def _up_to(
        self, name: str, end: int, patience: Patience, offset: int = 0, versions: set[Hashable] | None = None
    ) -> Iterator[bytes]:
        """The object's bytes from `offset` to `end`, or to its own end. `versions` are those seen so far."""
        versions = set() if versions is None else versions
        while offset < end:
            length = min(end - offset, _REQUEST_BYTES)
            attempt = partial(self._download, name, offset, length)
            found = self._call("read", name, attempt, patience, Reason.PAST_THE_END)
            if found is None:
                return
            data, version = found
            versions.add(version)
            if len(versions) > 1:
                raise IntegrityError(
                    f"{self._url(name)} was replaced while it was being read. Read it again."
                )
            patience.moved()
            yield data
            if len(data) < length:
                return
            offset += length

    def _size(self, name: str, at_least: int) -> int:
        info = self.stat(name.removeprefix(self._root))
        return max(info.size, at_least) if info else at_least

    def put(self, key: str, parts: Sequence[Bytes], part_size: int | None = None) -> None:
        name = self._full(key)
        with in_parts(parts, part_size) as groups:
            if len(groups) == 1:
                self._write(name, partial(self._upload, name, b"".join(groups[0]), False))
                count_moved(size_of(groups[0]))
            else:
                self._upload_parts(name, groups)

    def _put_if_absent(self, key: str, data: bytes, patience: Patience) -> bool:
        def attempt(stall: float) -> bool:
            self._upload(name, data, True, stall)
            return True

        name = self._full(key)
        return bool(self._call("write", name, attempt, patience, Reason.TAKEN))

    def race_creates(self, key: str, racers: int) -> int:
        def create(racer: int, patience: Patience) -> bool:
            return self._put_if_absent(key, b"%d" % racer, patience)

        return sum(self._each(create, range(racers)))

    def _write(self, name: str, attempt: Callable[[float], object]) -> None:
        self._call("write", name, attempt, Patience(self.timeout))

    def _send_parts(
        self, name: str, parts: list[list[memoryview]], send: Callable[[int, bytes, float], object]
    ) -> None:
        def write(number: int, part: list[memoryview]) -> None:
            self._write(name, partial(send, number, b"".join(part)))

        send_parts(self.traffic, parts, write, copies=True)

    def stat(self, key: str) -> ObjectInfo | None:
        name = self._full(key)
        info = self._call("read", name, partial(self._look, name), Patience(self.timeout), Reason.NO_OBJECT)
        return info and info._replace(key=key)

    def objects(self, folder: str, start_after: str = "") -> Iterator[ObjectInfo]:
        after = self._root + start_after
        for page in self._pages(self._root + as_folder(folder), after):
            for info in page.objects:
                if info.key > after and not info.key.endswith("/"):  # Consoles store a folder as such a name.
                    yield info._replace(key=info.key[len(self._root) :])

    def folders(self) -> Iterator[str]:
        paths = {path for page in self._pages(self._root, "") for path in page.folders}
        return iter(sorted({path[len(self._root) : -1] for path in paths} - {""}))

    def _pages(self, prefix: str, after: str) -> Iterator[Page]:
        def attempt(token: str | None, stall: float) -> Page:
            page = self._list(prefix, after, token, PAGE_SIZE, stall)
            if token and page.token == token:
                raise BadReply("the listing doesn't advance")
            return page

        token = None
        while page := self._call("list", prefix, partial(attempt, token), Patience(self.timeout)):
            yield page
            if not (token := page.token):
                return

    def delete(self, keys: Sequence[str]) -> None:
        def remove(name: str, patience: Patience) -> None:
            self._call("delete", name, partial(self._remove, name), patience, *_ALREADY_GONE)

        self._each(remove, [self._full(key) for key in keys])

    def delete_if(self, key: str, condition: Callable[[], bool]) -> None:
        def attempt(stall: float) -> None:
            if condition():
                self._remove(name, stall)

        name = self._full(key)
        self._call("delete", name, attempt, Patience(self.timeout), *_ALREADY_GONE)

    def prepare(self) -> None:
        look = partial(self._list, self._root, "", None, 1)
        try:
            self._call("list", self._root, look, Patience(self.timeout), Reason.DENIED)
        except NotFoundError:
            self._call("make", "", self._make_bucket, Patience(self.timeout), Reason.TAKEN)

    @property
    def _client(self) -> C:
        return self._own.get(self._shared_client).client

    def _shared_client(self) -> Connected[C]:
        clients = _clients.get(dict)
        if len(clients) > _MOST_CLIENTS:
            clients.clear()
        shared = clients.setdefault(self._client_key, PerProcess())
        return shared.get(lambda: Connected(*self._connect(), self.settings))

    @property
    def _client_key(self) -> Hashable:
        plain, credentials = replace(self.settings, credentials=None), id(self.settings.credentials)
        return self.kind.scheme, plain, credentials, self._login, self._route, self._ca_file

    def _forget_keys(self) -> None:
        """The next store looks for keys afresh, as after a new login."""
        _clients.get(dict).pop(self._client_key, None)

    def _call(
        self, verb: str, name: str, attempt: Callable[[float], T], patience: Patience, *expected: Reason
    ) -> T | None:
        """The attempt's result, or None if it is refused for an `expected` reason."""
        action = f"{verb} {self._url(name)}"
        while True:
            try:
                return attempt(patience.stall)
            except ObjdsError:
                raise
            except Lost as lost:
                fault = lost.fault
            except (BadReply, Refusal) as bad:
                fault = bad
            except Exception as error:
                unknown = StoreError(f"Can't {action}: {without_secrets(error)}")
                fault = self._translate(error) or unknown
            if isinstance(fault, Refusal) and fault.reason is not Reason.PASSING:
                # Only a bucket can be missing for these, and Google's status doesn't say which is.
                of_bucket = fault.reason is Reason.NO_OBJECT and verb in ("list", "write")
                reason = Reason.NO_BUCKET if of_bucket else fault.reason
                if reason in expected:
                    return None
                fault = self._explain(fault, reason, action, name)
            if isinstance(fault, Refusal) and fault.throttling:
                self.traffic.note_throttling()
            if isinstance(fault, AccessError):
                self._forget_keys()
            if isinstance(fault, ObjdsError):
                raise fault from None
            self._route.outlast(
                fault, action, patience, fault.retry_after if isinstance(fault, Refusal) else 0
            )

    def _explain(self, refusal: Refusal, reason: Reason, action: str, name: str) -> ObjdsError:
        server, keys = self.settings.endpoint, self.connection()["keys"]
        if reason is Reason.NO_OBJECT:
            return missing(self._url(name))
        if reason is Reason.ARCHIVED:
            return archived(self._url(name), str(refusal))
        if reason is Reason.NO_BUCKET:
            return NotFoundError(f"{server} has no bucket {self._bucket!r}. Check the name and the endpoint.")
        cannot, proxy = f"Can't {action}", self._route.proxy_advice
        if reason not in (Reason.WRONG_KEYS, Reason.DENIED):
            return StoreError(f"{cannot}: {server} answered {refusal}. Check the endpoint and the settings.")
        if keys.startswith(NO_KEYS):
            return AccessError(
                f"{cannot}: no keys were found{keys.removeprefix(NO_KEYS)}, and {server} denies anonymous access "
                f"({refusal}). {self.how_to_log_in}{proxy}"
            )
        if reason is Reason.WRONG_KEYS:
            return AccessError(
                f"{cannot}: {server} refused the keys ({refusal}). They are wrong or have expired, or this "
                f"machine's clock is off: check {keys}.{proxy}"
            )
        return AccessError(
            f"{cannot}: the keys from {keys} are wrong or lack the rights ({refusal}). Check them, the bucket "
            f"and the prefix, or ask the administrator for access.{proxy}"
        )

    def _each(self, task: Callable[[T, Patience], R], items: Sequence[T]) -> list[R]:
        return self.traffic.on_threads(lambda item: task(item, Patience(self.timeout)), items)
