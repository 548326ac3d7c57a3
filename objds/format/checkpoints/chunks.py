"""Moves chunks to and from their objects, and checks each against its digest."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from objds.errors import NotFoundError
from objds.format.checkpoints.manifest import Place
from objds.format.digest import checked_stream, damaged, digest_of, missing
from objds.format.refetch import with_refetch
from objds.store import Range, Store

_ALONE_FROM = 4 * 2**20
_PACK_BYTES = 8 * 2**20


def packed(chunks: Iterable[tuple[str, int]]) -> Iterator[list[str]]:
    """Groups digests into objects. A large chunk is alone, so it is freed alone and read straight into place."""
    pack: list[str] = []
    filled = 0
    for digest, size in chunks:
        if size >= _ALONE_FROM:
            yield [digest]
            continue
        if filled + size > _PACK_BYTES:
            yield pack
            pack, filled = [], 0
        pack.append(digest)
        filled += size
    if pack:
        yield pack


def by_object(digests: Iterable[str], places: dict[str, Place]) -> list[list[str]]:
    ordered = sorted(set(digests), key=places.__getitem__)
    return [list(group) for _, group in groupby(ordered, lambda digest: places[digest].key)]


def fetch_chunks(
    store: Store, digests: Sequence[str], places: dict[str, Place], into: memoryview | None = None
) -> list[memoryview]:
    """Fetch exactly the chunks of one group of `by_object`. A chunk that is a whole object may go `into` memory."""
    first = places[digests[0]]

    def fetch_whole() -> list[memoryview]:
        buffer = memoryview(bytearray(first.size)) if into is None else into
        for _ in checked_stream(store, first.key, first.size, digests[0], buffer):
            pass
        return [buffer]

    def fetch_ranges() -> list[memoryview]:
        runs: list[Range] = []
        within = []
        for key, offset, size, _ in map(places.__getitem__, digests):
            if not runs or runs[-1].offset + runs[-1].length != offset:
                runs.append(Range(key, offset, 0))
            within.append((len(runs) - 1, slice(runs[-1].length, runs[-1].length + size)))
            runs[-1] = runs[-1]._replace(length=runs[-1].length + size)
        try:
            replies = [memoryview(reply) for reply in store.get_ranges(runs)]
        except NotFoundError as error:
            raise missing(store.url(first.key)) from error
        found = [replies[run][span] for run, span in within]
        for digest, data in zip(digests, found, strict=True):
            if digest_of([data]) != digest:
                raise damaged(
                    store.url(first.key), f"the chunk at byte {places[digest].offset:,} has changed"
                )
        return found

    return with_refetch(fetch_whole if first.whole else fetch_ranges)
