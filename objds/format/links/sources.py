"""Fetches ranges of linked files, and names the file in whatever goes wrong."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from objds.errors import AccessError, IntegrityError, NotFoundError
from objds.format.digest import block_checksum
from objds.format.entries import Shard
from objds.format.links.segments import UNSIZED, PinnedFile
from objds.format.refetch import with_refetch
from objds.store import Bytes, MissingObject, Range, Store
from objds.threads import DaemonPool

LOOKS_AT_ONCE = 32

GetRanges = Callable[[Store, Sequence[Range]], Sequence[Bytes]]


class Sources:
    """The files that a reader may open: here, none."""

    def open(self, url: str) -> tuple[Store, str]:
        """A source's store and key."""
        raise AccessError(f"The source {url!r} is not allowed here.")

    def require_allowed(self, shards: Iterable[Shard]) -> None:
        """Refuses early what `open` would refuse later."""


NO_SOURCES = Sources()


class Stretch(NamedTuple):
    source: PinnedFile
    offset: int
    length: int


def plain_ranges(store: Store, ranges: Sequence[Range]) -> Sequence[Bytes]:
    return store.get_large_ranges(ranges)


def fetch_stretches(
    stretches: Sequence[Stretch], locate: Callable[[PinnedFile], tuple[Store, str]], get: GetRanges
) -> list[Bytes]:
    places = {source: locate(source) for source in {one.source for one in stretches}}
    by_store: defaultdict[Store, list[int]] = defaultdict(list)
    for number, one in enumerate(stretches):
        by_store[places[one.source][0]].append(number)
    found: dict[int, Bytes] = {}
    for store, numbers in by_store.items():
        ranges = [Range(places[stretches[at].source][1], *stretches[at][1:]) for at in numbers]
        try:
            found.update(zip(numbers, get(store, ranges), strict=True))
        except NotFoundError as error:
            raise gone(error.url if isinstance(error, MissingObject) else store.url(ranges[0].key)) from error
    return [found[number] for number in range(len(stretches))]


def pinned(url: str, store: Store, key: str) -> PinnedFile:
    """A file as it is now."""
    info = store.stat(key)
    if info is None:
        raise gone(url)
    return PinnedFile(url, info.size, info.tag)


def pin_of(size: int, tag: str) -> int:
    return block_checksum(f"{size}:{tag}".encode())


def require_unchanged(files: Iterable[PinnedFile], sources: Sources, by_tag: bool = True) -> None:
    def check(source: PinnedFile) -> None:
        now = pinned(source.url, *sources.open(source.url))
        if source.size == UNSIZED:
            now = PinnedFile(now.url, UNSIZED, str(pin_of(now.size, now.tag)))
        if now.size != source.size:
            raise changed(source.url, f"it has {now.size:,} bytes, and had {source.size:,}")
        if by_tag and now.tag != source.tag:
            raise changed(source.url, "its ETag, version or time of change is another")

    linked = [source for source in dict.fromkeys(files) if source.url]
    run = map if len(linked) < 2 else DaemonPool(LOOKS_AT_ONCE, "sources").map
    list(run(lambda source: with_refetch(lambda: check(source)), linked))


def changed(url: str, cause: str) -> IntegrityError:
    return IntegrityError(
        f"The source {url} has changed since it was linked: {cause}. Restore the file, or link it again with "
        "--refresh."
    )


def gone(url: str) -> IntegrityError:
    return IntegrityError(
        f"{url} is missing, and linked rows lie in it. Restore it, or link again with --refresh."
    )
